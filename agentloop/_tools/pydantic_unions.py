"""Tags for the look-alike members of unions inside pydantic's types. Imports pydantic."""

from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import SchemaValidator, core_schema

from .._values import json
from .._values.aliases import nodes_of
from .shapes import Path, Schema
from .unions import choose_tags, lost_keys, name_of, with_tag, without

_UNTAGGED = ""
_OTHER_MEMBER = "other_member"
# By a union's id: the key of its tags, the position of each tag, and each member's name
# with what finds the keys that it would lose.
_Found = dict[int, tuple[str, dict[str, int], list[tuple[str, Callable[[Any], Any]]]]]


def problems_in(error: Any) -> list[tuple[Path, str]]:
    """What the model is told. Members that it did not mean come last."""
    found = sorted(error.errors(), key=lambda each: each["type"] == _OTHER_MEMBER)
    return [(tuple(at for at in each["loc"] if at != _UNTAGGED), each["msg"]) for each in found]


def _choices(union: Any) -> list[Any]:
    return [each[0] if isinstance(each, tuple) else each for each in union["choices"]]


def tagged(adapter: Any, tags_by_class: dict[Any, dict[str, str]]) -> tuple[Schema, Any]:
    """The adapter's JSON Schema, and a validator that obeys the tags which were added to it."""
    unions: list[Any] = []

    class Generator(GenerateJsonSchema):
        def union_schema(self, schema: Any) -> Any:
            result = super().union_schema(schema)
            members = result.get("anyOf", ())
            if (
                len(members) == len(schema["choices"])
                and sum("$ref" in str(m) for m in members) > 1
            ):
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
    found: _Found = {}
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
        if not _CAN_REBUILD:
            continue
        own = members[first:][: len(choices)]
        found[id(union)] = (
            key,
            tags,
            [
                (
                    schema.get("title") or str(each.get("type", "value")),
                    partial(lost_keys, each, own, definitions=definitions),
                )
                for each, schema in zip(own, schemas, strict=True)
            ],
        )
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


def _only_if_meant(member: Any, is_lost: Callable[[Any], Any]) -> Any:
    def tag_of(value: Any) -> str | None:
        return None if is_lost(value) else _UNTAGGED

    # A validator function would hand the member Python's values, which a strict model refuses.
    return core_schema.tagged_union_schema(
        {_UNTAGGED: member},
        tag_of,
        custom_error_type=_OTHER_MEMBER,
        custom_error_message="Has keys that do not belong to this member",
    )


def _rewritten(node: Any, found: _Found) -> Any:
    if type(node) in (list, tuple):
        return type(node)(_rewritten(each, found) for each in node)
    if type(node) is not dict:
        return node
    copy: Any = {name: _rewritten(each, found) for name, each in node.items()}
    if id(node) not in found:
        return copy
    key, tags, checks = found[id(node)]
    members = _choices(copy)
    copy["choices"] = [
        (_only_if_meant(member, is_lost), label)
        for member, (label, is_lost) in zip(members, checks, strict=True)
    ]
    if not tags:
        return copy
    reference = copy.pop("ref", None)

    def strip(value: Any) -> bytes:
        return json.dumps(without(key, value))  # JSON again, so that a strict model takes dates

    choices = {
        tag: core_schema.no_info_before_validator_function(
            strip, core_schema.json_schema(members[at])
        )
        for tag, at in tags.items()
    }

    def tag_of(value: Any) -> Any:
        return (value.get(key) or _UNTAGGED) if isinstance(value, dict) else _UNTAGGED

    return core_schema.tagged_union_schema({**choices, _UNTAGGED: copy}, tag_of, ref=reference)
