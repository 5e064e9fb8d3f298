"""Measuring a request against its allowance, which shrinks when a model finds it too large."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from .._values import json
from .._values.errors import ConfigError, ModelError, PayloadTooLargeError
from .._values.messages import Message
from .._wire.request import Request
from .._wire.tokens import FRAME_TOKENS, as_read, fixed_tokens, media_tokens

CountTokens: TypeAlias = Callable[[str], int]
"""A history hook's `count_tokens`: how many tokens a string takes."""

_FRAME_BYTES = 40  # a role, an id and punctuation


class Allowance:
    """How large one turn's requests to one model may be.

    Attributes:
        room: What the messages may cost, once instructions and tools are paid for.
        max_tokens: The hook's budget.
    """

    def __init__(self, max_tokens: int, count_tokens: CountTokens) -> None:
        self.room = 0.0
        self.max_tokens = max_tokens
        # Instructions, tools and a summary are counted at every step.
        self.count_tokens: CountTokens = functools.lru_cache(256)(count_tokens)
        self._learned_tokens = self._learned_bytes = math.inf

    def start(self, request: Request) -> None:
        """Set `room`."""
        fixed = fixed_tokens(request, self.count_tokens)
        if fixed >= self.max_tokens:
            raise ConfigError(
                f"The instructions and tools alone take about {fixed:,} tokens, "
                f"which leaves nothing of max_tokens={self.max_tokens:,}.",
                next_action="Raise the history hook's max_tokens=, or give the agent fewer tools.",
            )
        self.room = min(self.max_tokens - fixed, self._learned_tokens)

    @property
    def per_byte(self) -> float:
        """Once a request was refused for its bytes, a message that takes a tenth of the allowed
        bytes costs at least a tenth of `room`. So whatever fits `room` fits both limits.
        """
        return self.room / self._learned_bytes

    def cost(self, messages: Iterable[Message]) -> float:
        if per_byte := self.per_byte:
            return sum(max(self._tokens(each), _bytes(each) * per_byte) for each in messages)
        return sum(map(self._tokens, messages))

    def shrink(self, sent: Sequence[Message], error: ModelError | PayloadTooLargeError) -> bool:
        """Allow less than `sent`, if `error` says that it was too large."""
        tokens, size = sum(map(self._tokens, sent)), sum(map(_bytes, sent))
        if isinstance(error, ModelError) and error.kind == "context_overflow":
            if error.status == 413:
                self._learned_bytes = max(1, size / 2)
            else:
                self.room = self._learned_tokens = max(1, min(self.room, tokens) / 2)
            return True
        if error.details.get("setting") == "max_request_bytes":
            share = error.details["max_bytes"] / error.details["observed_bytes"]
            self._learned_bytes = max(1, size * share * 0.75)
            return True
        return False

    def _tokens(self, message: Message) -> int:
        tokens = FRAME_TOKENS
        for read in map(as_read, message.content):
            tokens += self.count_tokens(read) if isinstance(read, str) else media_tokens(read)
        return tokens


def _bytes(message: Message) -> int:
    return _FRAME_BYTES + sum(
        len(json.dumps(read)) if isinstance(read, str) else len(read.data) * 4 // 3  # as base64
        for read in map(as_read, message.content)
    )
