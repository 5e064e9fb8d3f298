"""Content that streams in numbered blocks, and is held until each block is whole."""

import abc
from typing import Generic, TypeVar

from .._values import json
from .._values.errors import ModelError
from .._values.messages import FinishReason
from .density import ValueCounter, count_values
from .format import Decoder
from .reply import Draft, ReplyBuffer, utf8_slices

# Bedrock took these from Anthropic.
STOP_REASONS: dict[str, FinishReason] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
}


class Holder:
    """A base for decoders' pieces that gather content before any draft has it.

    That content counts toward the reply's cap while it is held. `uncharge` takes it off again,
    just before a draft is given it and counts it anew.
    """

    def __init__(self, reply: ReplyBuffer) -> None:
        self.reply = reply
        self._size = self._values = 0

    def charge(self, size: int, values: int = 0) -> None:
        self._size += size
        self._values += values
        self.reply.charge(size, values=values)

    def charge_json(self, value: object) -> None:
        encoded = json.dumps(value)
        self.charge(len(encoded), count_values(encoded))

    def uncharge(self) -> None:
        self.charge(-self._size, -self._values)


class Block(Holder, abc.ABC):
    """One content block. What must go back with it reaches its draft only once it is closed."""

    draft: Draft

    def __init__(self, reply: ReplyBuffer) -> None:
        super().__init__(reply)
        self._counter = ValueCounter()

    @abc.abstractmethod
    def close(self) -> None: ...

    def gather(self, held: bytearray, text: str, *, is_json: bool) -> int:
        """Add `text` to `held`, counting it toward the cap, and return its size."""
        before = len(held)
        for piece in utf8_slices(text):
            self.charge(len(piece), self._counter.feed(piece) if is_json else 0)
            held += piece
        return len(held) - before


_B = TypeVar("_B", bound=Block)


class BlockDecoder(Decoder, Generic[_B]):
    def __init__(self, reply: ReplyBuffer) -> None:
        super().__init__(reply)
        self.open: dict[int, _B] = {}
        self._stopped: Draft | None = None

    def expect_block(self) -> None:
        """Call before a block starts."""
        self.complete = False  # an earlier stop reason does not vouch for this block
        if self._stopped is not None:
            # A block that the limit cuts is stopped too: only a later one shows that it was whole.
            self._stopped.is_finished = True

    def stop(self, block: _B | None) -> None:
        if block is not None:
            block.close()
            self._stopped = block.draft

    def close(self) -> None:
        while self.open:
            self.open.popitem()[1].close()


def not_open() -> ModelError:
    return ModelError("The reply adds to a block that is not open.", kind="protocol")


def began_again() -> ModelError:
    """For a gateway's retry, spliced into the stream."""
    return ModelError("The reply began again before it had ended.", kind="network")
