"""A turn on a worker, as its starter sees it."""

from collections.abc import Callable
from typing import Any, Generic

from .._hosts.crossings import either_loop
from .._tools.final import read_answer
from .._tools.shapes import MismatchError
from .._turn.answering import final_result
from .._turn.handoffs import Team
from .._values.errors import AgentloopError, OutputError
from .._values.messages import ToolResultMessage
from .._values.results import OutputT, TurnResult
from .._wire.think_tags import json_after_reasoning
from ..store import Store
from ..store._queueing import wait_for_ending


class RemoteTurnHandle(Generic[OutputT]):
    """What a `Client` gives in place of a `TurnHandle`. It cannot be steered."""

    def __init__(self, store: Store, stop: Callable[..., object], turn_id: str, team: Team) -> None:
        self._store = store
        self._stop = stop
        self._id = turn_id
        self._team = team

    def __repr__(self) -> str:
        return f"<RemoteTurnHandle {self.id!r}>"

    @property
    def id(self) -> str:
        """The turn's id, which `Client.stop` and `Client.follow` take in any process."""
        return self._id

    def stop(self, reason: str = "stopped", *, after_step: bool = False) -> None:
        """As `Client.stop`."""
        self._stop(self.id, reason, after_step=after_step)

    @either_loop
    async def wait(self) -> TurnResult[OutputT]:
        """Wait until the turn has ended, and read its result from the store.

        This never raises the turn's error: `result.error` is an `AgentloopError` with the code and
        text of the worker's. Cancelling the wait does not stop the turn.

        Raises:
            StoreError: A later turn has dropped some of its messages, as with `keep=`.
            OutputError: The answer cannot be rebuilt exactly from the stored history.
        """
        outcome, reply, messages = await wait_for_ending(self._store, self.id)
        text, error = reply.text if reply else "", None
        final = final_result(self._team.author_of_last_reply(messages), messages)
        answer = final or text
        if info := outcome.error:
            error = AgentloopError(
                info.message, code=info.code, details=info.details, next_action=info.next_action
            )
        result: TurnResult[OutputT] = TurnResult(
            turn_id=self.id,
            status=outcome.status,
            text=text,
            finish_reason=reply.finish_reason if reply else None,
            messages=tuple(messages),
            usage=outcome.usage,
            stop_reason=outcome.stop_reason,
            error=error,
            pending=outcome.pending,
            agent=self._team.active_after(messages).name,
            output=self._read(answer if outcome.status == "completed" else None),
        )
        if error is not None:
            error.result = result
        return result

    def _read(self, answer: str | ToolResultMessage | None) -> Any:
        reader = self._team.root.output
        try:
            if isinstance(answer, ToolResultMessage):
                return read_answer(answer, reader)
            if answer is None or reader is None:
                return answer
            return reader.read(json_after_reasoning(answer))
        except MismatchError as error:
            raise OutputError(
                f"The worker's answer does not fit this agent's output type:\n{error}",
                next_action="Give the client and the workers the same output=.",
            ) from None
