"""Leaving old messages out of the request."""

import attrs

from .._turn.hooks import ModelContext, NextModel
from .._values.messages import AssistantMessage, Message
from .._wire.request import Request
from ._budget import CountTokens, ask_within, budget_for, check_options, estimate_tokens
from ._cutting import Cuts


@attrs.frozen(kw_only=True, eq=False)
class TrimHistory:
    """A hook that leaves the oldest messages out of each request. `result.messages` stays whole.

    Args:
        max_tokens: The budget of a request, instructions and tools included.
        count_tokens: Counts the tokens of a string. By default, one for three bytes.
    """

    max_tokens: int
    count_tokens: CountTokens = attrs.field(default=estimate_tokens, repr=False)

    def __attrs_post_init__(self) -> None:
        check_options(self.max_tokens, self.count_tokens)

    async def around_model(
        self, ctx: ModelContext, request: Request, call_next: NextModel
    ) -> AssistantMessage:
        """Ask with what fits, and with less if the model finds that too long."""
        budget = budget_for(ctx, self, self.max_tokens, self.count_tokens)

        async def fit() -> list[Message]:
            return Cuts(ctx, self, request.messages, budget).trimmed(budget.room)

        return await ask_within(budget, request, fit, call_next)
