"""A model's slips in a call's arguments, mended by the server's schema."""

from contextlib import suppress
from typing import Any

from .._tools.shapes import MismatchError, reread, scalar
from .._wire.schemas import resolve_reference

_Schema = dict[str, Any]
_TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
}
# A whole number is first read as one, as a float would lose its digits.
_SCALARS = [("number", scalar(int, {}, ""))] + [
    (_TYPES[kind], scalar(kind, {}, "")) for kind in (int, float, bool, type(None))
]


def mend_arguments(value: Any, schemas: list[Any], root: _Schema) -> Any:
    """Convert as for a function, and drop each null that is optional and refused."""
    if not (branches := _branches(schemas, root)):
        return value
    if not isinstance(value := _convert(value, _types(schemas, root)), dict | list):
        return value
    if isinstance(value, list):
        return [
            mend_arguments(item, [_item_schema(each, at) for each in branches], root)
            for at, item in enumerate(value)
        ]
    kept = {}
    for key, item in value.items():
        declared = [
            each["properties"][key]
            for each in branches
            if isinstance(each.get("properties"), dict) and key in each["properties"]
        ]
        is_refused = item is None and declared and "null" not in _types(declared, root)
        # The server's own error best tells the model about a required one.
        if not is_refused or all(key in _list(each, "required") for each in branches):
            # Which pattern a key fits is for the server to say, so such a value stays as it is.
            others: list[Any] = [
                {} if "patternProperties" in each else each.get("additionalProperties")
                for each in branches
            ]
            kept[key] = mend_arguments(item, declared or others, root)
    return kept


def _item_schema(array: _Schema, index: int) -> object:
    by_position = _list(array, "prefixItems") or _list(array, "items")
    return by_position[index] if index < len(by_position) else array.get("items")


def _branches(schemas: list[Any], root: _Schema) -> list[_Schema]:
    """These schemas, and all that they refer to or combine."""
    found: dict[int, _Schema] = {}
    waiting = list(schemas)
    while waiting:
        if isinstance(each := waiting.pop(), dict) and id(each) not in found:
            found[id(each)] = each
            waiting.append(resolve_reference(each.get("$ref"), root))
            for key in ("allOf", "anyOf", "oneOf"):
                waiting += _list(each, key)
    return list(found.values())


def _types(schemas: list[Any], root: _Schema) -> set[str]:
    """The JSON types that any of them allows. One that does not say allows all."""
    allowed: set[str] = set()
    for schema in schemas:
        if schema is None or schema is False:
            continue
        own: set[str] = set()
        for each in _branches([schema], root):
            if "const" in each or "enum" in each:
                own.update(_TYPES[type(x)] for x in _list(each, "enum") or [each.get("const")])
            elif "type" in each:
                own.update(map(str, _list(each, "type") or [each["type"]]))
            elif any(map(_says_no_type, _list(each, "anyOf") + _list(each, "oneOf"))):
                own.update(_TYPES.values())
            if each.get("nullable") is True:  # OpenAPI's spelling
                allowed.add("null")
        allowed.update(own or _TYPES.values())
    return allowed


def _says_no_type(schema: object) -> bool:
    telling = ("type", "const", "enum", "$ref", "allOf", "anyOf", "oneOf", "required", "properties")
    return schema is True or (isinstance(schema, dict) and not schema.keys() & telling)


def _convert(value: Any, types: set[str]) -> Any:
    """The one reading of a value whose own type is refused. With none, the server complains."""
    if type(value) is int and "string" in types and not types & {"integer", "number"}:
        return str(value)
    if not isinstance(value, str) or "string" in types:
        return value
    decoded = reread(value)
    if isinstance(decoded, dict | list) and _TYPES[type(decoded)] in types:
        return decoded
    for name, shape in _SCALARS:
        if name in types:
            with suppress(MismatchError):
                return shape.convert(value, True)
    return value


def _list(schema: _Schema, key: str) -> list[Any]:
    value = schema.get(key)
    return value if isinstance(value, list) else []
