"""Models write null for an argument that they mean to leave out, and servers refuse it. No I/O."""

from typing import Any

from .._wire.schemas import resolve_reference

_Schema = dict[str, Any]


def without_refused_nulls(arguments: dict[str, Any], schema: _Schema) -> dict[str, Any]:
    """Leave out each null, at any depth, whose property is optional and cannot be null."""
    pruned: dict[str, Any] = _prune(arguments, [schema], schema)
    return pruned


def _prune(value: Any, schemas: list[Any], root: _Schema) -> Any:
    if not isinstance(value, dict | list) or not (branches := _branches(schemas, root)):
        return value
    if isinstance(value, list):
        return [
            _prune(item, [_item_schema(each, at) for each in branches], root)
            for at, item in enumerate(value)
        ]
    kept = {}
    for key, item in value.items():
        declared = [
            each["properties"][key]
            for each in branches
            if isinstance(each.get("properties"), dict) and key in each["properties"]
        ]
        is_refused = item is None and declared and not any(_may_be_null(s, root) for s in declared)
        # The server's own error best tells the model about a required one.
        if not is_refused or all(key in _list(each, "required") for each in branches):
            others = [each.get("additionalProperties") for each in branches]
            kept[key] = _prune(item, declared or others, root)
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


def _may_be_null(schema: object, root: _Schema) -> bool:
    """True if any branch allows null, or none says what it allows."""
    verdicts = []
    for each in _branches([schema], root):
        if each.get("nullable") is True:  # OpenAPI's spelling
            return True
        if "const" in each or "enum" in each:
            verdicts.append(None in (_list(each, "enum") or [each.get("const")]))
        elif "type" in each:
            verdicts.append("null" in (_list(each, "type") or [each["type"]]))
        if any(option in ({}, True) for option in _list(each, "anyOf") + _list(each, "oneOf")):
            return True
    return any(verdicts) or not verdicts


def _list(schema: _Schema, key: str) -> list[Any]:
    value = schema.get(key)
    return value if isinstance(value, list) else []
