"""Messages and their parts, neutral between providers.

`signature` and `provider_data` belong to whoever wrote the reply (`AssistantMessage.origin`).
They go back to that provider unchanged, and to no other.
"""

import contextlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, get_args

import attrs

from . import json
from .checks import require
from .errors import ConfigError

FinishReason: TypeAlias = Literal[
    "stop", "tool_calls", "length", "refusal", "continue", "interrupted"
]
"""Why a reply ended, as in `AssistantMessage.finish_reason`."""
ResultStatus: TypeAlias = Literal["ok", "error", "interrupted", "not_run"]
"""How a tool call ended, as in `ToolResultMessage.status`."""
UserSource: TypeAlias = Literal["prompt", "steer", "correction", "context", "notice"]
"""Where a user message came from, as in `UserMessage.source`."""
ProviderData: TypeAlias = Mapping[str, Any]
"""A provider's own JSON on a part, which is sent back only to that provider."""


def _one_of(literal: Any) -> Any:
    """A validator: a value outside the `Literal` could be dumped, but never loaded again."""
    allowed = get_args(literal)

    def validate(_: object, field: "attrs.Attribute[str]", value: object) -> None:
        if value not in allowed:
            require(False, field.name, value, f"one of {', '.join(allowed)}")

    return validate


def _text(text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"Text must be a str, not {type(text).__name__}.")
    return text if text.isascii() else json.mend_surrogates(text)


@attrs.frozen
class Citation:
    """A web page that a model gave as a source.

    Attributes:
        url: The page's address. A `TextPart` keeps only those that are http or https.
        title: The page's title; `""` if the provider sent none.
        start: Where the text that it backs begins, in characters.
        end: Where that text ends. It equals `start` if the provider marked no span.
    """

    url: str = attrs.field(converter=_text)
    title: str = attrs.field(default="", converter=_text)
    start: int = 0
    end: int = 0

    def __attrs_post_init__(self) -> None:
        is_span = type(self.start) is type(self.end) is int and 0 <= self.start <= self.end
        require(is_span, "start and end", (self.start, self.end), "offsets, the lower one first")


def is_web_url(url: object) -> bool:
    """Whether a source may be shown as a link: `javascript:` would run in the reader's page."""
    return isinstance(url, str) and url[:8].lower().startswith(("http://", "https://"))


def moved(citations: Iterable[Citation], by: int, length: int) -> tuple[Citation, ...]:
    """The citations with `by` added to their offsets, which then stay between 0 and `length`."""
    return tuple(
        Citation(x.url, x.title, *(min(max(at + by, 0), length) for at in (x.start, x.end)))
        for x in citations
    )


def _citations(given: Iterable[Citation]) -> tuple[Citation, ...]:
    if given == ():
        return ()
    is_right = isinstance(given, list | tuple) and all(isinstance(x, Citation) for x in given)
    require(is_right, "citations", given, "a list of Citation objects")
    return tuple([x for x in given if is_web_url(x.url)])


@attrs.frozen
class TextPart:
    """Plain text.

    Attributes:
        citations: In a reply, its sources, with offsets in this part's `text`.
    """

    text: str = attrs.field(converter=_text)
    provider_data: ProviderData | None = attrs.field(
        default=None, kw_only=True, repr=False, hash=False
    )
    citations: tuple[Citation, ...] = attrs.field(
        default=(), kw_only=True, repr=False, converter=_citations
    )


def _media_type(given: str) -> str:
    media_type = given.partition(";")[0].strip().lower() if isinstance(given, str) else ""
    is_right = re.fullmatch(r"[\w.+-]+/[\w.+-]+", media_type)
    require(is_right, "media_type", given, 'one such as "image/png" or "application/pdf"')
    return "image/jpeg" if media_type == "image/jpg" else media_type


def _charset(media_type: str) -> str | None:
    if ";" not in media_type:
        return None
    import email.message  # slow to import

    header = email.message.Message()
    header["content-type"] = media_type
    charset = header.get_content_charset()
    return None if charset in ("", "utf-8") else charset  # UTF-8 is tried first in any case


def _size_only(data: bytes) -> str:
    return f"<{len(data):,} bytes>"


@attrs.frozen
class ImagePart:
    """An image's bytes, with a media type such as `"image/png"`."""

    data: bytes = attrs.field(repr=_size_only, validator=attrs.validators.instance_of(bytes))
    media_type: str = attrs.field(converter=_media_type)


@attrs.frozen
class FilePart:
    """A document's bytes, with a media type such as `"application/pdf"`.

    Attributes:
        charset: How to read a text file that is not Unicode. A media type such as
            `"text/plain; charset=cp1251"` sets it; `media_type` itself keeps no parameters.
    """

    data: bytes = attrs.field(repr=_size_only, validator=attrs.validators.instance_of(bytes))
    media_type: str
    name: str | None = attrs.field(default=None, kw_only=True)
    charset: str | None = attrs.field(default=None, kw_only=True, repr=False)

    def __attrs_post_init__(self) -> None:
        given = self.media_type
        object.__setattr__(self, "media_type", _media_type(given))
        if self.charset is None:
            object.__setattr__(self, "charset", _charset(given))


@attrs.frozen
class ReasoningPart:
    """A model's reasoning, and the signature that lets its provider take it back."""

    text: str = attrs.field(converter=_text)
    signature: str | None = attrs.field(default=None, kw_only=True, repr=False)
    provider_data: ProviderData | None = attrs.field(
        default=None, kw_only=True, repr=False, hash=False
    )


@attrs.frozen
class ProviderPart:
    """A block that agentloop does not model, such as a provider's own web search."""

    provider_data: ProviderData = attrs.field(repr=False, hash=False)


def _decoded_once(text: str) -> str:
    """Some models and gateways encode the arguments twice, as a string that holds the object."""
    if text.lstrip().startswith('"'):
        with contextlib.suppress(ValueError):
            inner: str = json.loads(text)
            if inner.lstrip().startswith("{"):
                return inner
    return text


def _arguments_json(arguments: Mapping[str, Any] | str) -> str:
    if isinstance(arguments, str):
        return _text(arguments if arguments[:1] == "{" else _decoded_once(arguments))
    return json.dumps(arguments).decode()


@attrs.frozen
class ToolCall:
    """A model's request to run a tool. `arguments` is a mapping, or JSON text.

    Attributes:
        arguments_json: The arguments as the model wrote them, which may not be valid JSON.
        idempotency_key: Ours, unique to this call, and the same whenever the history is resumed.
        approval: `"asked"` once it has paused a turn, and `"given"` once the caller approved it.
        subagent_history: While its sub-agent is paused, that agent's history. No model is sent it.
    """

    id: str
    name: str
    # Kept as text, so that no tool or consumer can change the history through it.
    arguments_json: str = attrs.field(default="{}", alias="arguments", converter=_arguments_json)
    idempotency_key: str = attrs.field(default="", kw_only=True, repr=False)
    approval: Literal["asked", "given"] | None = attrs.field(default=None, kw_only=True, repr=False)
    # Private. The turn that asked for its approval had deps, and so the next needs them.
    had_deps: bool | None = attrs.field(default=None, kw_only=True, repr=False, eq=False)
    provider_data: ProviderData | None = attrs.field(
        default=None, kw_only=True, repr=False, hash=False
    )
    subagent_history: "tuple[Message, ...] | None" = attrs.field(
        default=None, kw_only=True, repr=False
    )

    @property
    def arguments(self) -> dict[str, Any]:
        """A fresh copy of the arguments; empty if the model did not write a JSON object."""
        return parse_arguments(self.arguments_json) or {}


def parse_arguments(text: str) -> dict[str, Any] | None:
    """The JSON object in `text`, or `None` if it is cut off, too deep or something else."""
    if text[:1] != "{" or not text.isascii():
        text = json.mend_surrogates(_decoded_once(text))
    try:
        value = json.loads(text)
    except ValueError:
        return None
    could_be_deep = len(text) > 2 * json.MAX_KEPT_DEPTH
    if could_be_deep and json.is_deeper_than(value, json.MAX_KEPT_DEPTH):
        return None
    if not isinstance(value, dict):
        return None
    if "\\ud" in text or "\\uD" in text:  # may be half a surrogate pair
        try:
            value = json.plain_copy(value)
        except TypeError:
            return None
    return value  # type: ignore[no-any-return]


Content: TypeAlias = TextPart | ImagePart | FilePart
"""A part of a user's message or of a tool's result."""
ReplyPart: TypeAlias = TextPart | ReasoningPart | ToolCall | ProviderPart
"""A part of a model's reply."""
Prompt: TypeAlias = str | Content | Sequence[str | Content]
"""What a user says: text, a part, or a sequence of them."""


def _as_parts(content: object, allowed: Any, hint: str) -> tuple[Any, ...]:
    parts = []
    for part in content if isinstance(content, (list, tuple)) else (content,):
        if isinstance(part, str):
            part = TextPart(part)
        elif not isinstance(part, allowed):
            raise ConfigError(
                f"This message cannot hold a value of type {type(part).__name__}.",
                next_action=f"Pass a string, or a list of strings, {hint}.",
            )
        parts.append(part)
    return tuple(parts)


def as_content(content: Prompt) -> tuple[Content, ...]:
    if type(content) is tuple and len(content) == 1 and type(content[0]) is TextPart:
        return content  # type: ignore[return-value]  # as nearly every result is
    return _as_parts(content, Content, "TextPart, ImagePart and FilePart")


def _as_reply_parts(content: str | Sequence[str | ReplyPart]) -> tuple[ReplyPart, ...]:
    return _as_parts(content, ReplyPart, "TextPart, ReasoningPart and ToolCall")


def text_of(parts: Iterable[object], separator: str = "\n") -> str:
    return separator.join([part.text for part in parts if isinstance(part, TextPart)])


@attrs.frozen
class UserMessage:
    """What the user said. `content` takes a string or a sequence of parts.

    Attributes:
        source: A turn's `"prompt"`, a `"steer"`, our `"correction"` of an invalid reply, the
            `"context"` that a web client sent about its page, or a `"notice"`, which is not the
            user's.
        client_id: The id that a web client gave it. Such a prompt is answered even if the model
            cannot take one of its images or files, as AG-UI requires.
        call_id: In a notice, the background call that it reports on.
        status: How that call ended; `content` then has a heading and its result. With none, the
            notice only marks that the call's sub-agent paused or went on, and no model is sent it.
        subagent_history, subagent_calls: For that call, as in `ToolCall` and `ToolResultMessage`.
        pin: The key that its tool gave `ctx.pin`.
    """

    content: tuple[Content, ...] = attrs.field(converter=as_content)
    source: UserSource = attrs.field(
        default="prompt", kw_only=True, repr=False, validator=_one_of(UserSource)
    )
    client_id: str | None = attrs.field(default=None, kw_only=True, repr=False, eq=False)
    call_id: str | None = attrs.field(default=None, kw_only=True, repr=False)
    status: ResultStatus | None = attrs.field(default=None, kw_only=True, repr=False)
    subagent_history: "tuple[Message, ...] | None" = attrs.field(
        default=None, kw_only=True, repr=False
    )
    subagent_calls: "tuple[Message, ...] | None" = attrs.field(
        default=None, kw_only=True, repr=False
    )
    pin: str | None = attrs.field(default=None, kw_only=True, repr=False)

    @property
    def text(self) -> str:
        """The text parts, one to a line."""
        return text_of(self.content)


@attrs.frozen
class Prompts:
    """Given as a turn's prompt, whole messages that it starts with. Only the web app has these."""

    messages: tuple[UserMessage, ...]


@attrs.frozen
class AssistantMessage:
    """One reply of a model.

    Attributes:
        finish_reason: Why it ended. `"interrupted"` is a reply that a stop or failure cut short;
            with `"continue"` the provider asks to be called again.
        model: The name of the model that was asked.
        origin: The wire format and host that wrote it, and may be sent its signatures.
        hosted_calls: The calls that the provider ran itself, to show again. They have no ids or
            results, and no model is sent them.
        summary: A new summary of the history's start, which `CompactHistory` asked this reply with.
    """

    content: tuple[ReplyPart, ...] = attrs.field(converter=_as_reply_parts)
    finish_reason: FinishReason = attrs.field(
        default="stop", kw_only=True, validator=_one_of(FinishReason)
    )
    model: str = attrs.field(default="", kw_only=True)
    origin: str = attrs.field(default="", kw_only=True, repr=False)
    hosted_calls: tuple[ToolCall, ...] = attrs.field(default=(), kw_only=True, repr=False, eq=False)
    summary: str | None = attrs.field(default=None, kw_only=True, repr=False, eq=False)
    # Private. The number and a digest of the messages that it covers. No request has either.
    summary_of: str | None = attrs.field(default=None, kw_only=True, repr=False, eq=False)

    @property
    def text(self) -> str:
        """The visible text, without reasoning."""
        return text_of(self.content, "")

    @property
    def citations(self) -> tuple[Citation, ...]:
        """The sources of all its parts, with offsets in `text`."""
        found: list[Citation] = []
        offset = 0
        for part in self.content:
            if isinstance(part, TextPart):
                start, offset = offset, offset + len(part.text)
                if part.citations:
                    found += moved(part.citations, start, offset)
        return tuple(found)

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        """The tool calls, in order."""
        return tuple([part for part in self.content if isinstance(part, ToolCall)])


@attrs.frozen
class ToolResultMessage:
    """The result of one tool call.

    Attributes:
        status: `"interrupted"` began and may have had effects; `"not_run"` never began.
        subagent_calls: If the caller approved calls inside its sub-agent, a record of them: one
            reply that holds them, by their ids in `pending`, then their results. No model is
            sent it.
        answer: For a final tool, the text that gives its value, where `content` would not. It is
            empty if no text can. No model is sent it.
        is_background: True if it only stands in for a call that went on in the background. A
            later notice has the outcome.
        pin: The key that its tool gave `ctx.pin`.
    """

    call_id: str
    name: str
    content: tuple[Content, ...] = attrs.field(converter=as_content)
    status: ResultStatus = attrs.field(default="ok", kw_only=True, validator=_one_of(ResultStatus))
    subagent_calls: "tuple[Message, ...] | None" = attrs.field(
        default=None, kw_only=True, repr=False
    )
    answer: str | None = attrs.field(default=None, kw_only=True, repr=False)
    is_background: bool | None = attrs.field(default=None, kw_only=True, repr=False)
    pin: str | None = attrs.field(default=None, kw_only=True, repr=False)
    # Private. For a program's call: its value was not a string, or a limit shortened it.
    form: Literal["json", "cut"] | None = attrs.field(default=None, kw_only=True, repr=False)

    @property
    def text(self) -> str:
        """The text parts, one to a line."""
        return text_of(self.content)


Message: TypeAlias = UserMessage | AssistantMessage | ToolResultMessage
"""One entry of a history."""
