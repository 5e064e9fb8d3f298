"""An open model's markup that its server passes on: reasoning in tags, and tokens in a name.

Only a tag that opens the reply counts: anywhere else, the answer may be speaking of it.
"""

import re
from collections.abc import Callable

import attrs

from .._values import json
from .._values.messages import AssistantMessage, ReasoningPart, ReplyPart, TextPart, moved

_TAGS = {
    "<think>": "</think>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
}
# A server's template may open the tag in the prompt, and a model with nothing to think closes it.
_OPENINGS = {tag: tag for tag in _TAGS} | {"</think>\n": "<think>"}
# As in "f<|channel|>commentary" (gpt-oss), "[TOOL_CALLS]f[ARGS]" (Mistral), "functions.f:0" (Kimi)
# and "function<|tool_sep|>f" (DeepSeek, with wide bars). No tool's own name has such characters.
_CONTROL = re.compile(r"<[^<>]{1,40}>|<[|\uff5c].*|\[[A-Z_]{3,20}\]")
_RECIPIENT = re.compile(r"(?:\bfunctions\.|\bto=(?!functions\.)|^function<.tool.sep.>)([\w-]+)")
_MAX_OPENING = 64  # blank space and the tag
# These serve no open model, so such tags are there because the prompt asked for them.
VENDORS_WITHOUT_TAGS = ("anthropic", "openai", "vertex")


class TagSplitter:
    """Sorts a reply's text, split anywhere, into reasoning and answer, and notes where each is.

    Attributes:
        tag: The opening tag, if the reply began with one.
        reasoning: Which characters of all the text were passed on as reasoning.
        answer_start: Where the answer begins, once that is known. The rest needs no sorting.
    """

    def __init__(self, on_reasoning: Callable[[str], None], on_text: Callable[[str], None]) -> None:
        self.tag = ""
        self.reasoning = range(0)
        self.answer_start: int | None = None
        self._on_reasoning = on_reasoning
        self._on_text = on_text
        self._held = ""  # what may yet turn out to be a tag
        self._length = 0
        self._is_closed = False

    def feed(self, text: str) -> None:
        self._length += len(text)
        text, self._held = self._held + text, ""
        if not self.tag:
            text = self._read_opening(text)
        if self.tag and not self._is_closed:
            text = self._read_reasoning(text)
        if self._is_closed:
            text = text.lstrip()
        self._answer(text)

    def release(self) -> None:
        """Pass on what is held, since no more text follows to make it a tag."""
        text, self._held = self._held, ""
        if self.tag:
            self._reason(text, self._length)
        else:
            self._answer(text)

    def _read_opening(self, text: str) -> str:
        opening = text[:_MAX_OPENING].lstrip()
        for written in _OPENINGS:
            if opening.startswith(written):
                self.tag = _OPENINGS[written]
                return text.lstrip().removeprefix(self.tag)
            if written.startswith(opening) and len(text) < _MAX_OPENING:
                self._held = text
                return ""
        return text

    def _read_reasoning(self, text: str) -> str:
        closing = _TAGS[self.tag]
        thought, found, rest = text.partition(closing)
        self._is_closed = bool(found)
        start = text.rfind(closing[0], -len(closing))
        if not found and start >= 0 and closing.startswith(text[start:]):
            thought, self._held = text[:start], text[start:]
        self._reason(thought, self._length - len(text) + len(thought))
        return rest

    def _reason(self, text: str, end: int) -> None:
        if text := text if self.reasoning else text.lstrip():
            self.reasoning = range(end - len(text) - len(self.reasoning), end)
            self._on_reasoning(text)

    def _answer(self, text: str) -> None:
        if text:
            self.answer_start = self._length - len(text)
            self._on_text(text)

    def split(self, parts: list[ReplyPart]) -> list[ReplyPart]:
        """The parts that hold all the text fed, sorted as it was passed on."""
        if self.answer_start == 0 or not self._length:
            return parts
        sorted_parts: list[ReplyPart] = []
        answer_start = self._length if self.answer_start is None else self.answer_start
        start, stop, offset = self.reasoning.start, self.reasoning.stop, 0
        for part in parts:
            if not isinstance(part, TextPart):
                sorted_parts.append(part)
                continue
            if thought := part.text[max(start - offset, 0) : max(stop - offset, 0)]:
                sorted_parts.append(ReasoningPart(thought, provider_data={"think_tag": self.tag}))
            answer = part.text[max(answer_start - offset, 0) :]
            if answer or part.provider_data or part.citations:
                cited = moved(part.citations, len(answer) - len(part.text), len(answer))
                sorted_parts.append(attrs.evolve(part, text=answer, citations=cited))
            offset += len(part.text)
        return sorted_parts


def as_written(reply: AssistantMessage) -> AssistantMessage:
    """The reply to send back to its server, which may refuse a field for reasoning.

    A model needs the reasoning behind its calls, in its tags. That behind an answer is spent.
    """
    tagged = [part for part in reply.content if isinstance(part, ReasoningPart) and _tag_of(part)]
    if not tagged:
        return reply
    parts: list[ReplyPart] = []
    for part in reply.content:
        if part is tagged[0] and reply.calls:
            tag, thought = _tag_of(part), "".join([each.text for each in tagged])
            parts.append(TextPart(f"{tag}\n{thought}{_TAGS[tag]}\n\n"))
        elif not _tag_of(part):
            parts.append(part)
    return attrs.evolve(reply, content=parts)


def _tag_of(part: ReplyPart) -> str:
    tag = (part.provider_data or {}).get("think_tag") if isinstance(part, ReasoningPart) else None
    return tag if isinstance(tag, str) and tag in _TAGS else ""


def tool_name(written: str) -> str:
    """The name of a call, without the control tokens that its server left on it."""
    if written.isidentifier() or len(written) > 1024:
        return json.mend_surrogates(written)
    if recipient := _RECIPIENT.search(written):
        return recipient[1]
    name = next(filter(None, map(str.strip, _CONTROL.split(written))), written)
    return json.mend_surrogates(name)


def json_after_reasoning(text: str) -> str:
    """A typed answer, without reasoning whose opening tag was in the server's prompt template."""
    if text.lstrip().startswith(("{", "[", '"', "```")):  # the tag would be inside a string
        return text
    return text.partition("</think>")[2] or text
