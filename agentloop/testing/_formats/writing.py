"""What the writers of replies share: the order of a reply's blocks, its usage and its ending."""

import abc
import math
from collections.abc import Sequence
from typing import ClassVar, TypeAlias

from ..._values import json
from ..._values.errors import ConfigError, ModelError, ModelErrorKind
from ..._values.events import HostedToolCalled
from ..._values.messages import ReasoningPart, TextPart
from ..._values.usage import Usage
from ..._wire.readers import Json
from .._script import Call, Finish, Item, estimate_tokens

# For each kind: the usual status, the provider's code, and the words by which clients know the
# kind if it has no code of its own.
ErrorTable: TypeAlias = dict[ModelErrorKind, tuple[int, str, str]]

# A client sends reasoning back only if it is signed. This is base64, as real signatures are.
SIGNATURE = "c2NyaXB0ZWQ="


def event(data: Json, *, is_named: bool = False) -> bytes:
    name = f"event: {data['type']}\n" if is_named else ""
    return b"%sdata: %s\n\n" % (name.encode(), json.dumps(data))


class Writer(abc.ABC):
    """Turns the items of one reply into a stream's bytes.

    Attributes:
        index: Of the block that is being written. Adjacent texts are one block.
        reason: Why the reply will end.
        usage: The latest that the script gave, or else an estimate for the whole reply.
    """

    content_type: ClassVar[str] = "text/event-stream"
    errors: ClassVar[ErrorTable]

    def __init__(
        self, model: str, items: Sequence[Item], *, number: int, input_tokens: int
    ) -> None:
        self.model = model
        self.number = number
        self.index = -1
        self.calls = 0
        self.reason = next((x.reason for x in reversed(items) if isinstance(x, Finish)), "stop")
        if self.reason == "stop" and any(isinstance(item, Call) for item in items):
            self.reason = "tool_calls"
        estimate = Usage(input_tokens=input_tokens, output_tokens=sum(map(estimate_tokens, items)))
        self.usage = next((item for item in items if isinstance(item, Usage)), estimate)
        self._open_text: list[str] = []

    def write(
        self, item: str | TextPart | ReasoningPart | Call | HostedToolCalled | Finish | Usage
    ) -> bytes:
        if isinstance(item, TextPart) and not item.citations:
            item = item.text
        if isinstance(item, Finish):
            return b""
        if isinstance(item, Usage):
            self.usage = item
            return self.report_usage()
        if isinstance(item, str) and self._open_text:
            self._open_text.append(item)
            return self.text(item)
        before = self._close_text()
        self.index += 1
        if isinstance(item, str):
            self._open_text.append(item)
            return before + self.begin_text() + self.text(item)
        if isinstance(item, TextPart):
            return before + self.cited_text(item)
        if isinstance(item, HostedToolCalled):
            if item.name != "web_search":
                raise _unplayable(f"the hosted tool {item.name!r}")
            return before + self.search(dict(item.arguments))
        if isinstance(item, ReasoningPart):
            return before + self.reasoning(item)
        call_id = f"call_{self.number}_{self.calls}" if item.id is None else item.id
        self.calls += 1
        return before + self.call(call_id, item)

    def end(self) -> bytes:
        return self._close_text() + self.ending()

    def _close_text(self) -> bytes:
        pieces, self._open_text = self._open_text, []
        return self.end_text("".join(pieces)) if pieces else b""

    def begin(self) -> bytes:
        return b""

    def begin_text(self) -> bytes:
        return b""

    def end_text(self, whole: str) -> bytes:
        return b""

    def cited_text(self, part: TextPart) -> bytes:
        raise _unplayable("citations")

    def search(self, arguments: Json) -> bytes:
        raise _unplayable("a web search")

    def report_usage(self) -> bytes:
        """At once, so that it counts if the reply is cut. Some formats can tell it only last."""
        return b""

    @abc.abstractmethod
    def text(self, text: str) -> bytes: ...

    @abc.abstractmethod
    def reasoning(self, part: ReasoningPart) -> bytes: ...

    @abc.abstractmethod
    def call(self, call_id: str, call: Call) -> bytes: ...

    @abc.abstractmethod
    def ending(self) -> bytes: ...

    @classmethod
    @abc.abstractmethod
    def error_body(cls, error: ModelError) -> Json: ...

    def error_event(self, error: ModelError) -> bytes:
        return event(self.error_body(error))

    def garbled_event(self) -> bytes:
        return b"data: <this is not JSON>\n\n"

    @classmethod
    def describe(cls, error: ModelError) -> tuple[int, str, str]:
        """The status, the code and the message."""
        usual, code, wording = cls.errors.get(error.kind, cls.errors["server"])
        return error.status or usual, code, f"{wording} {error.message}".lstrip()

    @classmethod
    def error_headers(cls, error: ModelError) -> list[tuple[str, str]]:
        seconds = error.retry_after
        if seconds is None or not math.isfinite(seconds):
            return []
        headers = [("retry-after", str(math.ceil(seconds)))]
        if seconds % 1:
            headers.append(("retry-after-ms", str(round(seconds * 1000))))
        return headers


def _unplayable(what: str) -> ConfigError:
    return ConfigError(
        f"The model server cannot play {what} in this wire format.",
        next_action="Use a ScriptedModel, or take it out of the script.",
    )


def uncached_tokens(usage: Usage) -> int:
    return max(0, usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens)
