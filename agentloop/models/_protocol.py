"""The one seam between the loop and a model."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from .._values.messages import FinishReason
from .._values.usage import Usage
from .._wire.request import Request


class Reply(Protocol):
    """Where a model writes its answer. The turn makes one for each attempt.

    Writing never waits. Past `Limits.max_response_bytes` it raises `PayloadTooLargeError`.

    Attributes:
        usage: Set it as soon as it is known, so that a stopped or failed attempt is counted.
        finish_reason: Set it if the reply was cut by `"length"`, or is a `"refusal"`.
    """

    usage: Usage
    finish_reason: FinishReason

    def add_text(self, text: str) -> None:
        """Add visible text."""

    def add_reasoning(self, text: str) -> None:
        """Add reasoning."""

    def add_call(self, name: str, arguments: Mapping[str, Any] | str, *, id: str = "") -> None:
        """Add a whole tool call.

        Args:
            name: The tool's name.
            arguments: A mapping, or its JSON text.
            id: The call's id. One that is empty or already used is replaced.
        """

    async def flush(self) -> None:
        """Send the deltas written so far, waiting for a slow consumer. A full checkpoint."""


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
        A stop arrives as a cancellation; what was written by then is kept.
        """
