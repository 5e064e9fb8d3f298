"""Leaving old messages out of the request."""

from .._turn.hooks import NextModel
from .._turn.state import ModelContext
from .._values.messages import AssistantMessage, Message
from .._wire.request import Request
from .._wire.tokens import estimate_tokens
from ._allowance import CountTokens, allowance_for, ask_within, check_options
from ._cutting import Cuts


class TrimHistory:
    """A hook that leaves the oldest messages out of each request. `result.messages` stays whole.

    Args:
        max_tokens: The budget of a request, instructions and tools included.
        count_tokens: Counts the tokens of a string. By default, one for three bytes.
    """

    def __init__(self, *, max_tokens: int, count_tokens: CountTokens = estimate_tokens) -> None:
        check_options(max_tokens, count_tokens)
        self._max_tokens = max_tokens
        self._count_tokens = count_tokens

    def __repr__(self) -> str:
        return f"TrimHistory(max_tokens={self._max_tokens})"

    async def around_model(
        self, ctx: ModelContext, request: Request, call_next: NextModel
    ) -> AssistantMessage:
        """Ask with what fits, and with less if the model finds that too long."""
        allowance = allowance_for(ctx, self, self._max_tokens, self._count_tokens)

        async def fit() -> list[Message]:
            return Cuts(ctx, self, request.messages, allowance).trimmed(allowance.room)

        return await ask_within(allowance, request, fit, call_next)
