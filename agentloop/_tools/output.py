"""A typed answer, read as JSON from a reply's or a result's text."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from .._values import json
from .._values.errors import ToolDefinitionError
from .._values.events import Event, Retrying, StepStarted, TextDelta
from .._values.foreign import masked, rewrite_records
from .._values.messages import AssistantMessage, TextPart
from .._wire.think_tags import json_after_reasoning
from .schema import located, schema_for
from .shapes import MismatchError, show

_FENCE = re.compile(r"```(?<![^\n]```)(?i:json)?[ \t]*\r?\n", re.MULTILINE)  # `^` first is slow
_FENCED = re.compile(_FENCE.pattern + "(.*?)^```", _FENCE.flags | re.DOTALL)
_OPENING = re.compile(r"[{}\[]")
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[{}\[\]]', re.DOTALL)
_LIKE_OBJECT = re.compile(r"""\{\s*(["'}]|\w+\s*:)""")
_LIKE_LIST = re.compile(r'\[\s*([-\d"\[\]{]|true|false|null)')
_LINE_END = re.compile(r"[.`* \t\r]*(\n|$)")
_GOES_ON = re.compile(r"[`*]*(\(|[ \t]*[a-z,;?])")  # a link's address, or more of the sentence
_FIRST_KEY = re.compile(r"""\{\s*["']?([^"'{}:\n]++)["']?\s*:""")
_OBJECT_START = re.compile(r'(\[\s*)?\{\s*"')
_ANY_START = re.compile(_OBJECT_START.pattern + r'|\[\s*"|(?:(?<=: )|(?<=\n))\[')


class OutputReader:
    """Turns a reply's text into a value of the agent's `output=` type.

    Attributes:
        schema: What the model is asked for. Providers want an object, so any other type is asked
            for as `{"value": ...}`, and accepted with or without that wrapper.
    """

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        try:
            self._type = schema_for(annotation)
        except ToolDefinitionError as error:
            raise located("output=", error) from None
        self.schema = inner = dict(self._type.schema)
        self.is_wrapped = inner.get("type") != "object"
        if self.is_wrapped:
            definitions = {"$defs": inner.pop("$defs")} if "$defs" in inner else {}
            self.schema = {
                "type": "object",
                "properties": {"value": inner},
                "required": ["value"],
                "additionalProperties": False,
                **definitions,
            }

    def with_tags(self, value: Any) -> Any:
        """An answer for another model to read, which says what member of a union each part is."""
        if not (tags := self._type.tags):
            return value
        plain = json.loads(json.dumps(value, masked))
        return rewrite_records(value, plain, lambda part, form: tags.get(type(part), {}) | form)

    def read(self, text: str) -> Any:
        """The value, or a `MismatchError` whose text is for the model."""
        value = _json_in(text, may_be_list=self.is_wrapped)
        if self.is_wrapped and isinstance(value, dict) and value.keys() == {"value"}:
            try:
                return self._type.convert(value["value"], text)
            except MismatchError:
                with contextlib.suppress(MismatchError):  # an answer that has such a field itself
                    return self._type.convert(value, text)
                raise
        return self._type.convert(value, text)

    def read_result(self, text: str) -> Any:
        """As `read`, for a tool's result, which has no wrapper and leaves a string unquoted."""
        try:
            value = json.plain_copy(json.loads(text))
        except (ValueError, TypeError):
            value = text
        try:
            answer = self._type.convert(value, text)
        except MismatchError:
            with contextlib.suppress(MismatchError):  # it may pass on a model's reply
                return self.read(json_after_reasoning(text))
            with contextlib.suppress(MismatchError):
                return self._type.convert(text)
            raise
        tags = list(self._type.tags.values())
        if tags and (tag := _missing_tag(value, self.with_tags(answer), tags)):
            raise MismatchError.saying(f"it must name its member of the union, as {show(tag)} does")
        return answer

    def tagged_like(self, value: object, text: str) -> str:
        """`text` with the tag of `value`, if it is an object that has none."""
        with contextlib.suppress(ValueError, TypeError):
            tag, form = self._type.tags.get(type(value)), json.loads(text)
            if tag and isinstance(form, dict) and not tag.keys() & form.keys():
                self._type.convert(tag | form)
                return json.dumps(tag | form).decode()
        return text


def answer_text(reply: AssistantMessage) -> str:
    """A reply's text without what Responses marks as a remark on the way to the answer."""
    texts = [part for part in reply.content if isinstance(part, TextPart)]
    return "".join([p.text for p in texts if (p.provider_data or {}).get("phase") != "commentary"])


def _missing_tag(given: Any, tagged: Any, tags: list[dict[str, str]]) -> dict[str, str] | None:
    pairs: Iterable[tuple[Any, Any]] = ()
    if isinstance(given, dict) and isinstance(tagged, dict):
        for tag in tags:
            if tag.items() <= tagged.items() and not tag.keys() & given.keys():
                return tag
        pairs = [(given[key], tagged[key]) for key in given if key in tagged]
    elif isinstance(given, list) and isinstance(tagged, list):
        pairs = zip(given, tagged, strict=False)
    return next(filter(None, (_missing_tag(*pair, tags) for pair in pairs)), None)


def _json_in(text: str, *, may_be_list: bool) -> Any:
    # Models without a JSON mode put a code fence around it, and often a sentence before.
    blocks = _FENCED.findall(text) if 0 < text.count("```") <= 8 else []
    problem = ""
    for candidate in chain([text], blocks if len(blocks) == 1 else _amid_prose(text, may_be_list)):
        try:
            value = json.loads(candidate)
            if candidate in blocks and _has_rival(value, text.replace(candidate.strip(), "")):
                raise MismatchError.saying("there is JSON both in and outside the code fence")
            if not json.is_deeper_than(value, json.MAX_KEPT_DEPTH):
                return json.plain_copy(value)  # mends escaped surrogates
            problem = "it is nested too deeply"
        except (ValueError, TypeError) as error:
            problem = str(error)
    raise MismatchError.saying(f"not valid JSON ({problem})")


def _has_rival(value: Any, prose: str) -> bool:
    """Whether the prose has the like of a fenced value, which may then be a mere example."""
    if isinstance(value, dict):
        return not value.keys().isdisjoint(_FIRST_KEY.findall(prose))
    return isinstance(value, list) and any(_amid_prose(prose, True))


def _amid_prose(text: str, may_be_list: bool) -> Iterator[str]:
    """The one object or list in the text. Any rival, even a broken one, would make it a guess."""
    found: set[str] = set()
    is_answer, end = False, 0
    while opening := _OPENING.search(text, end):
        start, depth = opening.start(), 0
        for token in _STRING_OR_BRACKET.finditer(text, start):
            depth += (token[0] in "{[") - (token[0] in "}]")
            if depth <= 0:
                break
        if depth:  # what was found may be a mere piece of the answer
            return
        before, end = text[end:start].rstrip(" \t`*"), token.end()
        span = text[start:end]
        if _LIKE_OBJECT.search(span) or (may_be_list and _LIKE_LIST.match(span)):
            found.add(span)
            # Prose has brackets too, as in "see [1]", so one with no string must stand apart.
            is_apart = before[-1:] in (":\n" if span[1:-1].isdigit() else ":\n.!")
            # Nor is it an answer in `row["id"]`, or in a sentence that only speaks of it.
            is_spoken_of = text[start - 1 : start].isalnum() or _GOES_ON.match(text, end)
            is_answer |= '"' in span and (before[-1:] in ":\n" or not is_spoken_of)
            is_answer |= bool(is_apart and _LINE_END.match(text, end))
    if any('"' in span for span in found):
        found = {span for span in found if not span[1:-1].isdigit()}  # footnotes
    if is_answer and len(found) == 1:
        yield from found


class PartialOutput:
    """The answer so far, from the text that has streamed in."""

    def __init__(self, reader: OutputReader) -> None:
        self._is_wrapped = reader.is_wrapped
        self._utf8 = bytearray()

    def note(self, event: Event) -> Event:
        if isinstance(event, TextDelta) and event.phase is None:
            self._utf8 += event.text.encode()
        elif isinstance(event, StepStarted | Retrying):
            self._utf8.clear()
        return event

    def parse(self) -> Any:
        import jiter

        # JSON has no line that starts with a backtick, so such a line is a fence or half of one.
        text = json_after_reasoning(self._utf8.decode())
        if "`" in text:
            text = _FENCE.split(text, maxsplit=1)[-1].partition("\n`")[0]
        text = text.lstrip()
        if not text.startswith(("{", "[", '"')):  # a sentence may come first
            start = (_ANY_START if self._is_wrapped else _OBJECT_START).search(text)
            text = text[start.start() :] if start else text
        try:
            value = jiter.from_json(
                text.encode(), partial_mode="trailing-strings", allow_inf_nan=False
            )
        except ValueError:
            return None
        if self._is_wrapped and isinstance(value, dict) and value.keys() <= {"value"}:
            return value.get("value")
        return value
