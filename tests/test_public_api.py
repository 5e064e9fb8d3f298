"""The released names and signatures. To accept a planned change, run this file as a script."""

import ast
import importlib
import inspect
import pkgutil
import re
import sys
import textwrap
import typing
from pathlib import Path

import attrs
import pytest

import agentloop

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = [
    "agentloop",
    *(f"agentloop.{each.name}" for each in pkgutil.iter_modules(agentloop.__path__)),
]
MODULES = [name for name in MODULES if "._" not in name]
# Of a `Reply`, the rest serves the shipped models and is provisional.
KEPT_OF = {"Reply": {"add_call", "add_reasoning", "add_text", "finish_reason", "flush", "usage"}}
# What a turn notes for itself. Fields, so that they survive a dump or a copy, but private.
INTERNAL = {"_fields", "bill", "form", "had_deps", "summary_of"}
PROTOCOL_METHODS = ("__add__", "__aiter__", "__call__", "__getitem__", "__iter__", "__len__")
# Users get these from a function or a method, and never construct them.
MADE_FOR_YOU = re.compile(
    r"AsyncioLoop|McpServer|Reply|SyncTurn|"
    r"CancellationReport|Client|ModelContext|ModelServer|RemoteTurnHandle|Scheduler|Store|Tool"
    r"|ToolContext|Turn|TurnHandle|Worker"
)
# Our shorthand for types that Python or ASGI defines, which users spell in their own way.
STANDARD_TYPES = {"Ts", "App", "Scope", "StrPath"}


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("agentloop")


def spelled(default):
    if isinstance(default, type):
        return default.__name__
    if default is attrs.NOTHING or not isinstance(default, str | int | float | tuple | None):
        return "..."
    return repr(default)


def unpacked_options(function):
    """The keywords that its overloads give as `**options: Unpack[...]`."""
    for overload in typing.get_overloads(function) if inspect.isfunction(function) else ():
        for options in typing.get_args(overload.__annotations__.get("options")):
            return list(options.__annotations__)
    return []


def parameters_of(function):
    """Names, kinds and defaults. Annotations print differently in each version of Python."""
    found, words = inspect.signature(function).parameters.values(), []
    for each in found:
        if each.name in ("self", "cls", *INTERNAL):
            continue
        if each.kind is each.KEYWORD_ONLY and not any(word[0] == "*" for word in words):
            words.append("*")
        if each.kind is each.VAR_KEYWORD and (options := unpacked_options(function)):
            words += ["*", *(f"{option}=..." for option in options)]
            continue
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = "" if each.default is each.empty else f"={spelled(each.default)}"
        words.append(f"{stars}{each.name}{default}")
    return f"({', '.join(words)})"


def describe_function(name, function):
    return f"{name}{parameters_of(function)}" + " async" * inspect.iscoroutinefunction(function)


def assigned_in_init(cls):
    init = vars(cls).get("__init__")
    if not inspect.isfunction(init) or init.__code__.co_filename.startswith("<"):
        return []
    return [
        node.attr
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(init))))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and getattr(node.value, "id", None) == "self"
    ]


def describe_class(name, cls, exported):
    is_given = getattr(cls, "_is_protocol", False) or MADE_FOR_YOU.fullmatch(cls.__name__)
    call = "" if is_given else parameters_of(cls.__init__)
    bases = [each.__name__ for each in cls.__mro__[1:] if each in exported]
    bases += [each.__name__ for each in (TypeError, ValueError) if issubclass(cls, each)]
    yield f"{name}{call} class" + (f", a {' and '.join(bases)}" if bases else "")
    members = set()
    for owner in cls.__mro__:
        if is_ours(owner) and (owner is cls or owner not in exported):
            members.update(vars(owner), inspect.get_annotations(owner), assigned_in_init(owner))
    for member in sorted(KEPT_OF.get(cls.__name__, members - INTERNAL)):
        if member.startswith("_") and member not in PROTOCOL_METHODS:
            continue
        value = getattr(cls, member, None)
        if inspect.isroutine(value):
            yield describe_function(f"{name}.{member}", value)
        else:
            yield f"{name}.{member}" + (f" = {value!r}" if isinstance(value, str) else "")


def exports():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def describe_api():
    exported = [thing for _, thing in exports() if inspect.isclass(thing)]
    for name, thing in exports():
        if thing in exported and is_ours(thing):
            yield from describe_class(name, thing, exported)
        elif inspect.isfunction(thing):
            yield describe_function(name, thing)
        else:
            yield f"{name} type"


def test_the_api_is_as_pinned():
    """A line may be added, or gain an optional keyword. Any other change breaks programs."""
    assert list(describe_api()) == PINNED.read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("name", MODULES)
def test_a_package_has_no_public_name_beside_its_exports(name):
    """What `__all__` leaves out is private by its name, or is not ours."""
    module = sys.modules.get(name) or importlib.import_module(name)
    own = {
        each
        for each, thing in vars(module).items()
        if not each.startswith("_") and getattr(thing, "__module__", "").startswith(name + ".")
    }
    assert own <= set(module.__all__)


def test_every_export_and_method_is_documented():
    """The reference is made from these docstrings."""
    bare = []
    for name, thing in exports():
        if is_ours(thing) and (inspect.isclass(thing) or inspect.isfunction(thing)):
            members = vars(thing).items() if inspect.isclass(thing) else ()
            bare += [name] * (not thing.__doc__)
            bare += [
                f"{name}.{member}"
                for member, value in members
                if not member.startswith("_")
                and (inspect.isfunction(value) or isinstance(value, property))
                and not value.__doc__
            ]
    assert not bare


def aliases_in(module):
    """The names that a module assigns at its top level, and that are spelled as types are."""
    for node in ast.parse(inspect.getsource(module)).body:
        for target in getattr(node, "targets", [getattr(node, "target", None)]):
            name = getattr(target, "id", "")
            if re.match(r"_?[A-Z][a-z]", name) and not isinstance(
                vars(module)[name], typing.TypeVar
            ):
                yield name


def public_annotations(node):
    """The annotations in a function's signature, or of a class's public members."""
    if isinstance(node, ast.ClassDef):
        for member in node.body:
            name = getattr(member, "name", getattr(getattr(member, "target", None), "id", "_"))
            if not name.startswith("_") or name in ("__init__", *PROTOCOL_METHODS):
                yield from public_annotations(member)
    elif isinstance(node, ast.AnnAssign):
        yield node.annotation
    else:
        yield from (arg.annotation for arg in ast.walk(node.args) if isinstance(arg, ast.arg))
        yield node.returns


def test_every_alias_in_a_signature_is_exported():
    """A user who annotates what they pass or receive can import the name that we show."""
    ours = [thing for _, thing in exports() if is_ours(thing)]
    modules = [module for name, module in sys.modules.items() if name.startswith("agentloop.")]
    aliases = {name for module in modules for name in aliases_in(module)}
    used = set()
    for thing in ours:
        for owner in filter(is_ours, getattr(thing, "__mro__", [thing])):
            for node in ast.parse(inspect.getsource(sys.modules[owner.__module__])).body:
                if getattr(node, "name", None) == owner.__name__:  # with a function's overloads
                    for annotation in filter(None, public_annotations(node)):
                        used.update(re.findall(r"\w+", ast.unparse(annotation)))
    assert {"Content", "Hook", "TurnStatus"} <= used & aliases
    missing = (used & aliases) - STANDARD_TYPES - {name.rpartition(".")[2] for name, _ in exports()}
    assert not missing, ", ".join(missing)


if __name__ == "__main__":
    PINNED.write_text("\n".join(describe_api()) + "\n", encoding="utf-8")
