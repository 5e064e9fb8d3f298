"""Types that pydantic validates. Loaded on first use, since it imports pydantic."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import pydantic
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import SchemaValidator, core_schema

from .._values import json
from .._values.errors import ToolDefinitionError
from .._values.foreign import nodes_of
from .shapes import MismatchError, Path, Schema, Shape, encoded, free_name, reread
from .unions import choose_tags, defined, lost_keys, with_tag, without

_SCHEMA_MAPS = ("properties", "patternProperties")
_DATA = ("default", "enum", "const", "examples", "required")
_KEPT = "__agentloop_description__"


@attrs.frozen(eq=False)
class _Description:
    """What pydantic says of a type, which takes it a millisecond or more.

    Attributes:
        live: Reads the settings that can change without a `model_rebuild`.
        seen: What they were.
    """

    core: Any
    source: Schema
    validator: Any
    options: dict[str, bool]
    tags: dict[Any, dict[str, str]]
    live: Callable[[], str] | None
    seen: str | None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a class that is pickled by value goes without it


def _describe(annotation: Any) -> _Description:
    """A model keeps its own description. That refers to it, so any table would keep it alive."""
    own = vars(annotation) if isinstance(annotation, type) else {}
    core = own.get("__pydantic_core_schema__")
    if (kept := own.get(_KEPT)) and kept.core is core and kept.live() == kept.seen:
        return kept  # type: ignore[no-any-return]
    adapter, tags = pydantic.TypeAdapter(annotation), dict[Any, dict[str, str]]()
    live = _live_settings(core) if core is adapter.core_schema else None
    seen = live() if live else None
    source, validator = _with_tags(adapter, tags)
    # A result can hold a field under its own name, which pydantic would ignore for an aliased one.
    can_read_names = "by_name" in inspect.signature(adapter.validate_json).parameters
    options = {"by_name": True} if can_read_names and _names_are_free(adapter.core_schema) else {}
    made = _Description(core, source, validator, options, tags, live, seen)
    if live:
        setattr(annotation, _KEPT, made)
    return made


def _live_settings(core: Any) -> Callable[[], str] | None:
    """`None` if the user's own code writes part of the schema, and so may write another."""
    nodes = [node for node in nodes_of(core) if isinstance(node.get("type"), str)]
    classes = [node["cls"] for node in nodes if isinstance(node.get("cls"), type)]
    values = [node["default"] for node in nodes if "default" in node]
    for cls in classes:
        config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
        values += [config, config.get("json_schema_extra")]
        if "root" in getattr(cls, "model_fields", ()):
            values.append(cls.model_fields["root"].json_schema_extra)
    hooks = []
    for node in nodes:
        for key, value in (node.get("metadata") or {}).items():
            if key in ("pydantic_js_functions", "pydantic_js_annotation_functions"):
                hooks += value
            elif key.startswith("pydantic_js"):
                values.append(value)
    hooks += filter(callable, values)
    if any(not str(getattr(each, "__module__", "")).startswith("pydantic.") for each in hooks):
        return None
    return lambda: repr((values, [cls.__doc__ for cls in classes]))


def pydantic_shape(
    annotation: Any, definitions: dict[str, Schema], tags: dict[Any, dict[str, str]]
) -> Shape:
    """Adds to `definitions` those that are recursive, and inlines the others."""
    try:
        described = _describe(annotation)
    except (pydantic.PydanticUserError, NameError) as error:
        raise ToolDefinitionError(
            f"pydantic cannot describe it: {str(error).splitlines()[0]}",
            next_action="Give each of the model's fields a type that has a JSON form.",
        ) from error
    validator, options = described.validator, described.options
    tags |= described.tags
    is_discriminated = "discriminator" in described.source
    schema = _inline(dict(described.source), definitions)
    expects = "an object" if schema.get("type", "object") == "object" else f"a {schema['type']}"

    def convert(value: Any, coerce: bool) -> Any:
        if coerce and (is_discriminated or schema.get("type") in ("object", "array")):
            value = reread(value)
        try:
            # As JSON, so that a strict model still takes dates and tuples.
            return validator.validate_json(encoded(value), **options)
        except pydantic.ValidationError as error:
            raise MismatchError(_problems_in(error)) from None

    return Shape(schema, convert, expects)


def _names_are_free(core_schema: Any) -> bool:
    """Whether no field's name is the alias of another, so that one key cannot fill two fields."""
    for node in nodes_of(core_schema):
        if node.get("type") in ("model-fields", "typed-dict", "dataclass-args"):
            fields = node["fields"]
            named = fields if isinstance(fields, dict) else {each["name"]: each for each in fields}
            for name, field in named.items():
                alias = field.get("validation_alias")
                if isinstance(alias, str) and alias != name and alias in named:
                    return False
    return True


def _inline(source: Schema, definitions: dict[str, Schema]) -> Schema:
    targets = source.pop("$defs", {})
    recursive: dict[str, str] = {}

    def visit(node: Any, open_names: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [visit(item, open_names) for item in node]
        if not isinstance(node, dict):
            return node
        result: Schema = {}
        for key, value in node.items():
            if key in _SCHEMA_MAPS:
                result[key] = {name: visit(each, open_names) for name, each in value.items()}
            elif key == "oneOf" and "discriminator" in node:  # the same, and providers take it
                result["anyOf"] = visit(value, open_names)
            elif key not in ("title", "$ref", "discriminator"):
                result[key] = value if key in _DATA else visit(value, open_names)
        if "$ref" not in node:
            return result
        name = node["$ref"].rpartition("/")[2]
        if name in open_names or name in recursive:
            if name not in recursive:
                recursive[name] = free_name(name, definitions)
            return {"$ref": f"#/$defs/{recursive[name]}"} | result
        target = visit(targets[name], (*open_names, name))
        if name in recursive:
            definitions[recursive[name]] = target
        return target | result

    schema: Schema = visit(source, ())
    return schema


_UNTAGGED = ""
_OTHER_MEMBER = "other_member"
# By a union's id: the key of its tags, the position of each tag, and each member's name
# with what finds the keys that it would lose.
_Found = dict[int, tuple[str, dict[str, int], list[tuple[str, Callable[[Any], Any]]]]]


def _problems_in(error: Any) -> list[tuple[Path, str]]:
    """What the model is told. Members that it did not mean come last."""
    found = sorted(error.errors(), key=lambda each: each["type"] == _OTHER_MEMBER)
    return [(tuple(at for at in each["loc"] if at != _UNTAGGED), each["msg"]) for each in found]


def _choices(union: Any) -> list[Any]:
    return [each[0] if isinstance(each, tuple) else each for each in union["choices"]]


def _with_tags(adapter: Any, tags_by_class: dict[Any, dict[str, str]]) -> tuple[Schema, Any]:
    """The adapter's JSON Schema, and a validator that obeys the tags which were added to it."""
    unions: list[Any] = []

    class Generator(GenerateJsonSchema):
        def union_schema(self, schema: Any) -> Any:
            result = super().union_schema(schema)
            members = result.get("anyOf", ())
            references = sum("$ref" in str(each) for each in members)
            if len(members) == len(schema["choices"]) and references > 1:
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
        if not _CAN_REBUILD:
            continue
        choices = _choices(union)
        own = members[first:][: len(choices)]
        schemas = [defined(each, definitions) if "$ref" in each else {} for each in own]
        sources = [
            c.get("cls") or classes.get(c.get("schema_ref") or c.get("ref")) for c in choices
        ]
        key, tags = choose_tags(schemas, sources)
        labels = [
            schema.get("title") or str(each.get("type", "value"))
            for each, schema in zip(own, schemas, strict=True)
        ]
        checks = [partial(lost_keys, each, own, definitions=definitions) for each in own]
        found[id(union)] = key, tags, list(zip(labels, checks, strict=True))
        for tag, at in tags.items():
            members[first + at] = with_tag(own[at], key, tag, at, definitions)
            tags_by_class[sources[at]] = {key: tag}
    if not found:
        return source, adapter
    # Otherwise pydantic takes each model's own validator, and ignores the rewritten schema.
    return source, SchemaValidator(_rewritten(adapter.core_schema, found), _use_prebuilt=False)


try:
    _CAN_REBUILD = bool(SchemaValidator(core_schema.any_schema(), _use_prebuilt=False))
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
