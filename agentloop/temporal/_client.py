"""Starting turns that Temporal's workers run."""

import contextlib
import functools
import hashlib
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic

import attrs
import temporalio.client
import trio
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import TemporalError
from trio_util import AsyncValue

from .._hosts.blocks import opens_block
from .._hosts.crossings import either_loop, run_on_trio
from .._hosts.to_asyncio import run_on_asyncio
from .._hosts.trio_calls import ask_trio
from .._scheduler.requests import TurnRequest, recorder_of, require_agent, require_turn_id
from .._tools.final import read_answer
from .._tools.output import answer_text
from .._tools.shapes import MismatchError
from .._tools.tools import spec_of
from .._turn.agent import Agent, DepsT, team_of
from .._turn.answering import final_result
from .._turn.handoffs import Team
from .._values import json
from .._values.checks import require_count, require_seconds
from .._values.errors import AgentloopError, OutputError, SchedulerClosedError, StoreError
from .._values.events import Event
from .._values.groups import bare_errors
from .._values.log import TurnIds, logged_turn, logger, logging_about
from .._values.messages import Message, Prompt, ToolResultMessage
from .._values.pausing import Answer
from .._values.progress import StopRequest, TurnStart
from .._values.results import OutputT, TurnResult, describe_error
from .._wire.think_tags import json_after_reasoning
from ..store import Store, _queueing
from ..store._claims import require_id
from ._connecting import RPC_SECONDS, open_connection, unavailable
from ._workflow import UNKNOWN_TURN, WORKFLOW, Order


class RemoteTurnHandle(Generic[OutputT]):
    """What a `Client` gives in place of a `TurnHandle`. It cannot be steered."""

    def __init__(self, client: "Client", turn_id: str, team: Team) -> None:
        self._client = client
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
        self._client.stop(self.id, reason, after_step=after_step)

    @either_loop
    async def wait(self) -> TurnResult[OutputT]:
        """Wait until the turn has ended, and read its result from the store.

        This never raises the turn's error: `result.error` is an `AgentloopError` with the code and
        text of the worker's. Cancelling the wait does not stop the turn.

        Raises:
            StoreError: A later turn has dropped some of its messages, as with `keep=`.
            OutputError: The answer cannot be rebuilt exactly from the stored history.
        """
        outcome, reply, messages = await _queueing.wait_for_ending(self._client.store, self.id)
        text, error = reply.text if reply else "", None
        final = final_result(self._team.author_of_last_reply(messages).current(), messages)
        answer = final or (answer_text(reply) if reply and self._team.root.output else text)
        if info := outcome.error:
            error = AgentloopError(
                info.message, code=info.code, details=info.details, next_action=info.next_action
            )
        result: TurnResult[OutputT] = TurnResult(
            turn_id=self.id,
            status=outcome.status,
            text=text,
            citations=reply.citations if reply else (),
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


_WORKERS_DEPS = object()
_PATIENCE_SECONDS = 5
# The server's default is 1,000, but Temporal's own settings for SQL databases lower it to this.
_MAX_ID_BYTES = 255


@attrs.frozen
class TaskQueue:
    name: str
    temporal: temporalio.client.Client
    heartbeat_timeout: float
    max_attempts: int

    async def add(self, turn_id: str) -> None:
        """Start the turn's workflow, unless it is running."""
        starting = self.temporal.start_workflow(
            WORKFLOW,
            Order(turn_id, self.heartbeat_timeout, self.max_attempts),
            id=self._workflow_id(turn_id),
            task_queue=self.name,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
        )
        await run_on_asyncio(starting)

    async def explain_wait(self, turn_id: str) -> str | None:
        """What keeps a queued turn from running; `None` if it only waits for room."""
        workflow = self.temporal.get_workflow_handle(self._workflow_id(turn_id))
        described = await run_on_asyncio(workflow.describe())
        # Even a full worker takes a workflow's first task, which is its second event.
        if described.history_length <= 2:
            return (
                f"No worker answers on task queue {self.name!r} of namespace "
                f"{self.temporal.namespace!r}. Start one, or give both sides the same task_queue=."
            )
        for activity in described.raw_description.pending_activities:
            cause = activity.last_failure.application_failure_info.type
            if cause == UNKNOWN_TURN:
                return "A worker's store does not have it. Give both sides the same store."
            if cause:
                return f"A worker failed on it with {cause}. See the workers' logs."
        return None

    def _workflow_id(self, turn_id: str) -> str:
        # A queue's name has no slash, so no two turns share an id.
        if len((plain := f"{self.name}/{turn_id}").encode()) <= _MAX_ID_BYTES:
            return plain
        return f"{self.name}:{hashlib.sha256(turn_id.encode()).hexdigest()}"


class Client:
    """Like a `Scheduler`, but its turns run on workers. Only `open_client` makes one.

    Attributes:
        store: The store that it shares with them.
    """

    def __init__(self, nursery: trio.Nursery, store: Store, queue: TaskQueue) -> None:
        self.store = store
        self._nursery = nursery
        self._queue = queue
        self._token = trio.lowlevel.current_trio_token()
        self._checking: trio.CancelScope | None = None
        self._closed_for: str | None = None
        # By turn, the stop to write next, or `None` while the last is being written.
        self._stops: dict[str, StopRequest | None] = {}
        self._has_stops = AsyncValue(False)

    async def start_turn(
        self,
        agent: Agent[DepsT, OutputT],
        prompt: Prompt | None,
        *,
        history: Iterable[Message] = (),
        deps: DepsT | None = None,
        answers: Mapping[str, Answer] | None = None,
        turn_id: str | None = None,
        conversation_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        keep: int | None = None,
        after_turn: str | None = None,
    ) -> RemoteTurnHandle[OutputT]:
        """Store a turn and queue it. If this call is cancelled, no turn is left running.

        The worker runs its own agent, with deps that it makes from `metadata`. `agent` checks the
        answers, gives the client tools and reads the output; `deps` goes nowhere.

        Raises:
            HistoryError: `keep` is past the end, or between a call and its result.
            ConversationBusyError: The conversation has a live turn, or one after `after_turn`.
            SchedulerClosedError: A shutdown has begun.
            AgentloopError: Temporal did not take it. The stored turn has then failed.
        """
        self._require_open()
        start = TurnStart(id=turn_id, history=history, prompt=prompt, answers=answers)
        request = TurnRequest(
            agent, start, _WORKERS_DEPS, conversation_id, metadata, keep, after_turn
        )
        return await run_on_trio(functools.partial(self._start, agent, request), self._call_off)

    async def _start(
        self, agent: Agent[Any, OutputT], request: TurnRequest
    ) -> RemoteTurnHandle[OutputT]:
        driver, found = await request.prepare(self.store, is_independent=True)
        assert found is not None
        turn_id = driver.id
        await trio.lowlevel.checkpoint()
        driver.attach_journal(journal := found.open_journal(recorder_of(self.store), driver))
        driver.announce()
        driver.attach_journal(None)  # a worker runs the turn; this driver only checked it
        tools = team_of(agent).root.current().tools.values()
        client_tools = json.dumps([spec_of(x) for x in tools if x.runs_on_client])
        await _queueing.submit(self.store, found, journal, client_tools.decode())
        if problem := await self._enqueue(turn_id):
            error = unavailable(problem, "Check Temporal, and start the turn again.")
            # A worker may have the turn after all, if only Temporal's answer was lost.
            try:
                if await _queueing.fail_unless_running(self.store, turn_id, describe_error(error)):
                    raise error
            except StoreError:  # the caller may try again, so no recovery may go on with this turn
                recorder_of(self.store).end_later(turn_id, journal.owner, describe_error(error))
                raise
        return RemoteTurnHandle(self, turn_id, team_of(agent))

    async def resume_turn(
        self, agent: Agent[DepsT, OutputT], turn_id: str, *, deps: DepsT | None = None
    ) -> RemoteTurnHandle[OutputT]:
        """Queue a stored turn that has no owner. Temporal itself replaces a worker that dies.

        This is for an interrupted turn, or a queued one whose workflow has ended. As in
        `start_turn`, `deps` goes nowhere.

        Raises:
            ConversationBusyError: The turn's owner is alive.
            StoreError: There is no such turn, or it has ended.
        """
        self._require_open()
        require_agent(agent)
        require_id("turn_id", turn_id)
        return await run_on_trio(functools.partial(self._resume, agent, turn_id), self._call_off)

    async def _resume(self, agent: Agent[Any, OutputT], turn_id: str) -> RemoteTurnHandle[OutputT]:
        await _queueing.check_resumable(self.store, turn_id)
        if problem := await self._enqueue(turn_id):
            raise unavailable(problem, "Check Temporal, and resume the turn again.")
        return RemoteTurnHandle(self, turn_id, team_of(agent))

    async def _call_off(self, handle: RemoteTurnHandle[Any]) -> None:
        """Stop a turn whose asyncio caller was cancelled too late to keep it from being queued."""
        try:
            await self.store.request_stop(handle.id, "cancelled")
            with trio.move_on_after(RPC_SECONDS):  # its worker may have died
                await _queueing.wait_for_end(self.store, handle.id)
        except StoreError:
            with logging_about(TurnIds(handle.id)):
                logger.exception("Turn %s may still run, though its start was cancelled", handle.id)

    def follow(
        self, turn_id: str, *, after: int = 0
    ) -> AbstractAsyncContextManager[AsyncIterator[Event], None]:
        """As `Store.follow`: the events after the `seq` `after`, stored and then live."""
        return self.store.follow(turn_id, after=after)

    def stop(self, turn_id: str, reason: str = "stopped", *, after_step: bool = False) -> bool:
        """Have `Store.request_stop` called for any process's turn. False after a shutdown.

        This returns before the stop is written, and a failure to write it is only logged. To know
        that it was, and that the turn had not ended, await `request_stop` yourself.
        """
        require_turn_id(turn_id)
        require_id("turn_id", turn_id)
        return ask_trio(self._token, self._stop, turn_id, StopRequest(str(reason), after_step))

    def _stop(self, turn_id: str, stop: StopRequest) -> bool:
        if self._closed_for is not None:
            return False
        if turn_id not in self._stops:
            self._nursery.start_soon(self._write_stops, turn_id)
        self._stops[turn_id] = stop.following(self._stops.get(turn_id))
        self._has_stops.value = True
        return True

    @either_loop
    async def shutdown(self, *, grace: float = 0, reason: str = "shutdown") -> None:
        """Refuse new turns, and return once every stop is written.

        The workers' turns go on, so `grace` has nothing to wait for.
        """
        require_seconds("grace", grace, allow_zero=True)
        if self._closed_for is None:
            self._closed_for = str(reason)
        await self._has_stops.wait_value(False)

    async def _write_stops(self, turn_id: str) -> None:
        try:
            # A stop that was accepted is written. The store's timeouts bound the shield.
            with trio.CancelScope(shield=True):
                while (stop := self._stops[turn_id]) is not None:
                    self._stops[turn_id] = None
                    await self.store.request_stop(turn_id, stop.reason, after_step=stop.after_step)
        except StoreError:
            logged_turn.set(TurnIds(turn_id))
            logger.exception("The stop of turn %s could not be written", turn_id)
        finally:
            del self._stops[turn_id]
            self._has_stops.value = bool(self._stops)

    async def _enqueue(self, turn_id: str) -> str | None:
        """Start the turn's workflow, or say what went wrong. The caller must know which."""
        with trio.move_on_after(RPC_SECONDS, shield=True) as waiting:
            try:
                await self._queue.add(turn_id)
            except TemporalError as error:
                return f"Temporal refused the turn: {str(error)[:300]}"
        if waiting.cancelled_caught:
            return f"Temporal did not answer in {RPC_SECONDS} s."
        with contextlib.suppress(StoreError):  # its worker notes the same
            await _queueing.mark_accepted(self.store, turn_id)
        if self._checking is None and self._closed_for is None:
            self._checking = trio.CancelScope()
            self._nursery.start_soon(self._warn_if_stuck, turn_id, self._checking)
        return None

    async def _warn_if_stuck(self, turn_id: str, scope: trio.CancelScope) -> None:
        """A wrong queue or store would otherwise be a silent wait. Checks one turn at a time."""
        with scope, contextlib.suppress(StoreError, TemporalError):  # turns report an outage
            await trio.sleep(_PATIENCE_SECONDS)
            scope.relative_deadline = RPC_SECONDS
            record = await self.store.get_turn(turn_id)
            is_queued = record is not None and record.status == "queued"
            if record and is_queued and (cause := await self._queue.explain_wait(turn_id)):
                logged_turn.set(TurnIds(turn_id, record.conversation_id))
                logger.warning("Turn %s is still queued. %s", turn_id, cause)
        self._checking = None

    def _close(self) -> None:
        self._closed_for = self._closed_for or "shutdown"
        if self._checking is not None:
            self._checking.cancel()

    def _require_open(self) -> None:
        if self._closed_for is not None:
            raise SchedulerClosedError(
                f"The client has been shut down ({self._closed_for}).",
                details={"reason": self._closed_for},
                next_action="Send the turn to another instance, or use a new open_client().",
            )


@opens_block
async def open_client(
    address: str,
    *,
    store: Store,
    task_queue: str = "agentloop",
    namespace: str = "default",
    connect_options: Mapping[str, Any] | None = None,
    heartbeat_timeout: float = 10,
    max_attempts: int = 10,
) -> AsyncIterator[Client]:
    """Give a `Client` for the length of the block. Its turns outlive it.

    Args:
        address: Temporal's `host:port`.
        store: The store that the workers have.
        task_queue: Names the workers, and so the agent. Up to 128 bytes, with no slash.
        namespace: Temporal's namespace.
        connect_options: Keywords of `temporalio.client.Client.connect`, such as `tls`.
        heartbeat_timeout: Seconds of silence after which Temporal gives a turn to another worker.
        max_attempts: The turn fails once this many workers in a row have died or failed on it.
    """
    require_seconds("heartbeat_timeout", heartbeat_timeout)
    require_count("max_attempts", max_attempts)
    async with open_connection(address, namespace, task_queue, store, connect_options) as opened:
        _, temporal = opened
        queue = TaskQueue(task_queue, temporal, float(heartbeat_timeout), max_attempts)
        with bare_errors():
            async with trio.open_nursery() as nursery:
                client = Client(nursery, store, queue)
                try:
                    yield client
                finally:
                    client._close()  # noqa: SLF001
