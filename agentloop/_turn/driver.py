"""Building a turn, and the task that owns its work: it starts the loop and ends the turn."""

import os
from collections.abc import Callable
from typing import Any, NoReturn

import attrs
import trio

from .._hosts.context import LoopKeeper, loop_keeper, stop_of_driver
from .._http.connections import Connections, Pool
from .._tools.output import PartialOutput
from .._values.errors import AgentloopError, ConfigError
from .._values.events import Retrying, TurnFinished, TurnStarted
from .._values.groups import bare_errors
from .._values.log import TurnIds, logged_turn, logger
from .._values.messages import Prompt, UserSource
from .._values.metadata import Metadata
from .._values.progress import Progress, Snapshot, TurnStart
from .._values.results import ErrorInfo, TurnResult, TurnStatus, cut_off_citations, describe_error
from .._wire.history_cache import HistoryCache
from .approvals import apply_answers
from .budget import Budget
from .calls import report_answers, report_result
from .family import Escort, ParentLink
from .handoffs import Team
from .lifecycle import Lifecycle, Phase
from .loop import Loop
from .outbox import Outbox
from .state import ActiveAgent, Journal, TurnResources, TurnState
from .transcript import Transcript, first_messages, user_message
from .waits import Wait

SLOW_REAP_SECONDS = 5
_OWNER_LOST = ErrorInfo(code="turn_resumed", message="The turn moved to another process.")


class Driver:
    """All that code outside this package sees of a turn."""

    def __init__(
        self, team: Team, state: TurnState, parent: ParentLink | None, *, was_asking: bool
    ) -> None:
        self.id = state.id
        self.outermost = state.outermost
        self.metadata = state.metadata
        self.waits = state.waits
        self.token = trio.lowlevel.current_trio_token()
        self.lifecycle = state.lifecycle
        self.outbox = state.outbox
        self.partial_output = PartialOutput(team.root.output) if team.root.output else None
        self.result: TurnResult[Any] | None = None
        self.finished = trio.Event()
        self._team = team
        self._state = state
        self._siblings = above.waits.children if parent and (above := parent.state) else {}
        self._call_id = parent.call_id if parent else None
        self._loop = Loop(team, state)
        self._was_asking = was_asking
        self._is_announced = False
        self._on_end: Callable[[TurnStatus], None] | None = None
        self._watchers: list[Callable[[TurnResult[Any]], None]] = []

    @property
    def is_child(self) -> bool:
        return any(self._state.ancestors())

    @property
    def error(self) -> Exception | None:
        return self.lifecycle.error if self.result is None else self.result.error

    @property
    def tools_running(self) -> list[str]:
        step, background = self._loop.step, self._loop.background
        return [
            x.name for x in (*step.running.values(), *(background.running if background else ()))
        ]

    def find_wait(self) -> Wait:
        step, background = self._loop.step, self._loop.background
        running = [call.id for call in step.running.copy().values()]
        awaited = background.awaited if background else ()
        return self.outbox.find_wait() or self.waits.find(running, step.running_since, awaited)

    def stop(self, reason: str, after_step: bool = False) -> None:
        self.lifecycle.stop(reason, after_step=after_step)

    def fail(self, error: Exception) -> None:
        self.lifecycle.fail(error)

    def hand_over(self) -> None:
        self.lifecycle.hand_over()

    def steer(self, prompt: Prompt, source: UserSource = "steer") -> bool:
        state, message = self._state, attrs.evolve(user_message(prompt), source=source)
        is_going_on = self.lifecycle.phase is Phase.RUNNING and not self.lifecycle.steps_ended
        if is_going_on and state.budget.has_step_left() and state.transcript.add_waiting(message):
            state.resources.note_change()
            return True
        return False

    def attach_scheduler(self, pool: Pool, on_end: Callable[[TurnStatus], None]) -> None:
        """`on_end` is called as the turn ends, before anyone can see its result."""
        self._state.resources.pool, self._on_end = pool, on_end

    def lend_cache(self, cache: HistoryCache) -> None:
        self._state.resources.history_cache = cache

    def watch(self, tell: Callable[[TurnResult[Any]], None]) -> None:
        """`tell` gets the result, however the turn ends."""
        self._watchers.append(tell)

    def attach_journal(self, journal: Journal | None) -> None:
        self._state.resources.journal = journal
        self.outbox.set_listener(journal)

    def snapshot(self, since: int) -> Snapshot:
        budget, transcript = self._state.budget, self._state.transcript
        messages = transcript.since(since)
        return Snapshot(
            progress=Progress(
                step=budget.steps,
                is_asking=self._loop.step.is_asking,
                is_counted=self.lifecycle.steps_ended,
                cut_steps=budget.cut_steps,
                calls_made=budget.calls_made,
                invalid_outputs=budget.invalid_outputs,
                length=since + len(messages),
                has_replied=transcript.last_reply is not None,
                steers=len(transcript.steers),
                daemons=tuple(transcript.daemons),
                void_ids=transcript.void_ids,
                usage=budget.usage_if_cut(),
                cut_request=budget.request_if_cut(),
            ),
            messages=messages,
            settled=transcript.settled,
            dropped_at=transcript.dropped_at,
            seq=self.outbox.seq,
            stop=self.lifecycle.stop_request,
            awaits_guards=not (transcript.last_reply or transcript.has_passed_guards)
            and any(x.prompt for x in self._team.active_after(transcript.messages).guards),
        )

    def announce(self) -> None:
        """Send the first events, once. For a resumed turn, those that its last owner still owed."""
        if self._is_announced:
            return
        self._is_announced, transcript = True, self._state.transcript
        if not self.outbox.seq:
            self.outbox.put(TurnStarted())
        report_answers(self._state)
        for result in transcript.unreported:
            report_result(self.outbox, result, self._loop.step.plan)
        if self._was_asking:
            self.outbox.put(Retrying(attempt=1, delay=0, error=_OWNER_LOST))

    @trio.lowlevel.enable_ki_protection  # or Ctrl-C could skip the ending, which others wait for
    async def drive(self) -> None:
        connections = Connections(self._state.resources.pool)
        loop_keeper.set(keeper := LoopKeeper())
        logged_turn.set(self.outermost)
        self._siblings[self.find_wait] = self._call_id
        self._start_watchers()
        stop_of_driver[trio.lowlevel.current_task()] = self.lifecycle.stop
        try:
            with self.lifecycle.scope, bare_errors():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(
                        self._loop.run, connections, nursery.cancel_scope, name="loop"
                    )
                    await self._watch_for_stop()
        finally:
            del stop_of_driver[trio.lowlevel.current_task()]
            del self._siblings[self.find_wait]
            try:
                await connections.aclose()
                await keeper.aclose()
            finally:
                self._end(await self._settle())

    def _start_watchers(self) -> None:
        try:
            for watch in self._team.watchers:
                self.watch(watch(self._state.context()))
        except Exception as error:
            self.fail(error)

    async def _watch_for_stop(self) -> None:
        def note_cancellation(_: Callable[[], NoReturn]) -> trio.lowlevel.Abort:
            # Trio calls this inside cancel() itself, before any task runs again. That is how a
            # tool's `finally` already sees the reason when it was the host that cancelled.
            self.lifecycle.note_cancelled()
            return trio.lowlevel.Abort.SUCCEEDED

        try:
            await trio.lowlevel.wait_task_rescheduled(note_cancellation)
        finally:
            if not self.lifecycle.work_ended:
                self.outbox.wake_senders()
                await self._report_slow_reaping()

    async def _report_slow_reaping(self) -> None:
        with trio.move_on_after(SLOW_REAP_SECONDS, shield=True):
            await self._loop.wait_for_end()
            return
        logger.warning(
            "Turn %s is still waiting for %s, %d s after its stop. "
            "Trio cannot interrupt a thread or shielded code.",
            self.id,
            ", ".join(f"tool {name!r}" for name in self.tools_running) or "the model",
            SLOW_REAP_SECONDS,
        )

    async def _settle(self) -> TurnResult[Any]:
        """The result, once the store, if there is one, has it too."""
        if (journal := self._state.resources.journal) is None:
            return self._sum_up()
        self.attach_journal(None)
        self.waits.begin("store")
        if self.lifecycle.phase is Phase.HANDING_OVER:
            await journal.release()  # first, since summing up answers the open calls "not run"
        elif failure := await journal.finish(_last_event(self._sum_up())):
            self.lifecycle.fail_last_write(failure)
        return self._sum_up()

    def _end(self, result: TurnResult[Any]) -> None:
        self.result = result
        if isinstance(result.error, AgentloopError):
            result.error.result = result
        self.outbox.close(_last_event(result))
        if on_end := self._on_end:
            self._on_end = None
            on_end(result.status)
        self.finished.set()
        while self._watchers:
            self._watchers.pop()(result)
        if result.error is not None:
            self.lifecycle.forget_error()
            # A caller's frame that holds the turn and catches its error is in a cycle with both.
            self._state.resources.stop_keeping_deps()

    def _sum_up(self) -> TurnResult[Any]:
        state, lifecycle = self._state, self.lifecycle
        status: TurnStatus = "paused" if self._loop.is_paused else "completed"
        if lifecycle.is_stopping:
            status = "failed" if lifecycle.phase is Phase.FAILING else "stopped"
        reply = state.transcript.last_reply
        messages = state.transcript.finish(paused=status == "paused")
        return TurnResult(
            turn_id=self.id,
            status=status,
            text=reply.text if reply else "",
            citations=reply.citations if reply else (),
            finish_reason=reply.finish_reason if reply else None,
            messages=messages,
            agent=self._team.active_after(messages).name,
            usage=state.budget.usage,
            stop_reason=lifecycle.reason if status == "stopped" else None,
            error=lifecycle.error,
            pending=self._loop.pending if status == "paused" else (),
            output=self._loop.answering.output,
        )


def _last_event(result: TurnResult[Any]) -> TurnFinished:
    return TurnFinished(
        status=result.status,
        stop_reason=result.stop_reason,
        usage=result.usage,
        pending=result.pending,
        error=None if result.error is None else describe_error(result.error),
        citations=cut_off_citations(result),
    )


def new_turn_id() -> str:
    return f"turn_{os.urandom(12).hex()}"


def build_turn(team: Team, start: TurnStart, deps: Any, parent: ParentLink | None) -> Driver:
    """Check a turn's arguments and put its pieces together. Nothing starts."""
    plan = team.root
    if deps is None and team.required_deps is not None:
        raise ConfigError(
            f"This agent has deps_type={team.required_deps.__name__}, but the turn has no deps.",
            next_action="Pass deps=... to open_turn or run.",
        )
    if start.id is not None and not (isinstance(start.id, str) and start.id):
        raise ConfigError(
            f"turn_id= cannot be this {type(start.id).__name__}.",
            next_action="Pass a str that is not empty as turn_id=.",
        )
    turn_id, key_prefix = start.id or new_turn_id(), os.urandom(12).hex()
    progress = start.progress
    if start.last_seq:
        transcript = Transcript.resumed(
            start.history,
            progress,
            lambda messages: team.author_of_last_reply(messages).current().tools,
            key_prefix,
        )
        # The last owner counted the open calls, and the loop will count them again as it runs them.
        counted = max(0, progress.calls_made - len(transcript.open_indexes()))
        progress = attrs.evolve(progress, calls_made=counted)
    elif start.has_unreported_answers:
        transcript = Transcript.of_subagent(start.history, key_prefix)
        transcript.take_unreported_answers()
    else:
        transcript = Transcript(start.history, first_messages(start.prompt), key_prefix)
        apply_answers(transcript, start.answers, team, has_deps=deps is not None)
        transcript.require_question()
    transcript.begin_attempt(progress.void_ids)

    ancestors = ().__iter__ if parent is None else parent.lineage
    is_in_tool = parent is not None and parent.call_id is not None
    token, escort = trio.lowlevel.current_trio_token(), Escort.if_needed(parent)
    above = parent if is_in_tool and escort is None else None
    lenders = ancestors() if parent is not None and parent.token is token else ()  # of one run
    resources = TurnResources(deps, next((each.resources.pool for each in lenders), None))
    outbox = Outbox(turn_id, plan.limits.event_buffer, progress.step, start.last_seq)
    outbox.set_listener(escort or (parent if is_in_tool else None))
    lifecycles = tuple if parent is None else lambda: [each.lifecycle for each in ancestors()]
    budgets = tuple if parent is None else lambda: [each.budget for each in ancestors()]
    nearest = next(ancestors(), None)
    outermost = nearest.outermost if nearest else TurnIds(turn_id, start.conversation_id)
    lifecycle = Lifecycle(turn_id, outermost, outbox, lifecycles, resources.note_change)
    budget = Budget(plan.limits, progress, budgets, lifecycle.fail_from_any_thread)
    # A model hook's own turn, such as a summary, may go one deeper than a sub-agent.
    budget.check_depth(extra=parent is not None and not is_in_tool)
    state = TurnState(
        id=turn_id,
        outermost=outermost,
        metadata=nearest.metadata if nearest else Metadata(start.metadata),
        key_prefix=key_prefix,
        limits=plan.limits,
        ancestors=ancestors,
        is_in_tool=is_in_tool,
        delegated_by=above.call_id if above and start.is_delegated else None,
        tree=above.state.tree if above and above.state else {},
        active=ActiveAgent(plan.model),
        resources=resources,
        budget=budget,
        lifecycle=lifecycle,
        outbox=outbox,
        transcript=transcript,
    )
    driver = Driver(team, state, parent, was_asking=progress.is_asking)
    if escort is not None:
        escort.start(lifecycle)
    return driver
