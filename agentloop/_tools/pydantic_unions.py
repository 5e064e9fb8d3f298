"""Tags for the look-alike members of unions inside pydantic's types. Imports pydantic."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import SchemaValidator, core_schema

from .._values import json
from .._values.aliases import nodes_of
from .shapes import Schema
from .unions import choose_tags, name_of, with_tag, without

_UNTAGGED = ""


def _choices(union: Any) -> list[Any]:
    return [each[0] if isinstance(each, tuple) else each for each in union["choices"]]


def tagged(adapter: Any, tags_by_class: dict[Any, dict[str, str]]) -> tuple[Schema, Any]:
    """The adapter's JSON Schema, and a validator that obeys the tags which were added to it."""
    unions: list[Any] = []

    class Generator(GenerateJsonSchema):
        def union_schema(self, schema: Any) -> Any:
            result = super().union_schema(schema)
            members = result.get("anyOf", ())
            if len(members) == len(schema["choices"]) and sum("$ref" in m for m in members) > 1:
                # A mark, to find this union again once its members are all defined.
                result["anyOf"][0] = result["anyOf"][0] | {"x-union": len(unions)}
                unions.append(schema)
            return result

    source = adapter.json_schema(schema_generator=Generator)
    definitions = source.get("$defs", {})
    classes = {
        node.get("ref"): node["cls"]
        for node in nodes_of(adapter.core_schema)
        if isinstance(node.get("cls"), type)
    }
    found: dict[int, tuple[str, dict[str, int]]] = {}
    for node in list(nodes_of(source)):
        members = node.get("anyOf")
        if not isinstance(members, list) or not all(isinstance(m, dict) for m in members):
            continue
        first = next((at for at, each in enumerate(members) if "x-union" in each), None)
        if first is None:
            continue
        union = unions[members[first].pop("x-union")]
        choices = _choices(union)
        targets = [
            each.get("$ref", "").rpartition("/")[2] for each in members[first:][: len(choices)]
        ]
        schemas = [definitions.get(target, {}) for target in targets]
        sources = [
            c.get("cls") or classes.get(c.get("schema_ref") or c.get("ref")) for c in choices
        ]
        key, tags = choose_tags(schemas, [name_of(each) for each in sources])
        if not tags or not _CAN_REBUILD:
            continue
        found[id(union)] = key, tags
        for tag, at in tags.items():
            name = f"{targets[at]}.{key}.{at}"
            definitions[name] = with_tag(schemas[at], key, tag)
            members[first + at] = {"$ref": f"#/$defs/{name}"}
            tags_by_class[sources[at]] = {key: tag}
    if not found:
        return source, adapter
    return source, _validator(_rewritten(adapter.core_schema, found))


def _validator(schema: Any) -> SchemaValidator:
    # Otherwise pydantic takes each model's own validator, and ignores the rewritten schema.
    return SchemaValidator(schema, _use_prebuilt=False)


try:
    _CAN_REBUILD = bool(_validator(core_schema.any_schema()))
except TypeError:  # an older pydantic
    _CAN_REBUILD = False


def _rewritten(node: Any, found: dict[int, tuple[str, dict[str, int]]]) -> Any:
    if type(node) in (list, tuple):
        return type(node)(_rewritten(each, found) for each in node)
    if type(node) is not dict:
        return node
    copy: Any = {name: _rewritten(each, found) for name, each in node.items()}
    if id(node) not in found:
        return copy
    key, tags = found[id(node)]
    reference = copy.pop("ref", None)

    def strip(value: Any) -> bytes:
        return json.dumps(without(key, value))  # JSON again, so that a strict model takes dates

    choices = {
        tag: core_schema.no_info_before_validator_function(
            strip, core_schema.json_schema(_choices(copy)[at])
        )
        for tag, at in tags.items()
    }

    def tag_of(value: Any) -> Any:
        return (value.get(key) or _UNTAGGED) if isinstance(value, dict) else _UNTAGGED

    return core_schema.tagged_union_schema({**choices, _UNTAGGED: copy}, tag_of, ref=reference)
