"""Writes docs/reference.md from the code: `python -m tests.docs.reference`.

Types are copied from the source text, since each version of Python prints them in its own way.
"""

import ast
import functools
import importlib
import importlib.util
import inspect
import re
import textwrap
from pathlib import Path

import attrs

from tests.test_public_api import (
    INTERNAL,
    KEPT_OF,
    MADE_FOR_YOU,
    PROTOCOL_METHODS,
    assigned_in_init,
    exports,
    is_ours,
)

COMMAND = "python -m tests.docs.reference"
PAGE = Path(__file__).parents[2] / "docs" / "reference.md"
WIDTH = 100
OPENING = f"""\
# API reference

<!-- Written by `{COMMAND}`. Edit the docstrings, not this page. -->

Every export, by topic. Under a class, a name with a leading dot is an attribute or a method, and
one without is an argument, which is often an attribute too. A class with no signature is one that
you are given, a protocol that you implement, or an error that takes `AgentloopError`'s arguments.
"""
# Each topic's pages, and how the names of its exports' modules begin, in the order to show them.
TOPICS = {
    "Agents and turns": (
        "turns limits",
        "_turn.agent _turn.turn _values.results _values.usage _values.limits",
    ),
    "Tools": ("tools", "_tools.definition _tools"),
    "asyncio and plain code": ("hosts", "_hosts"),
    "Pausing": ("pausing", "_values.pausing"),
    "Hooks": ("hooks", "_turn.hooks _turn.state"),
    "Scheduler": ("scheduler customers", "_scheduler.scheduler _scheduler _turn.waits"),
    "Messages": ("turns", "_values.messages _values.serial _wire.importing"),
    "Events": ("turns", "_values.events"),
    "Errors": ("limits", "_values.errors"),
    "Models": (
        "models providers",
        "models._openai models._anthropic models._gemini models._bedrock models._vertex "
        "models _wire",
    ),
    "Ready-made hooks": ("long-histories guards", "hooks _turn.guards"),
    "Code mode": ("code-mode", "code"),
    "Skills": ("skills", "skills"),
    "Toolkit": ("toolkit", "toolkit _values.text"),
    "Testing": (
        "testing checking-cancellation",
        "testing._script testing._server testing",
    ),
    "Store": ("store", "store._store store"),
    "MCP": ("mcp", "mcp._open mcp"),
    "Web apps": ("web ai-sdk", "asgi _threads"),
    "Tracing": ("tracing", "otel"),
    "Temporal": ("temporal", "temporal"),
    "Command line": ("cli", "cli"),
}


@functools.cache
def statements_of(module):
    """Its top-level statements, with those under `if TYPE_CHECKING:`."""
    body = ast.parse(inspect.getsource(importlib.import_module(module))).body
    return [each for node in body for each in (node.body if isinstance(node, ast.If) else [node])]


def name_of(node):
    target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
    return getattr(node, "name", None) or getattr(target, "id", None)


def find(module, name):
    """The module that defines `name`, and the last statement that does so, following imports."""
    for node in reversed(statements_of(module)):
        if name_of(node) == name:
            return module, node
        if isinstance(node, ast.ImportFrom) and name in (each.name for each in node.names):
            package = importlib.import_module(module).__package__
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            return find(source, name)
    raise LookupError(f"{module} neither defines nor imports {name} at its top level.")


def members_of(cls):
    """Each name in the body of the class or of a base of ours: its owner and its statement."""
    return {
        name_of(node): (owner, node)
        for owner in filter(is_ours, reversed(cls.__mro__))
        for node in find(owner.__module__, owner.__name__)[1].body
        if name_of(node)
    }


def source(node):
    return ast.unparse(node).replace("'", '"').replace(" ** ", "**")


def type_text(node):
    """An annotation, without the quotes that put off its evaluation."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        node = ast.parse(node.value, mode="eval").body
    return re.sub(r'"([A-Z][a-z][\w.\[\], |]*)"', r"\1", source(node))


def default_text(node, module):
    """A default as it is written, except that a constant's name gives way to its value."""
    if isinstance(node, ast.Name) and node.id.isupper():
        module, constant = find(module, node.id)
        return default_text(constant.value, module)
    return source(node)


def parameter(name, annotation, default, module):
    typed = f"{name}: {type_text(annotation)}" if annotation else name
    return f"{typed} = {default_text(default, module)}" if default else typed


def parameters_of(function, module):
    found = function.args
    positional = [*found.posonlyargs, *found.args]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults
    for each, default in zip(positional, defaults, strict=True):
        if each.arg not in ("self", "cls", *INTERNAL):
            yield parameter(each.arg, each.annotation, default, module)
    if found.vararg:
        yield parameter(f"*{found.vararg.arg}", found.vararg.annotation, None, module)
    elif found.kwonlyargs:
        yield "*"
    for each, default in zip(found.kwonlyargs, found.kw_defaults, strict=True):
        yield parameter(each.arg, each.annotation, default, module)
    if found.kwarg and (options := unpacked_options(function, module)):
        yield "*"
        yield from (f"{name_of(each)}: {type_text(each.annotation)} = ..." for each in options)
    elif found.kwarg:
        yield parameter(f"**{found.kwarg.arg}", found.kwarg.annotation, None, module)


def unpacked_options(function, module):
    """The keys of the TypedDict that a function's overloads give as `**options: Unpack[...]`."""
    first = next((each for each in statements_of(module) if name_of(each) == function.name), None)
    if first and (unpacked := re.search(r"\*\*options: Unpack\[(\w+)\]", source(first))):
        return [each for each in find(module, unpacked[1])[1].body if name_of(each)]
    return []


def field_parameter(field, node, module):
    """The argument that attrs makes of a field. With a converter, it takes what that takes."""
    annotation, default = node.annotation, node.value
    if isinstance(default, ast.Call) and source(default.func) == "attrs.field":
        options = {each.arg: each.value for each in default.keywords}
        default = ast.Constant(...) if "factory" in options else options.get("default")
        if isinstance(converter := options.get("converter"), ast.Name) and is_ours(field.converter):
            taken = find(module, converter.id)[1].args.args[0].annotation
            annotation = annotation if source(taken) in ("object", "Any") else taken
    return parameter(field.alias, annotation, default, module)


def constructor_of(cls):
    """Its parameters, or None if users do not call it or it inherits an export's."""
    if getattr(cls, "_is_protocol", False) or MADE_FOR_YOU.fullmatch(cls.__name__):
        return None
    members = members_of(cls)
    if "__init__" in members:
        owner, node = members["__init__"]
        return None if is_exported_base(owner, cls) else [*parameters_of(node, owner.__module__)]
    positional, keywords = [], []
    for field in attrs.fields(cls) if attrs.has(cls) else ():
        owner, node = members[field.name]
        if field.init and field.name not in INTERNAL and not is_exported_base(owner, cls):
            text = field_parameter(field, node, owner.__module__)
            (keywords if field.kw_only else positional).append(text)
    return [*positional, *["*"] * bool(keywords), *keywords]


@functools.cache
def exported_classes():
    return {thing for _, thing in exports() if inspect.isclass(thing)}


def is_exported_base(owner, cls):
    return owner is not cls and owner in exported_classes()


def signature(name, parameters, ending=""):
    """The pieces of a signature, between which a line may break."""
    pieces = [f"{each}," for each in parameters[:-1]] + (parameters[-1:] or [""])
    pieces[0] = f"{name}({pieces[0]}"
    pieces[-1] += f"){ending}"
    return pieces


def function_signature(node, module):
    returns, prefix = type_text(node.returns), "async " * isinstance(node, ast.AsyncFunctionDef)
    if any(
        re.search("opens_block|asynccontextmanager", source(each)) for each in node.decorator_list
    ):
        returns, prefix = re.sub(r"^\w+", "AbstractAsyncContextManager", returns), ""
    parameters = list(parameters_of(node, module))
    if block := re.fullmatch(r"Abstract(Async)?ContextManager\[(.+?)(, Any|, None)?\]", returns):
        opening = "async with" if block[1] else "with"
        return signature(f"{opening} {node.name}", parameters, f" as {block[2]}")
    return signature(prefix + node.name, parameters, f" -> {returns}")


def split_docstring(docstring):
    """Its paragraphs, and what its sections say of each argument, attribute or error."""
    paragraphs, notes = [], {}
    for block in re.split(r"\n\n(?=\S)", docstring or ""):
        heading, _, body = block.partition(":\n")
        if heading in ("Args", "Attributes", "Raises"):
            entries = re.findall(r"^    (\S+): (.+(?:\n     .+)*)", body, re.MULTILINE)
            notes |= {"raises " * (heading == "Raises") + name: note for name, note in entries}
        elif block:
            paragraphs.append(block)
    return paragraphs, notes


def fill(pieces, first="", rest=""):
    lines = [first + pieces[0]]
    for piece in pieces[1:]:
        if len(lines[-1]) + len(piece) < WIDTH:
            lines[-1] += f" {piece}"
        else:
            lines.append(rest + piece)
    return "\n".join(lines)


def bullet(pieces, text="", depth=0):
    code = [f"`{pieces[0]}", *pieces[1:]]
    code[-1] += "`:" if text else "`"
    indent = "    " * depth
    return fill([*code, *text.split()], f"{indent}- ", f"{indent}  ")


def note_bullets(notes, parameters, owner, depth=0):
    names = {each.partition(":")[0] for each in parameters}
    for name, note in notes.items():
        if not (name in names or name.startswith("raises ")):
            raise LookupError(f"The docstring of {owner} describes {name}, which it lacks.")
        yield bullet([name], note, depth)


def member_bullets(cls, parameters, notes):
    """Attributes that are not arguments, and methods. Takes the notes that it uses."""
    arguments = {each.partition(":")[0] for each in parameters}
    kept = KEPT_OF.get(cls.__name__)
    for name in sorted(kept) if kept else assigned_in_init(cls):
        if not (name.startswith("_") or name in arguments or name in members_of(cls)):
            yield bullet([f".{name}"], notes.pop(name, ""))
    for name, (owner, node) in members_of(cls).items():
        is_private = name.startswith("_") and name not in PROTOCOL_METHODS
        if (
            is_private
            or name in INTERNAL
            or (kept and name not in kept)
            or name in arguments
            or is_exported_base(owner, cls)
        ):
            continue
        if isinstance(node, ast.AnnAssign):
            yield bullet([f".{name}: {type_text(node.annotation)}"], notes.pop(name, ""))
        elif isinstance(node, ast.Assign):
            yield bullet([f".{name} = {source(node.value)}"], notes.pop(name, ""))
        elif isinstance(value := getattr(cls, name), property):
            is_setter = len(node.args.args) == 2
            annotation = node.args.args[1].annotation if is_setter else node.returns
            yield bullet([f".{name}: {type_text(annotation)}"], value.__doc__ or notes.pop(name))
        else:
            paragraphs, own_notes = split_docstring(ast.get_docstring(node))
            pieces = function_signature(node, owner.__module__)
            pieces[0] = pieces[0].replace(f"{name}(", f".{name}(", 1)
            yield bullet(pieces, " ".join(paragraphs))
            yield from note_bullets(own_notes, list(parameters_of(node, owner.__module__)), name, 1)


def describe_class(cls, node):
    paragraphs, notes = split_docstring(ast.get_docstring(node))
    parameters = constructor_of(cls)
    pieces = [cls.__name__] if parameters is None else signature(cls.__name__, parameters)
    if bases := [
        f"`{each.__name__}`"
        for each in cls.__bases__
        if each in exported_classes() or each in (TypeError, ValueError)
    ]:
        paragraphs[-1] += f" Extends {' and '.join(bases)}."
    members = list(member_bullets(cls, parameters or [], notes))
    if issubclass(cls, Exception) and members == [bullet([f'.code = "{cls.code}"'])]:
        members = []
        if f'"{cls.code}"' not in cls.__doc__:
            paragraphs[-1] += f' Code: `"{cls.code}"`.'
    return pieces, paragraphs, [*note_bullets(notes, parameters or [], cls.__name__), *members]


def describe(module, node):
    """An export's signature, its paragraphs and its bullets."""
    name = name_of(node)
    if isinstance(node, ast.ClassDef):
        return describe_class(getattr(importlib.import_module(module), name), node)
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        paragraphs, notes = split_docstring(ast.get_docstring(node))
        parameters = list(parameters_of(node, module))
        return (
            function_signature(node, module),
            paragraphs,
            [*note_bullets(notes, parameters, name)],
        )
    statements = statements_of(module)
    docstring = statements[statements.index(node) + 1].value.value
    pieces = f"{name} = {type_text(node.value)}".split(" ")
    return pieces, split_docstring(inspect.cleandoc(docstring))[0], []


def is_entrance(name):
    return name.startswith(("open_", "create_"))


def place_of(name, module):
    """The topic of an export, and its rank there."""
    for topic, (_, prefixes) in TOPICS.items():
        for rank, prefix in enumerate(prefixes.split()):
            if module.startswith(f"agentloop.{prefix}"):
                return topic, rank
    raise LookupError(f"{name} has no topic. Add {module} to TOPICS in tests/docs/reference.py.")


def write_topic(topic, entries):
    """An export with much to say gets a heading. The rest share one list at the end."""
    packages = " and ".join(sorted({f"`{package}`" for *_, package, _, _ in entries}))
    guides = ", ".join(f"[{page}.md]({page}.md)" for page in TOPICS[topic][0].split())
    yield f"## {topic}"
    yield fill(f"Import from {packages}. Guide: {guides}.".split())
    brief = []
    for *_, module, node in entries:
        pieces, paragraphs, bullets = describe(module, node)
        if len(paragraphs) == 1 and len(bullets) <= 1 and not is_entrance(name_of(node)):
            nested = [textwrap.indent(each, "    ") for each in bullets]
            brief.append("\n".join([bullet(pieces, paragraphs[0]), *nested]))
            continue
        yield f"### {name_of(node)}"
        if pieces != [name_of(node)]:
            yield f"```text\n{fill(pieces, rest='    ')}\n```"
        yield from paragraphs
        if bullets:
            yield "\n".join(bullets)
    if brief:
        if len(brief) < len(entries):
            yield f"### {topic}: other names"
        yield "\n".join(brief)


def write_reference():
    topics = {topic: [] for topic in TOPICS}
    for path, _ in exports():
        package, _, name = path.rpartition(".")
        module, node = find(package, name)
        topic, rank = place_of(path, module)
        topics[topic].append(
            ((rank, not is_entrance(name), module, node.lineno), package, module, node)
        )
    contents = [f"[{topic}](#{topic.lower().replace(' ', '-')})" for topic in TOPICS]
    blocks = [OPENING, fill([f"{each} ·" for each in contents[:-1]] + contents[-1:])]
    for topic, entries in topics.items():
        blocks += write_topic(topic, sorted(entries, key=lambda entry: entry[0]))
    return "\n\n".join(block.rstrip("\n") for block in blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(write_reference(), encoding="utf-8", newline="\n")
