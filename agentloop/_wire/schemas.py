"""A JSON Schema that someone else wrote, put in a form that a provider accepts.

The result allows all that the original does, and perhaps more. A tool keeps its own schema.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

import attrs

from .._values import json

_Json = dict[str, Any]

COMBINATORS = frozenset({"anyOf", "oneOf", "allOf"})
_DEFINITIONS = ("$defs", "definitions")
_HOLD_BY_NAME = frozenset({*_DEFINITIONS, "properties", "patternProperties", "dependentSchemas"})
_HOLD_SCHEMAS = COMBINATORS | {
    *("items", "prefixItems", "additionalItems", "contains", "not", "if", "then", "else"),
    *("additionalProperties", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
}
# These speak of properties by key, so they would be wrong once a key is renamed.
_NAME_KEYS = frozenset(
    {"dependencies", "dependentRequired", "dependentSchemas", "propertyNames"}
    | {"not", "if", "then", "else"}
)
_EXCLUSIVE = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
_MAX_KEY = 64
# Here, since every format may reach Claude through a gateway.
NOT_IN_CLAUDES_KEYS = re.compile(r"[^A-Za-z0-9_.-]")


@attrs.frozen(kw_only=True, eq=False)
class SchemaRules:
    """What a provider demands of a tool's schema, besides that it be of draft 2020-12.

    Attributes:
        refused_at_root: Keywords that it takes only further in.
        refused_in_keys: Characters that the root's keys may not hold. With this, a key also has
            from 1 to 64 characters.
        needs_items: Every array has `items`, which is an object.
        needs_properties: The root has `properties`.
    """

    refused_at_root: frozenset[str] = frozenset()
    refused_in_keys: re.Pattern[str] | None = None
    needs_items: bool = False
    needs_properties: bool = False


def fit_schema(
    schema: Mapping[str, Any], rules: SchemaRules
) -> tuple[Mapping[str, Any], dict[str, str]]:
    """The schema to send (itself, if it will do), and the new name of each renamed key."""
    try:
        respelled = _map_schemas(schema, respell)
        repaired = _map_schemas(respelled, lambda node: _repair(node, respelled, rules))
        fitted = _flatten(repaired, rules.refused_at_root)
        if new_keys := _new_keys(fitted.get("properties", {}), rules.refused_in_keys):
            fitted = _rename(_move_to_description(fitted, _NAME_KEYS), new_keys)
        if fitted is not repaired:
            fitted = _rehome_references(fitted, repaired)
        if rules.needs_properties:
            fitted.setdefault("properties", {})
        return (schema if fitted == schema else fitted), new_keys
    except RecursionError:
        return schema, {}  # the provider will say what it makes of it


def _map_schemas(schema: Any, change: Callable[[_Json], _Json]) -> Any:
    """A copy with `change` applied to each schema in it, but not to data such as a default."""
    if isinstance(schema, list | tuple):
        return [_map_schemas(inner, change) for inner in schema]
    if not isinstance(schema, Mapping):
        return schema
    node = dict(schema)
    for name, value in schema.items():
        if name in _HOLD_SCHEMAS:
            node[name] = _map_schemas(value, change)
        elif name in _HOLD_BY_NAME and isinstance(value, Mapping):
            node[name] = {key: _map_schemas(inner, change) for key, inner in value.items()}
    return change(node)


def respell(node: _Json) -> _Json:
    """Respell what older drafts allowed, and drop slips such as `"required": null`."""
    for exclusive, inclusive in _EXCLUSIVE.items():
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and inclusive in node:
            node[exclusive] = node.pop(inclusive)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", {})
    _mend_keywords(node)
    if "$ref" in node:
        node["$ref"] = re.sub(r"/items(?=/\d)", "/prefixItems", node["$ref"])
    return node


def _repair(node: _Json, root: _Json, rules: SchemaRules) -> _Json:
    """Drop a reference to nothing, and give an array the `items` that the provider wants."""
    if node.get("$ref", "").startswith("#/") and resolve_reference(node["$ref"], root) is None:
        del node["$ref"]
    kind = node.get("type")
    is_array = kind == "array" or (isinstance(kind, list) and "array" in kind)
    if rules.needs_items and is_array and not isinstance(node.get("items"), Mapping):
        if node.get("items") is False and isinstance(node.get("prefixItems"), list):
            node.setdefault("maxItems", len(node["prefixItems"]))
        node["items"] = {}
    return node


def _flatten(root: _Json, refused: frozenset[str]) -> _Json:
    """One object with the properties of every alternative. Words say which go together."""
    if not root.keys() & refused:
        return root
    properties, required = _gather(root, root, {})
    flat = {**_move_to_description(root, refused), "type": "object", "properties": properties}
    return {**flat, "required": required} if required else flat


def _gather(
    node: Any, root: _Json, known: dict[int, tuple[_Json, list[str]]]
) -> tuple[_Json, list[str]]:
    """Every property that `node` can have, and the keys that it always has."""
    if not isinstance(node, dict):
        return {}, []
    if id(node) in known:
        return known[id(node)]
    known[id(node)] = {}, []  # for a reference that leads back here
    properties = dict(node.get("properties", {}))
    required = [key for key in node.get("required", ()) if isinstance(key, str)]
    for part in [resolve_reference(node.get("$ref"), root), *node.get("allOf", ())]:
        more, needed = _gather(part, root, known)
        for key, inner in more.items():
            own = properties.get(key, {})
            are_objects = isinstance(own, dict) and isinstance(inner, dict)
            properties[key] = {**inner, **own} if are_objects else inner
        required += needed
    for name in ("anyOf", "oneOf"):
        choices = [_gather(choice, root, known) for choice in node.get(name, ())]
        for key in dict.fromkeys(key for more, _ in choices for key in more):
            if properties.get(key, True) in (True, {}):
                properties[key] = _any_of([more[key] for more, _ in choices if key in more])
        if choices:
            required += [key for key in choices[0][1] if all(key in c[1] for c in choices)]
    known[id(node)] = properties, list(dict.fromkeys(required))
    return known[id(node)]


def _any_of(schemas: list[Any]) -> Any:
    # An alternative says `false` of a property that belongs to the others.
    distinct = list({json.dumps(each): each for each in schemas if each is not False}.values())
    if len(distinct) < 2:
        return distinct[0] if distinct else False
    said = dict.fromkeys(each.get("description") for each in distinct if isinstance(each, dict))
    return _described({"anyOf": distinct}, " ".join(filter(None, said)))


def resolve_reference(reference: object, root: _Json) -> Any:
    """What a reference within the schema points at, or `None`."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(found, dict):
            found = found.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(found, list) and re.fullmatch("[0-9]{1,9}", step):
            found = found[int(step)] if int(step) < len(found) else None
        else:
            return None
    return found


def _described(schema: _Json, note: str) -> _Json:
    description = f"{schema.get('description', '')}\n\n{note}".strip()
    return {**schema, "description": description} if description else schema


def _move_to_description(root: _Json, names: frozenset[str]) -> _Json:
    kept = {name: value for name, value in root.items() if name not in names}
    moved = {name: value for name, value in root.items() if name in names and name != "$ref"}
    note = f"The arguments must also fit: {json.dumps(moved).decode()}" if moved else ""
    return _described(kept, note)


def _new_keys(properties: _Json, refused: re.Pattern[str] | None) -> dict[str, str]:
    new_keys: dict[str, str] = {}
    taken = set(properties)
    for key in properties:
        if refused and (refused.search(key) or not 0 < len(key) <= _MAX_KEY):
            new = stem = refused.sub("_", key).strip("_")[: _MAX_KEY - 8] or "key"
            number = len(new_keys)
            while new in taken:
                number += 1
                new = f"{stem}_{number}"
            taken.add(new)
            new_keys[key] = new
    return new_keys


def _rename(root: _Json, new_keys: Mapping[str, str]) -> _Json:
    properties = {}
    for key, inner in root["properties"].items():
        # The tool's description and its errors still use the old key.
        is_noted = key in new_keys and isinstance(inner, dict)
        noted = _described(inner, f"Also called {key}") if is_noted else inner
        properties[new_keys.get(key, key)] = noted
    required = [new_keys.get(str(key), key) for key in root.get("required", ())]
    return {**root, "properties": properties, **({"required": required} if required else {})}


def _rehome_references(fitted: _Json, original: _Json) -> _Json:
    """Copy to `$defs` each target that is no longer where its reference says."""
    definitions: _Json = dict.fromkeys(fitted.get("$defs", ()))
    homes: dict[str, str] = {}

    def rehome(node: _Json) -> _Json:
        reference = node.get("$ref", "")
        target = resolve_reference(reference, original)
        if not isinstance(target, dict) or target == resolve_reference(reference, fitted):
            return node
        if reference not in homes:
            name = f"moved{len(homes)}"
            while name in definitions:
                name += "_"
            homes[reference] = name
            bare = {k: v for k, v in target.items() if k not in (*_DEFINITIONS, "$id", "$schema")}
            definitions[name] = _map_schemas(bare, rehome)
        return {**node, "$ref": f"#/$defs/{homes[reference]}"}

    result: _Json = _map_schemas(fitted, rehome)
    return {**result, "$defs": definitions | result.get("$defs", {})} if homes else result


_LIST = (list, tuple)
_SCHEMA = (Mapping, bool)
_LISTS_OF_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems")
_KEYWORDS: dict[Any, str] = {
    str: "description title format pattern $ref $schema $id $comment $anchor $dynamicRef",
    bool: "uniqueItems deprecated readOnly writeOnly",
    int | float: "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf "
    "minLength maxLength minItems maxItems minProperties maxProperties minContains maxContains",
    _LIST: " ".join(["required", "enum", "examples", *_LISTS_OF_SCHEMAS]),
    Mapping: " ".join(["dependentRequired", *_HOLD_BY_NAME]),
    _SCHEMA: "items additionalProperties propertyNames contains not if then else "
    "unevaluatedItems unevaluatedProperties",
}
_KINDS = {name: kind for kind, names in _KEYWORDS.items() for name in names.split()}
_JSON_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
_PYTHON_TYPES = ("str", "int", "float", "bool", "list", "dict", "null")
_TYPE_NAMES = dict(zip(_JSON_TYPES + _PYTHON_TYPES, _JSON_TYPES * 2, strict=True))


def _mend_keywords(node: dict[str, Any]) -> None:
    """Respell each keyword that has one reading, and drop the others, in this node only."""
    for name in node.keys() & _KINDS.keys():
        value = node[name]
        if not isinstance(value, _KINDS[name]) or (name in _LISTS_OF_SCHEMAS and not value):
            del node[name]
        elif name in _LISTS_OF_SCHEMAS:
            node[name] = [_as_schema(inner) for inner in value]
        elif name in _HOLD_BY_NAME:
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
