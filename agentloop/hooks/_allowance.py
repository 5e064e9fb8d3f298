"""Measuring a request against its allowance, which shrinks when a model finds it too large."""

import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TypeAlias

from .._turn.hooks import NextModel
from .._turn.state import ModelContext
from .._values import json
from .._values.checks import require, require_count
from .._values.errors import ConfigError, ModelError, PayloadTooLargeError
from .._values.messages import AssistantMessage, Content, Message, ReplyPart
from .._wire.request import Request
from .._wire.tokens import FRAME_TOKENS, as_read, fixed_tokens, media_tokens

CountTokens: TypeAlias = Callable[[str], int]
"""A history hook's `count_tokens`: how many tokens a string takes."""

_MAX_SHRINKS = 5
_FRAME_BYTES = 40  # a role, an id and punctuation


def check_options(max_tokens: int, count_tokens: CountTokens) -> None:
    require_count("max_tokens", max_tokens)
    counts = callable(count_tokens) and isinstance(count_tokens("text"), int)
    require(counts, "count_tokens", count_tokens, "a function that gives an int for a string")


class Allowance:
    """How large one turn's requests to one model may be.

    Attributes:
        room: What the messages may cost, once instructions and tools are paid for.
    """

    def __init__(self, max_tokens: int, count_tokens: CountTokens) -> None:
        self.room = 0.0
        self.count_tokens = count_tokens
        self._max_tokens = max_tokens
        self._learned_tokens = self._learned_bytes = math.inf
        # Tokens and bytes by id(message). Holding the message stops Python from reusing its id.
        self._known: dict[int, tuple[Message, int, int]] = {}

    def start(self, request: Request) -> None:
        """Measure what is new in `request`, and set `room`."""
        fixed = fixed_tokens(request, self.count_tokens)
        if fixed >= self._max_tokens:
            raise ConfigError(
                f"The instructions and tools alone take about {fixed:,} tokens, "
                f"which leaves nothing of max_tokens={self._max_tokens:,}.",
                next_action="Raise the history hook's max_tokens=, or give the agent fewer tools.",
            )
        self.room = min(self._max_tokens - fixed, self._learned_tokens)
        self._known = {id(message): self._measure(message) for message in request.messages}

    def cost(self, messages: Iterable[Message]) -> float:
        """The messages' tokens.

        Once a request was refused for its bytes, a message that takes a tenth of the allowed
        bytes costs at least a tenth of `room`. So whatever fits `room` fits both limits.
        """
        per_byte = self.room / self._learned_bytes
        return sum(max(tokens, size * per_byte) for _, tokens, size in map(self._measure, messages))

    def shrink(self, sent: Sequence[Message], error: ModelError | PayloadTooLargeError) -> bool:
        """Allow less than `sent`, if `error` says that it was too large."""
        measures = [self._measure(message) for message in sent]
        tokens, size = sum(m[1] for m in measures), sum(m[2] for m in measures)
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

    def _measure(self, message: Message) -> tuple[Message, int, int]:
        if known := self._known.get(id(message)):
            return known
        parts = [self._measure_part(part) for part in message.content]
        return (
            message,
            FRAME_TOKENS + sum(tokens for tokens, _ in parts),
            _FRAME_BYTES + sum(size for _, size in parts),
        )

    def _measure_part(self, part: Content | ReplyPart) -> tuple[int, int]:
        if isinstance(read := as_read(part), str):
            return self.count_tokens(read), len(json.dumps(read))
        return media_tokens(read), len(read.data) * 4 // 3  # as base64


def allowance_for(
    ctx: ModelContext, hook: object, max_tokens: int, count_tokens: CountTokens
) -> Allowance:
    # One for each model, or a small model's refusal would shrink requests to its fallback too.
    key = (hook, "allowance", ctx.model.name)
    allowance: Allowance = ctx.scratch.setdefault(key, Allowance(max_tokens, count_tokens))
    return allowance


async def ask_within(
    allowance: Allowance,
    request: Request,
    fit: Callable[[], Awaitable[list[Message]]],
    call_next: NextModel,
) -> AssistantMessage:
    """Ask with the messages that `fit` gives, and with fewer each time they are too large."""
    allowance.start(request)
    messages = await fit()
    for _ in range(_MAX_SHRINKS):
        try:
            return await call_next(request.replace(messages=messages))
        except (ModelError, PayloadTooLargeError) as error:
            if not allowance.shrink(messages, error):
                raise
            refused, messages = messages, await fit()
            if messages == refused:
                error.next_action = f"The history cannot be cut further. {error.next_action}"
                raise
    return await call_next(request.replace(messages=messages))
