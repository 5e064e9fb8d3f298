"""The agent loop: ask the model, answer its calls, and go on until it has nothing to call."""

import functools
from typing import Any

import trio

from .._hosts.crossings import resolve
from .._http.connections import Connections
from .._tools.toolsets import Catalog
from .._values.errors import ConfigError
from .._values.events import Steered, StepFinished, StepStarted
from .._values.groups import bare_errors
from .._values.notices import is_mark, is_notice
from .._values.pausing import PendingCall
from .._values.results import TurnStatus
from .._wire.history_cache import HistoryCache
from .answering import Answering
from .background import Background
from .calls import CallRunner, set_aside_pending
from .early import EarlyCalls
from .family import ParentLink
from .guards import reply_checks
from .handoffs import Team
from .lifecycle import Phase
from .model_call import ModelCall
from .plan import Plan
from .state import TurnState
from .step import Step
from .turn_hooks import TurnHooks


class Loop:
    """Takes one turn's steps. `_take_steps` is the algorithm.

    Attributes:
        step: The current one.
        is_paused: It ended because the calls in `pending` need the caller.
    """

    def __init__(self, team: Team, state: TurnState) -> None:
        plan = team.author_of_last_reply(state.transcript.messages)
        self.step = Step(state.budget.steps, plan, is_asking=False)
        for final in state.transcript.provided:
            self.step.note_final(final)
        self.answering = Answering(state)
        self.is_paused = False
        self.background: Background | None = None
        self._early: EarlyCalls | None = None
        self._ended: trio.Event | None = None  # only a stopped turn is waited for
        self._team = team
        self._active, self._read = team.root, 0  # the agent after that many messages
        self._instructions: dict[Catalog, str] = {}
        self._state = state
        self._note_active()

    @property
    def pending(self) -> tuple[PendingCall, ...]:
        return *self.step.pending, *(self.background.pending if self.background else ())

    def _note_active(self) -> None:
        active, plan = self._state.active, self.step.plan
        active.model, active.name, active.guards = plan.model, plan.name, plan.guards
        active.plan, active.asks = plan, plan.asks
        active.checks_replies = bool(reply_checks(self._state))

    @trio.lowlevel.enable_ki_protection
    async def run(self, connections: Connections, driver_scope: trio.CancelScope) -> None:
        """Take the steps, and tell the lifecycle and the driver how they ended."""
        lifecycle = self._state.lifecycle
        self._state.waits.begin("tools")
        try:
            with ParentLink(self._state, None):
                cache = self._state.resources.history_cache or HistoryCache()
                needs_nursery = self._team.needs_nursery or self._state.transcript.paused
                take_steps = self._in_nursery if needs_nursery else self._take_steps
                if hooks := self._team.turn_hooks:
                    steps = functools.partial(take_steps, connections, cache)
                    await TurnHooks(self._state, steps).run(hooks)
                else:
                    await take_steps(connections, cache)
        except BaseException as raised:
            if not lifecycle.note_raised(raised):
                raise
        finally:
            lifecycle.end_work()
            if self._ended is not None:
                self._ended.set()
            driver_scope.cancel()

    async def wait_for_end(self) -> None:
        """For the driver alone, and only while `run` has not ended."""
        self._ended = trio.Event()
        await self._ended.wait()

    async def _take_steps(self, connections: Connections, cache: HistoryCache) -> TurnStatus:
        """Run until the model answers, a call needs the caller, or a stop is due."""
        state = self._state
        cache.untrimmed = state.transcript.so_far
        await self._begin()
        await self._answer_calls(None)
        while not await self._is_answered():
            # Wait before the checks. A stop that came during a later wait would be missed by them.
            await state.outbox.wait_for_room()
            await trio.lowlevel.checkpoint_if_cancelled()
            if state.lifecycle.phase is not Phase.RUNNING:
                state.lifecycle.note_cancelled()
                break
            if self._must_pause():
                self.is_paused = True
                return "paused"
            await self._begin_step()
            early = self._early_calls()
            call = ModelCall(self.step, state, connections, cache, early)
            reply = await call.ask(await self._instructions_of(self.step.plan))
            await self._answer_calls(early)
            await state.outbox.send(
                StepFinished(
                    finish_reason=reply.finish_reason, usage=call.usage, citations=reply.citations
                )
            )
        return "completed"

    async def _in_nursery(self, connections: Connections, cache: HistoryCache) -> TurnStatus:
        """Take the steps in a nursery, for the calls that outlast one or begin before it."""
        state = self._state
        status: TurnStatus = "completed"
        with bare_errors():
            async with trio.open_nursery() as nursery:
                self.background = background = Background(state, nursery)
                state.resources.stop_call = background.stop
                try:
                    status = await self._take_steps(connections, cache)
                    state.lifecycle.end_steps()
                except BaseException as raised:
                    # Noted here, so that the calls know why the nursery cancels them.
                    if not state.lifecycle.note_raised(raised):
                        raise
                finally:
                    state.resources.stop_call = None
                    background.cancel_all()
                    if self._early is not None:
                        self._early.watch(None)
                    state.outbox.wake_senders()
        return status

    async def _is_answered(self) -> bool:
        """Only what follows the outcome of every awaited call can be the answer."""
        if (background := self.background) is not None:
            while background.awaited and self._is_idle() and self._can_go_on():
                await self._state.resources.wait_for_change()
            if background.awaited or background.pending:
                return False
        return await self.answering.is_answered(self.step)

    def _is_idle(self) -> bool:
        """Whether there is nothing to ask the model. Only a user overtakes a pending call."""
        if self.step.is_waiting:
            return not self._state.transcript.has_waiting_user
        return self.answering.is_idle(self.step)

    def _can_go_on(self) -> bool:
        """Whether a step or a pause could follow a wait."""
        is_running = self._state.lifecycle.phase is Phase.RUNNING
        return is_running and (self.step.is_waiting or self._state.budget.has_step_left())

    def _must_pause(self) -> bool:
        if (background := self.background) is None or not background.pending:
            return self.step.is_waiting and self._is_idle()
        return not background.awaited and self._is_idle()

    def _early_calls(self) -> EarlyCalls | None:
        self._early = None
        if (
            self.background
            and self.step.plan.starts_early
            and not self._state.active.checks_replies
        ):
            self._early = EarlyCalls(self.step, self._state, self.background.nursery)
        return self._early

    async def _begin(self) -> None:
        """Do what can fail for a mistake, before any tool runs or any model is paid."""
        await trio.lowlevel.checkpoint_if_cancelled()
        for model in self._team.models:
            self._state.budget.pricing_for(model)
        await self._instructions_of(self._team.active_after(self._state.transcript.messages))
        if self._state.transcript.calls:
            self.step.choose_tools(self._state)
        for call in list(self._state.transcript.paused.values()):
            plan = self._team.author_of(call, self._state.transcript.messages)
            (step := Step(self.step.number, plan, is_asking=False)).choose_tools(self._state)
            await CallRunner(step, self._state, self.background, None).resume_in_background(call)

    async def _begin_step(self) -> None:
        outbox, transcript = self._state.outbox, self._state.transcript
        number = self._state.budget.claim_step()
        set_aside_pending(self._state)
        transcript.close_calls()
        self._active = self._team.active_after(transcript.messages[self._read :], self._active)
        self._read = len(transcript.messages)
        self.step = Step(number, self._active, is_asking=True)
        self._note_active()
        outbox.begin_step(number)
        outbox.put(StepStarted())
        while steer := transcript.take_steer():
            if not is_mark(steer):
                source: Any = "notice" if is_notice(steer) else "steer"
                await outbox.send(Steered(content=steer.content, source=source))
        self.step.choose_tools(self._state)

    async def _answer_calls(self, early: EarlyCalls | None) -> None:
        if self._state.transcript.calls:
            await CallRunner(self.step, self._state, self.background, early).answer()
        # A tool may have swallowed its cancellation; the turn stops all the same.
        await trio.lowlevel.checkpoint_if_cancelled()

    @trio.lowlevel.disable_ki_protection
    async def _instructions_of(self, plan: Plan) -> str:
        text = plan.instructions
        if not isinstance(text, str):
            if plan.catalog not in self._instructions:
                if not isinstance(given := await resolve(text(self._state.deps)), str):
                    raise ConfigError(
                        f"The instructions function returned a {type(given).__name__}.",
                        next_action="Have instructions= return a str.",
                    )
                self._instructions[plan.catalog] = given
            text = self._instructions[plan.catalog]
        more = plan.listing.instructions
        return "\n\n".join(filter(None, (text, *more))) if more else text
