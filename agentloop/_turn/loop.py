"""The agent loop: ask the model, answer its calls, and go on until it has nothing to call."""

import functools

import trio

from .._hosts.crossings import resolve
from .._http.connections import Connections
from .._tools.toolsets import Catalog
from .._values.errors import ConfigError
from .._values.events import Steered, StepFinished, StepStarted
from .._values.results import TurnStatus
from .._wire.history_cache import HistoryCache
from .answering import Answering
from .calls import CallRunner, set_aside_pending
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
        is_paused: It ended because the calls in `step.pending` need the caller.
    """

    def __init__(self, team: Team, state: TurnState) -> None:
        plan = team.author_of_last_reply(state.transcript.messages)
        self.step = Step(state.budget.steps, plan, is_asking=False)
        for final in state.transcript.provided:
            self.step.note_final(final)
        self.answering = Answering(state)
        self.is_paused = False
        self._ended: trio.Event | None = None  # only a stopped turn is waited for
        self._team = team
        self._instructions: dict[Catalog, str] = {}
        self._state = state
        self._note_active()

    def _note_active(self) -> None:
        active, plan = self._state.active, self.step.plan
        active.model, active.name, active.guards = plan.model, plan.name, plan.guards
        active.checks_replies = bool(reply_checks(self._state))

    @trio.lowlevel.enable_ki_protection
    async def run(self, connections: Connections, driver_scope: trio.CancelScope) -> None:
        """Take the steps, and tell the lifecycle and the driver how they ended."""
        lifecycle = self._state.lifecycle
        try:
            with ParentLink(self._state, None):
                steps = functools.partial(self._take_steps, connections, HistoryCache())
                if hooks := self._team.turn_hooks:
                    await TurnHooks(self._state, steps).run(hooks)
                else:
                    await steps()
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
        state, transcript = self._state, self._state.transcript
        await self._begin()
        await self._answer_calls()
        while not await self.answering.is_answered(self.step):
            # Wait before the checks. A stop that came during a later wait would be missed by them.
            await state.outbox.wait_for_room()
            await trio.lowlevel.checkpoint_if_cancelled()
            if state.lifecycle.phase is not Phase.RUNNING:
                state.lifecycle.note_cancelled()
                break
            if self.step.is_waiting and not transcript.has_waiting_messages:
                self.is_paused = True
                return "paused"
            await self._begin_step()
            call = ModelCall(self.step, state, connections, cache)
            reply = await call.ask(await self._instructions_of(self.step.plan))
            await self._answer_calls()
            await state.outbox.send(
                StepFinished(
                    finish_reason=reply.finish_reason, usage=call.usage, citations=reply.citations
                )
            )
        return "completed"

    async def _begin(self) -> None:
        """Do what can fail for a mistake, before any tool runs or any model is paid."""
        await trio.lowlevel.checkpoint_if_cancelled()
        for model in self._team.models:
            self._state.budget.pricing_for(model)
        await self._instructions_of(self._team.active_after(self._state.transcript.messages))
        if self._state.transcript.calls:
            self.step.choose_tools(self._state)

    async def _begin_step(self) -> None:
        outbox, transcript = self._state.outbox, self._state.transcript
        number = self._state.budget.claim_step()
        set_aside_pending(self._state)
        transcript.close_calls()
        self.step = Step(number, self._team.active_after(transcript.messages), is_asking=True)
        self._note_active()
        outbox.begin_step(number)
        outbox.put(StepStarted())
        while steer := transcript.take_steer():
            await outbox.send(Steered(content=steer.content))
        self.step.choose_tools(self._state)

    async def _answer_calls(self) -> None:
        if self._state.transcript.calls:
            await CallRunner(self.step, self._state).answer()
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
