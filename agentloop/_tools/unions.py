"""Unions: which member a value means, and a tag for members that JSON could not tell apart."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations, count
from typing import Any

from .shapes import MismatchError, Path, Schema, Shape, reread, show


def _values(schema: Schema | bool) -> list[Any] | None:
    if not isinstance(schema, dict):  # `true`, in a custom schema
        return None
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _look_alike(one: Schema, other: Schema) -> bool:
    """Whether one object could be meant as either record."""
    shared = one["properties"].keys() & other["properties"].keys()
    for name in shared:
        ours, theirs = _values(one["properties"][name]), _values(other["properties"][name])
        if ours and theirs and not any(value in theirs for value in ours):
            return False
    return set(shared) >= {*one.get("required", ()), *other.get("required", ())}


def choose_tags(schemas: Sequence[Schema], classes: Sequence[Any]) -> tuple[str, dict[str, int]]:
    """A property that no member has, and by its value the position of each member that needs it."""
    records = {at: schema for at, schema in enumerate(schemas) if "properties" in schema}
    pairs = [(a, b) for a, b in combinations(records, 2) if _look_alike(records[a], records[b])]
    key = "type"
    while any(key in schema["properties"] for schema in records.values()):
        key += "_"
    tags: dict[str, int] = {}
    for at in sorted({at for pair in pairs for at in pair}):
        name = getattr(classes[at], "__name__", "Option")
        spellings = (f"{name}{number}" if number > 1 else name for number in count(1))
        tags[next(each for each in spellings if each not in tags)] = at
    return key, tags


def defined(schema: Schema, definitions: dict[str, Schema]) -> Schema:
    return definitions.get(schema.get("$ref", "").rpartition("/")[2], schema)


def with_tag(schema: Schema, key: str, tag: str, at: int, definitions: dict[str, Schema]) -> Schema:
    record = defined(schema, definitions)
    tagged = record | {
        "properties": {key: {"type": "string", "enum": [tag]}, **record["properties"]},
        "required": [key, *record.get("required", ())],
    }
    if "$ref" not in schema:
        return tagged
    name = f"{schema['$ref'].rpartition('/')[2]}.{key}.{at}"  # inlined, it would contain itself
    definitions[name] = tagged
    return {"$ref": f"#/$defs/{name}"}


def without(key: str, value: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in value.items() if name != key}


def _is_ruled_out(schema: Schema, others: Sequence[Schema], value: dict[str, Any]) -> bool:
    """Whether the value names another record, by a field such as `kind` that both have."""
    return any(
        value[name] in (_values(other["properties"].get(name, {})) or ())
        for name, each in schema["properties"].items()
        if name in value and (options := _values(each)) and value[name] not in options
        for other in others
    )


def lost_keys(
    schema: Schema, members: Sequence[Schema], value: Any, definitions: dict[str, Schema]
) -> list[Path]:
    """The keys which show that the value is not meant as this one of a union's members.

    Pydantic's models ignore unknown keys, so one that requires little would take any object,
    even another member with a mistake in it.
    """
    schema, members = defined(schema, definitions), [defined(m, definitions) for m in members]
    if "properties" not in schema:  # as in `list[A] | list[B]`
        keyword = "items" if isinstance(value, list) else "additionalProperties"
        held = [each[keyword] for each in members if isinstance(each.get(keyword), dict)]
        if len(held) < 2 or schema.get(keyword) not in held or not isinstance(value, list | dict):
            return []
        return [
            (at, *path)
            for at, item in (enumerate(value) if isinstance(value, list) else value.items())
            for path in lost_keys(schema[keyword], held, item, definitions)
        ]
    if not isinstance(value, dict) or schema.get("additionalProperties") is False:
        return []  # it will refuse them itself
    unknown = [key for key in value if key not in schema["properties"]]
    if unknown and (len(unknown) < len(value) or schema.get("additionalProperties")):
        rivals = [m for m in members if "properties" in m and not _is_ruled_out(m, [schema], value)]
        unknown = [key for key in unknown if any(key in each["properties"] for each in rivals)]
    return [(key,) for key in unknown]


def _refusing(member: Shape, paths: Sequence[Path]) -> Shape:
    def convert(value: Any, coerce: bool) -> Any:
        member.convert(value, coerce)  # its own complaint says more
        raise MismatchError([(path, "does not belong here, so leave it out") for path in paths])

    return Shape({}, convert, "")


class Union:
    """The member that is named, or the first that fits as it is, or coercion's only reading."""

    def __init__(self, members: Sequence[Shape]) -> None:
        self._members = members = [
            option
            for member in members
            for option in (
                member.options if member.options and len(member.schema) == 1 else [member]
            )
        ]
        self._expects = " or ".join(dict.fromkeys(member.expects for member in members))
        # Integers first, so that `float | int` leaves 3 an int.
        ranks = {"integer": -1, "null": 1}
        self._ordered = sorted(members, key=lambda each: ranks.get(str(each.schema.get("type")), 0))
        self._is_optional = len(members) == 2 and self._ordered[1].schema.get("type") == "null"
        self._schemas = [member.schema for member in members]
        self._records: list[tuple[Shape, Schema]] = []
        self._takes_any_keys = False
        self._definitions: dict[str, Schema] = {}
        self._key = ""
        self._tagged: dict[str, Shape] = {}
        self._holders: dict[type, tuple[str, dict[str, Shape]]] = {}
        self.shape = Shape(
            {"anyOf": self._schemas}, self._convert, self._expects, options=tuple(members)
        )

    def add_tags(self, definitions: dict[str, Schema]) -> dict[Any, dict[str, str]]:
        """Call once, when recursive members are defined. Returns the tag of each tagged type."""
        schemas = [defined(each, definitions) for each in self._schemas]
        self._definitions = definitions
        both = list(zip(self._members, schemas, strict=True))
        self._records = [pair for pair in both if "properties" in pair[1]]
        self._takes_any_keys = any(each.get("additionalProperties") or not each for each in schemas)
        self._key, tags = choose_tags(schemas, [each.source for each in self._members])
        for tag, at in tags.items():
            self._tagged[tag] = self._members[at]
            self._schemas[at] = with_tag(self._schemas[at], self._key, tag, at, definitions)
        by_class = {member.source: {self._key: tag} for tag, member in self._tagged.items()}
        return by_class | self._tag_held(list, definitions) | self._tag_held(dict, definitions)

    def _tag_held(self, kind: type, definitions: dict[str, Schema]) -> dict[Any, dict[str, str]]:
        """Containers, as in `list[A] | list[B]`, are told apart by tags on what they hold."""
        keyword = "items" if kind is list else "additionalProperties"
        held = [
            schema.get(keyword) if member.held and "properties" not in schema else None
            for member, schema in zip(self._members, self._schemas, strict=True)
        ]
        schemas = [each if isinstance(each, dict) else {} for each in held]
        records = [defined(each, definitions) for each in schemas]
        key, tags = choose_tags(records, [each.held for each in self._members])
        for tag, at in tags.items():
            inner = with_tag(schemas[at], key, tag, at, definitions)
            self._schemas[at] = self._schemas[at] | {keyword: inner}
        if tags:
            self._holders[kind] = key, {tag: self._members[at] for tag, at in tags.items()}
        return {self._members[at].held: {key: tag} for tag, at in tags.items()}

    def _named_holder(self, value: Any) -> tuple[Shape, Any] | None:
        """The member that the tags inside a container name, and the container without them."""
        key, members = self._holders[type(value)]
        items = dict(enumerate(value)) if isinstance(value, list) else value
        tags = {
            at: each[key] for at, each in items.items() if isinstance(each, dict) and key in each
        }
        first = next(iter(tags.values()), None)
        if not isinstance(first, str) or first not in members:
            return None
        for at, tag in tags.items():
            if tag != first:
                problem = f"expected {show(first)} like the others, got {show(tag)}"
                raise MismatchError([((at, key), problem)])
        bare = {at: without(key, each) if at in tags else each for at, each in items.items()}
        return members[first], list(bare.values()) if isinstance(value, list) else bare

    def _candidates(self, value: Any) -> tuple[list[Shape], list[Shape]]:
        """The members to try, and the records that the value was most likely meant as."""
        schemas = [member.schema for member in self._ordered]
        tried = {}
        for member in self._ordered:
            lost = lost_keys(member.schema, schemas, value, self._definitions)
            tried[id(member)] = _refusing(member, lost) if lost else member
        records = [schema for _, schema in self._records]
        likeness = {
            id(member): (not _is_ruled_out(schema, records, value), len(known))
            for member, schema in self._records
            if isinstance(value, dict) and (known := value.keys() & schema["properties"].keys())
        }
        best = max(likeness.values(), default=None)
        return list(tried.values()), [tried[at] for at, each in likeness.items() if each == best]

    def _convert(self, value: Any, coerce: bool) -> Any:
        if self._holders:
            container = reread(value) if coerce else value
            if type(container) in self._holders and (named := self._named_holder(container)):
                return named[0].convert(named[1], coerce)
        if self._records:
            if coerce and isinstance(value, str) and isinstance(decoded := reread(value), dict):
                for member in self._ordered:  # a member may take it as the text that it is
                    is_record = any(member is record for record, _ in self._records)
                    if not is_record and member.schema.get("type") not in ("object", "array"):
                        with suppress(MismatchError):
                            return member.convert(value, False)
                value = decoded
            tag = value.get(self._key) if self._tagged and isinstance(value, dict) else None
            if isinstance(tag, str) and tag in self._tagged:
                return self._tagged[tag].convert(without(self._key, value), coerce)
            if tag is not None and not self._takes_any_keys:
                problem = f"expected one of {show(list(self._tagged), 300)}"
                raise MismatchError([((self._key,), f"{problem}, got {show(tag)}")])
        return self._convert_untagged(value, coerce)

    def _convert_untagged(self, value: Any, coerce: bool) -> Any:
        is_container = isinstance(value, dict | list)
        ordered, likely = self._candidates(value) if is_container else (self._ordered, [])
        readings, failures = [], {}
        for is_coerced in (False, True) if coerce else (False,):
            for member in ordered:
                try:
                    readings.append(member.convert(value, is_coerced))
                except MismatchError as error:
                    failures[id(member)] = error.problems  # the error itself would hold frames
                if readings and not is_coerced:
                    return readings[0]
        if not readings:
            # A member of the right JSON type has more to say than the list of members does.
            near = [failures[id(each)] for each in ordered if any(each is one for one in likely)]
            if near := near or [problems for problems in failures.values() if problems[0][0]]:
                raise MismatchError(min(near, key=len))
            if self._is_optional:
                raise MismatchError(failures[id(ordered[0])])
        elif all(reading == readings[0] for reading in readings[1:]):
            return readings[0]
        raise MismatchError.expected(self._expects, value)
