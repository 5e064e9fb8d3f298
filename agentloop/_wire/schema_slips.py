"""Keywords whose values draft 2020-12 does not allow. Providers check schemas against it."""

from collections.abc import Mapping
from typing import Any

_LIST = (list, tuple)
_SCHEMA = (Mapping, bool)
_LISTS_OF_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_KEYWORDS: dict[Any, str] = {
    str: "description title format pattern $ref $schema $id $comment $anchor $dynamicRef",
    bool: "uniqueItems deprecated readOnly writeOnly",
    int | float: "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf "
    "minLength maxLength minItems maxItems minProperties maxProperties minContains maxContains",
    _LIST: " ".join(["required", "enum", "examples", *_LISTS_OF_SCHEMAS]),
    Mapping: " ".join(["dependentRequired", *_SCHEMAS_BY_NAME]),
    _SCHEMA: "items additionalProperties propertyNames contains not if then else "
    "unevaluatedItems unevaluatedProperties",
}
_KINDS = {name: kind for kind, names in _KEYWORDS.items() for name in names.split()}
_TYPE_NAMES = {
    **{
        name: name for name in ("string", "integer", "number", "boolean", "array", "object", "null")
    },
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}


def mend_slips(node: dict[str, Any]) -> None:
    """Respell each keyword that has one reading, and drop the others, in this node only."""
    for name in node.keys() & _KINDS.keys():
        value = node[name]
        if not isinstance(value, _KINDS[name]) or (name in _LISTS_OF_SCHEMAS and not value):
            del node[name]
        elif name in _LISTS_OF_SCHEMAS:
            node[name] = [_as_schema(inner) for inner in value]
        elif name in _SCHEMAS_BY_NAME:
            node[name] = {key: _as_schema(inner) for key, inner in value.items()}
    if node.get("multipleOf", 1) <= 0:
        del node["multipleOf"]
    keys = list(dict.fromkeys(key for key in node.get("required", ()) if isinstance(key, str)))
    if len(keys) < len(node.get("required", ())):
        node["required"] = keys
    if "type" in node:
        if typed := _typed(node["type"]):
            node.update(typed)
        else:
            del node["type"]


def _as_schema(value: object) -> object:
    """People write `"string"` for `{"type": "string"}`."""
    return value if isinstance(value, Mapping | bool) else _typed(value)


def _typed(written: object) -> dict[str, Any]:
    """Empty if a name is unknown, such as "any": the rest alone would allow too little."""
    several = written if isinstance(written, list | tuple) else [written]
    names = list(dict.fromkeys(_TYPE_NAMES.get(str(each).lower()) for each in several))
    if not names or None in names:
        return {}
    return {"type": names if several is written else names[0]}
