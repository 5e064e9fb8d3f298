"""A Griffe extension that completes signatures, mostly from `tests/public_api.txt`.

Griffe reads source, so it misses the constructors that attrs writes and the keywords behind
`**options`, shows context managers as generators, and cannot tell which classes are never
constructed by users.
"""

import re
from pathlib import Path

import griffe

PINNED = Path(__file__).parents[1] / "public_api.txt"
ENTRY = re.compile(r"^agentloop\.([\w.]+)(?:\((.*)\))?", re.MULTILINE)


class PinnedSignatures(griffe.Extension):
    def on_package(self, *, pkg, **_):
        for name, pinned in ENTRY.findall(PINNED.read_text(encoding="utf-8")):
            try:
                member = target_of(pkg[name])
            except KeyError:
                continue  # a stale pin, which is for tests/test_public_api.py to report
            if member.is_class:
                set_constructor(member, pinned)
            elif member.is_function and member.overloads and "options" in member.parameters:
                spell_out_options(member)
            elif member.is_function and "opens_block" in decorators_of(member):
                member.labels.discard("async")
                member.returns.left = "AbstractAsyncContextManager"
            elif member.is_attribute and is_wiring(member):
                member.value = None
            if member.is_function or "__init__" in member.members:
                show_private_defaults(member if member.is_function else member["__init__"])


def target_of(member):
    return member.final_target if member.is_alias else member


def show_private_defaults(function):
    """A default that names a private constant is shown as that constant's value."""
    for parameter in function.parameters:
        if isinstance(parameter.default, griffe.ExprName) and parameter.default.name[0] == "_":
            parameter.default = function.module[parameter.default.name].value


def decorators_of(function):
    return [each.callable_path.rpartition(".")[2] for each in function.decorators]


def set_constructor(cls, pinned):
    if not pinned:
        cls.members.pop("__init__", None)
    elif "__init__" not in cls.members:
        cls.set_member("__init__", function_taking(f"self, {pinned}", cls.attributes.values()))


def spell_out_options(function):
    """Replace `**options` with the keys of the TypedDict that its overloads unpack."""
    options = function.overloads[0].parameters["options"].annotation.slice
    keys = function.modules_collection[options.canonical_path].attributes.values()
    others = [each.name for each in function.parameters if each.name != "options"]
    spelled = [*(f"{name}=..." for name in others), "*", *(f"{key.name}=..." for key in keys)]
    annotated = [*function.overloads[0].parameters, *keys]
    function.parameters = function_taking(", ".join(spelled), annotated).parameters


def function_taking(parameters, annotated):
    """A function with these parameters, each typed as its namesake in `annotated`."""
    code = f"def __init__({parameters}): ..."
    function = griffe.visit("pinned", filepath=PINNED, code=code)["__init__"]
    annotations = {each.name: each.annotation for each in annotated}
    for parameter in function.parameters:
        parameter.annotation = annotations.get(parameter.name)
    return function


def is_wiring(attribute):
    """Whether its value in the source is how it gets set, and not a default."""
    return attribute.labels == {"instance-attribute"} or "field(" in str(attribute.value)
