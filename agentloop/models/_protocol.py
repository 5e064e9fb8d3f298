"""The one seam between the loop and a model."""

from typing import Protocol, runtime_checkable

from .._wire.reply import Reply
from .._wire.request import Request


@runtime_checkable
class Model(Protocol):
    """Anything that can answer a `Request`. One model serves many turns at once.

    A model with a `retry` attribute, a `Retry`, has its retryable failures tried again.
    """

    @property
    def name(self) -> str:
        """Names the model in messages and in `Usage.by_model`."""

    async def respond(self, request: Request, reply: Reply) -> None:
        """Make one attempt: write the answer into `reply` as it arrives, then return.

        Call `await reply.flush()` to stream what is written. Raise `ModelError` on failure.
        A stop arrives as `trio.Cancelled`; what was written by then is kept.
        """
