"""A final tool's result: the answer that it gives, and what a history needs to give it again."""

import contextlib
import sys
from collections.abc import Sequence

import attrs

from .._values import json
from .._values.errors import OutputError
from .._values.foreign import masked
from .._values.limits import Limits
from .._values.messages import Content, ToolCall, ToolResultMessage
from .instances import is_altered, is_instance, is_plain, is_same
from .output import OutputReader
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
            "secret, no excluded field and no validator that converts.",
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
        if isinstance(read, _Failure) or is_same(read, bare):  # it may spell the answer's JSON
            source, read = text, bare
    has_failed = isinstance(read, _Failure)
    is_checked = not has_failed and not is_plain(value)
    if is_instance(value, reader.annotation, meets_constraints=is_checked):
        return value, source if is_same(value, read) else None
    if not has_failed and is_altered(value, read):
        problem = f"the tool gave a {type(value).__name__}, which is not of the answer's type"
        return _Failure(MismatchError.saying(problem)), None
    return read, source
