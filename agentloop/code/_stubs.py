"""Tools as the typed Python stubs that a model writes its program against. No I/O."""

import builtins
import inspect
import keyword
import re
from collections.abc import Iterable, Mapping
from typing import Any

from .._tools.records import names_seen_by, resolve_annotation
from .._tools.schema import schema_for
from .._tools.signature import layers_of
from .._tools.tools import Tool, subagent_of
from .._values.errors import ToolDefinitionError

_SIMPLE = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_MAX_DEPTH = 8
# Monty finds these before a tool. `help` and its like depend on how Python began.
_BUILT_IN = vars(builtins).keys() - {"help", "exit", "quit", "copyright", "credits", "license", "_"}


def by_python_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    """`get-user` becomes `get_user`, and a name that is taken, such as `sum`, becomes `sum_`."""
    named: dict[str, Tool] = {}
    for each in sorted(tools, key=lambda each: not _is_name(each.name)):
        name = each.name.replace("-", "_")
        while name in named or keyword.iskeyword(name) or name in _BUILT_IN:
            name += "_"
        named[name] = each
    return named


def _is_name(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)


def write_stubs(tools: Mapping[str, Tool]) -> str:
    writer = _Writer()
    functions = [writer.function(name, each) for name, each in tools.items()]
    return "\n\n".join([*writer.records.values(), *functions])


def gives_data(tool: Tool) -> bool:
    """Whether its annotation rules out a string."""
    return _result_schema(tool).get("type") in ("integer", "number", "boolean", "array", "object")


def _result_schema(tool: Tool) -> Mapping[str, Any]:
    """As far as its annotation tells. Tools that others wrote may return anything."""
    if get_team := subagent_of(tool):
        reader = get_team().root.output
        return schema_for(reader.annotation if reader else str).schema
    try:
        annotation = inspect.signature(tool.function).return_annotation
        names = names_seen_by(layers_of(tool.function)[-1])
        return schema_for(resolve_annotation(annotation, names)).schema
    except (ToolDefinitionError, TypeError, ValueError):
        return {}


class _Writer:
    def __init__(self) -> None:
        self.records: dict[str, str] = {}  # by name, each `TypedDict` that a stub refers to

    def function(self, name: str, tool: Tool) -> str:
        parameters, notes = [], []
        for key, (written, is_required, note) in self._fields(tool.schema, tool.schema, name, 0):
            if _is_name(key):
                parameters.append(f"{key}: {written}{'' if is_required else ' = ...'}")
            else:
                note = f"{written}, passed as **{{{key!r}: ...}}. {note}"
            notes += [f"{key}: {note}"] * bool(note)
        result = _result_schema(tool)
        gives = self._type(result, result, f"{name}_result", 0)
        about = "\n".join(filter(None, [tool.description, *notes])).replace('"""', "'''")
        body = '"""' + about.replace("\n", "\n    ") + '"""' if about else "..."
        listed = ", ".join(["*", *parameters]) if parameters else ""
        return f"async def {name}({listed}) -> {gives}:\n    {body}"

    def _fields(
        self, schema: Mapping[str, Any], root: Mapping[str, Any], hint: str, depth: int
    ) -> list[tuple[str, tuple[str, bool, str]]]:
        properties, required = schema.get("properties"), schema.get("required")
        return [
            (
                key,
                (
                    self._type(each, root, f"{hint}_{key}", depth + 1),
                    isinstance(required, list) and key in required,
                    " ".join(str(each.get("description", "")).split())
                    if isinstance(each, dict)
                    else "",
                ),
            )
            for key, each in (properties.items() if isinstance(properties, dict) else ())
        ]

    def _type(self, schema: Any, root: Mapping[str, Any], hint: str, depth: int) -> str:
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return "Any"
        kind = schema.get("type")
        if isinstance(target := schema.get("$ref"), str):
            name = target.rpartition("/")[2]
            known = root.get("$defs") or root.get("definitions")
            found = known.get(name) if isinstance(known, dict) else None
            return self._type(found, root, name, depth + 4)  # it may refer to itself
        if "const" in schema or isinstance(schema.get("enum"), list):
            return f"Literal[{', '.join(map(repr, schema.get('enum') or [schema.get('const')]))}]"
        members = [{**schema, "type": x} for x in kind] if isinstance(kind, list) else None
        members = members or schema.get("anyOf") or schema.get("oneOf")
        if members and isinstance(members, list):
            return " | ".join(dict.fromkeys(self._type(x, root, hint, depth + 1) for x in members))
        if kind == "array":
            return f"list[{self._type(schema.get('items'), root, hint, depth + 1)}]"
        if fields := self._fields(schema, root, hint, depth):
            return self._record(hint, fields)
        if kind == "object":
            values = self._type(schema.get("additionalProperties"), root, hint, depth + 1)
            return f"dict[str, {values}]"
        return _SIMPLE.get(str(kind), "Any")

    def _record(self, hint: str, fields: list[tuple[str, tuple[str, bool, str]]]) -> str:
        body = "\n".join(
            f"    {key if _is_name(key) else repr(key)}: "
            + (written if is_required else f"NotRequired[{written}]")
            + (f"  # {note}" if note else "")
            for key, (written, is_required, note) in fields
        )
        name = "".join(word[:1].upper() + word[1:] for word in re.findall(r"[A-Za-z0-9]+", hint))
        while self.records.setdefault(name, text := f"class {name}(TypedDict):\n{body}") != text:
            name += "_"
        return name
