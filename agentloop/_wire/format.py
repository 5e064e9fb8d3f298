"""What a wire format must provide. Transport, retries and bounds are not its business."""

import abc
import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from .._values import json
from .history_cache import HistoryCache
from .media_rules import MediaRules
from .reply import ReplyBuffer
from .request import Request
from .schemas import SchemaRules
from .sse import EventData

_LOOK_BACK = 18  # with a margin, for blocks that the server counts and we do not


@attrs.define(kw_only=True, eq=False, repr=False)
class Settings:
    """A model's options, as its format needs them to encode a request.

    Attributes:
        vendor: Whose dialect to speak, such as `"mistral"`; empty for an unknown server.
        origin: Replies with this origin get their signatures and provider data replayed.
        tool_choice: `"auto"`, `"none"`, `"required"` or the name of one of the request's tools.
            `None` leaves it to the provider, and is always so for a request without tools.
        extra_body: Merged over the request's top-level fields; `None` removes a field.
        cache_ttl: How long the prompt is to be cached, where that has to be asked for.
    """

    model: str
    vendor: str = ""
    origin: str = ""
    max_tokens: int | None = None
    temperature: float | None = None
    reasoning_effort: str | None = None
    tool_choice: str | None = None
    extra_body: Mapping[str, Any] = attrs.field(factory=dict)
    cache_ttl: str | None = None

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")


def merge_body(body: Mapping[str, Any], extra_body: Mapping[str, Any]) -> dict[str, Any]:
    """`extra_body` over `body`, without the fields that are `None`.

    A list of `"tools"`, such as a provider's own web search, is added to the agent's.
    """
    merged = {**body, **extra_body}
    if body.get("tools") and isinstance(extra_body.get("tools"), list):
        merged["tools"] = [*body["tools"], *extra_body["tools"]]
    return {name: value for name, value in merged.items() if value is not None}


def add_blocks(messages: list[dict[str, Any]], role: str, blocks: list[Any]) -> None:
    """For formats whose roles must alternate: blocks of the last message's role join it."""
    if messages and messages[-1]["role"] == role:
        messages[-1]["content"] += blocks
    elif blocks:
        messages.append({"role": role, "content": blocks})


def out_of_reach(messages: list[Any]) -> int | None:
    """Where the last request ended, if a cache mark at the end of this one would not find that.

    Claude looks back 20 blocks from a mark, and a reply with ten calls adds as many.
    """
    blocks = 0
    for index in range(len(messages) - 1, 0, -1):
        blocks += len(messages[index]["content"])
        if messages[index]["role"] == "assistant":
            return index - 1 if blocks >= _LOOK_BACK else None
    return None


def arguments_text(arguments: object) -> str:
    """A call's arguments as JSON text. Some servers send them as an object, or as null."""
    if isinstance(arguments, str):
        return arguments
    return "" if arguments is None else json.dumps(arguments).decode()


def token_count(counts: Any, name: str) -> int:
    """A usable count from a usage object, or 0: an odd one is not worth losing the reply for."""
    if not (counts and isinstance(counts, dict) and (value := counts.get(name))):
        return 0
    return int(value) if isinstance(value, (int, float)) and 0 < value < 2**53 else 0


class Decoder(abc.ABC):
    """Writes one streamed response into a `ReplyBuffer`.

    Attributes:
        complete: The reply is whole, though usage or an error may still follow.
        ended: The stream has said that nothing more follows.
    """

    def __init__(self, reply: ReplyBuffer) -> None:
        self.reply = reply
        self.complete = False
        self.ended = False

    @abc.abstractmethod
    def read_event(self, data: EventData) -> None:
        """Take the data of one server-sent event. A failure raises `ModelError`."""

    @abc.abstractmethod
    def read_document(self, data: EventData) -> None:
        """Take a whole JSON body, from a server that did not stream, and set `complete`."""

    def may_repeat(self, data: EventData) -> bool:
        """Whether this event, not yet decoded, may only tell again what the reply has."""
        return False

    def settle_usage(self) -> None:  # noqa: B027
        """Write any usage not yet read. Called however the response ends."""

    def close(self) -> None:  # noqa: B027
        """Write anything held back. Called once, at the end of a complete stream."""


class FrameDecoder(Decoder):
    """A decoder whose stream is of AWS's binary frames, and not of server-sent events."""

    @abc.abstractmethod
    def read_frame(self, headers: dict[str, str], payload: EventData) -> None:
        """Take one frame, already checked. A failure raises `ModelError`."""

    def read_event(self, data: EventData) -> None:
        raise NotImplementedError  # the reader calls `read_frame` instead


@attrs.frozen(kw_only=True, eq=False, repr=False)
class WireFormat:
    """All that a model needs of a format. Each format's package has one, as `FORMAT`.

    Attributes:
        tool_schemas: What the provider demands of a tool's schema, given the model's name.
        media_by_vendor: Other servers may take more than a format's owner, so `""` asks the least.
        likely_media: The first guess at the rules of any server that has refused something.
    """

    encode: Callable[[Request, Settings, HistoryCache], bytes]
    decoder: Callable[[ReplyBuffer], Decoder]
    tool_schemas: Callable[[str], SchemaRules]
    media_by_vendor: Mapping[str, MediaRules]
    likely_media: MediaRules


@functools.cache
def load_format(name: str) -> WireFormat:
    """Imported on first use: most programs speak only one."""
    package = importlib.import_module(f".{name.removeprefix('openai-')}", __package__)
    found: WireFormat = package.FORMAT
    return found
