"""A final tool's result: the answer that it gives, and what a history needs to give it again."""

import contextlib
import datetime
import enum
import math
import sys
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, get_args, get_origin

import attrs
import typing_extensions

from .._values import json
from .._values.errors import OutputError
from .._values.foreign import masked
from .._values.limits import Limits
from .._values.messages import Content, ToolCall, ToolResultMessage
from .output import OutputReader
from .records import QUALIFIERS, is_alias, is_record, members_of, parts_of, target_of
from .results import to_content
from .shapes import MismatchError

_LOST = ""  # as `ToolResultMessage.answer`


@attrs.frozen
class FinalResult:
    """An `"ok"` result of a final tool. `reader` is `None` wherever the answer is plain text.

    Attributes:
        result: Not cut to size, so that a redacting hook sees all that the answer holds.
        output: The answer, or the exception that says why there is none.
        source: A text from which `read_answer` gives exactly that, if there is one.
    """

    result: ToolResultMessage
    output: object
    source: str | None

    @classmethod
    def of_value(
        cls, call: ToolCall, value: object, reader: OutputReader | None, limits: Limits
    ) -> "FinalResult":
        """Raises `ToolError` as `to_content` does."""
        shown = value
        items = value if isinstance(value, list | tuple) else [value]
        has_parts = any(isinstance(each, Content) for each in items)
        if reader and not has_parts and not isinstance(value, str):
            with contextlib.suppress(TypeError):  # which `to_content` reports
                shown = json.dumps(reader.with_tags(value), masked).decode()
        result = ToolResultMessage(call.id, call.name, to_content(shown, _uncut(limits)))
        if reader is None:
            return cls(result, result.text, result.text)
        if has_parts:
            return cls(result, _attempt(reader, result.text), result.text)
        output, source = _take(reader, value, result.text)
        # The mark stays on a result that a hook caches.
        return cls(attrs.evolve(result, answer=_LOST if source is None else None), output, source)

    @classmethod
    def of_hooks(
        cls, given: ToolResultMessage, own: Sequence["FinalResult"], reader: OutputReader | None
    ) -> "FinalResult":
        """What the hooks returned, after the tool had given them each of `own`."""
        if reader is None:
            return cls(given, given.text, given.text)
        # Results that differ only in a secret read alike, so the very same part counts first.
        kept = [each for each in own if each.result.text == given.text]
        kept.sort(key=lambda each: each.result.content[0] is next(iter(given.content), None))
        if kept:
            return attrs.evolve(kept[-1], result=given)
        if given.answer == _LOST or any(each.source is None for each in own):
            return cls(given, _lost(given, "a hook changed its text, or kept only that"), None)
        if own and isinstance(own[-1].output, str):
            return cls(given, *_take(reader, given.text, given.text))
        text = reader.tagged_like(own[-1].output, given.text) if own else given.text
        return cls(given, _attempt(reader, text), text)

    def for_history(self, limits: Limits) -> ToolResultMessage:
        content = to_content(self.result.content or "", limits)
        result = attrs.evolve(self.result, content=content, answer=None)
        if self.source == result.text:
            return result
        if self.source is None or len(self.source) > limits.max_response_bytes:
            return attrs.evolve(result, answer=_LOST)
        return attrs.evolve(result, answer=self.source)

    def answer(self) -> object:
        if isinstance(self.output, _Failure):
            raise self.output.error
        return self.output


def read_answer(result: ToolResultMessage, reader: OutputReader | None) -> object:
    """The answer, from a history alone. Raises `MismatchError`, or `OutputError` if it is lost."""
    if result.answer == _LOST:
        raise _lost(result, "only the history is left").error
    text = result.answer or result.text
    return reader.read_result(text) if reader else text


@attrs.frozen
class _Failure:
    error: Exception


def _lost(result: ToolResultMessage, why: str) -> _Failure:
    return _Failure(
        OutputError(
            f"The final tool {result.name!r} has run, but its value cannot be rebuilt exactly "
            f"from text, and {why}.",
            code="output_lost",
            next_action="Return a value that reads back from its JSON unchanged: one with no "
            "secret, no ZoneInfo, no excluded field and no validator that converts.",
        )
    )


def _uncut(limits: Limits) -> Limits:
    return attrs.evolve(limits, max_tool_result_bytes=sys.maxsize)


def _attempt(reader: OutputReader, text: str) -> object:
    try:
        return reader.read_result(text)
    except Exception as error:  # also a validator's own, which is no failure of the tool
        return _Failure(error.with_traceback(None))


def _take(reader: OutputReader, value: object, text: str) -> tuple[object, str | None]:
    """The answer for a value whose text is `text`, and a source for it."""
    source = json.dumps(text).decode() if isinstance(value, str) else text
    read = _attempt(reader, source)
    if isinstance(value, str):
        bare = _attempt(reader, text)
        if isinstance(read, _Failure) or _is_same(read, bare):  # it may spell the answer's JSON
            source, read = text, bare
    has_failed = isinstance(read, _Failure)
    is_checked = not has_failed and not _is_plain(value)
    if _is_instance(value, reader.annotation, meets_constraints=is_checked):
        return value, source if _is_same(value, read) else None
    if not has_failed and _is_altered(value, read):
        problem = f"the tool gave a {type(value).__name__}, which is not of the answer's type"
        return _Failure(MismatchError.saying(problem)), None
    return read, source


def _is_plain(value: Any) -> bool:
    """Whether it is made of JSON's own types."""
    if type(value) is dict:
        return all(type(key) is str and _is_plain(each) for key, each in value.items())
    if type(value) is list:
        return all(map(_is_plain, value))
    if type(value) is float:
        return math.isfinite(value)
    return type(value) in (str, int, bool, types.NoneType)


def _is_instance(value: Any, annotation: Any, *, meets_constraints: bool) -> bool:
    """Whether it needs no conversion. As in pydantic, a record's fields are its class's affair."""

    def fits(value: Any, annotation: Any) -> bool:
        kind, arguments = get_origin(annotation) or annotation, get_args(annotation)
        if kind is Annotated:
            return (meets_constraints or _is_record(value)) and fits(value, arguments[0])
        if kind in (typing.Union, types.UnionType, *QUALIFIERS):
            return any(fits(value, each) for each in arguments)
        if kind in (Literal, typing_extensions.Literal):
            return any(type(each) is type(value) and each == value for each in arguments)
        if isinstance(kind, typing.NewType):
            return fits(value, kind.__supertype__)
        if is_alias(kind):
            target = target_of(kind)
            return fits(value, target[arguments] if arguments and get_origin(target) else target)
        if kind is Any or not isinstance(kind, type):
            return kind is Any or (kind is None and value is None)
        if typing_extensions.is_typeddict(kind):
            members = {each.key: each for each in members_of(kind)}
            return (
                isinstance(value, dict)
                and all(key in value for key, each in members.items() if each.required)
                and all(k in members and fits(v, members[k].annotation) for k, v in value.items())
            )
        if kind in (str, int, float):  # not a bool for an int, nor an enum for its value
            return type(value) is kind
        if not isinstance(value, kind):
            return False
        if not arguments or _is_record(value) or not isinstance(value, Collection):
            return True
        if isinstance(value, Mapping) and len(arguments) == 2:
            return all(fits(k, arguments[0]) and fits(v, arguments[1]) for k, v in value.items())
        if kind is tuple and ... not in arguments:
            return len(value) == len(arguments) and all(map(fits, value, arguments))
        return not isinstance(value, str) and all(fits(each, arguments[0]) for each in value)

    return fits(value, annotation)


def _is_record(value: object) -> bool:
    return is_record(type(value)) or hasattr(value, "__pydantic_fields_set__")


def _is_same(one: Any, other: Any) -> bool:
    """Equal, and of the same classes throughout."""
    # To pydantic, `Page[int]` is another class than the `Page` that a tool is apt to build.
    origin = getattr(type(other), "__pydantic_generic_metadata__", {}).get("origin")
    are_alike = type(one) in (type(other), origin) or {type(one), type(other)} == {int, float}
    if not are_alike and not (isinstance(one, dict) and isinstance(other, dict)):
        return False
    if isinstance(one, datetime.datetime) and _has_rules(one) != _has_rules(other):
        return False  # JSON keeps a zone's offset, and not its rules
    ours, theirs = parts_of(one), parts_of(other)
    if ours is None or theirs is None:
        return (one == other) is True
    return ours.keys() == theirs.keys() and all(_is_same(ours[key], theirs[key]) for key in ours)


def _has_rules(moment: datetime.datetime) -> bool:
    return moment.tzinfo is not None and moment.tzinfo.utcoffset(None) is None


def _is_altered(given: Any, converted: Any) -> bool:
    """Whether converting `given` changed a record, enum or secret inside it."""
    if hasattr(given, "get_secret_value") or any(
        test(given) and test(converted) for test in (_is_record, lambda x: isinstance(x, enum.Enum))
    ):
        return not _is_same(given, converted)
    if isinstance(given, float) and not math.isfinite(given):  # its JSON is null
        return True
    ours, theirs = parts_of(given) or {}, parts_of(converted) or {}
    if isinstance(given, set | frozenset):
        ours = dict(enumerate(given))  # the order in which its JSON has them
    return any(_is_altered(each, theirs.get(key)) for key, each in ours.items())
