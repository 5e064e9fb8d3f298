"""Running a turn's steps inside its `around_turn` hooks, which cannot improve the outcome."""

import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import trio

from .._values.errors import ConfigError
from .._values.groups import bare_errors
from .._values.results import TurnStatus
from .hooks import chain
from .state import TurnState


class TurnHooks:
    """The steps get a task of their own, so that they are reaped whatever a hook does."""

    def __init__(self, state: TurnState, take_steps: Callable[[], Awaitable[TurnStatus]]) -> None:
        self._state = state
        self._take_steps = take_steps
        self._outcome: TurnStatus | None = None
        self._has_begun = False
        self._ended = trio.Event()

    async def run(self, methods: Sequence[Any]) -> None:
        with bare_errors():
            async with trio.open_nursery() as self._nursery:
                try:
                    await self._through(methods, self._state.deps)
                except Exception:
                    return  # the lifecycle has it

    async def _through(self, methods: Sequence[Any], deps: object) -> TurnStatus:
        """Each hook is told how the turn really went, even if an inner one swallowed that."""
        state, lifecycle = self._state, self._state.lifecycle
        call_next = functools.partial(self._through, methods[1:])
        try:
            with state.resources.lending(deps):
                if methods:
                    await chain(methods[:1], state.context(), call_next, object)(deps)
                else:
                    await self._run_steps()
            if self._outcome is None and not lifecycle.is_stopping:
                raise _misused("returned before call_next had")
        except Exception as error:
            lifecycle.fail_in_hook(error)
        if lifecycle.error is not None:
            raise lifecycle.error
        if lifecycle.is_stopping:
            lifecycle.scope.cancel()  # which a stop after the step has not done
            await trio.lowlevel.checkpoint()
        return self._outcome or "completed"

    async def _run_steps(self) -> None:
        lifecycle = self._state.lifecycle
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._has_begun or lifecycle.work_ended:
            raise _misused("called call_next twice, or after it had returned")
        self._has_begun = True
        self._nursery.start_soon(self._steps, lifecycle.open_steps_scope(), name="steps")
        try:
            await self._ended.wait()
        finally:
            if not self._ended.is_set():
                if not lifecycle.is_stopping:  # the hook's own timeout, say
                    lifecycle.abandon_steps(_misused("cancelled call_next"))
                # The tools use what the hook holds. They are cancelled, which bounds this wait.
                with trio.CancelScope(shield=True):
                    await self._ended.wait()

    @trio.lowlevel.enable_ki_protection
    async def _steps(self, scope: trio.CancelScope) -> None:
        try:
            with scope:
                self._outcome = await self._take_steps()
        except BaseException as raised:
            if not self._state.lifecycle.note_raised(raised):
                raise
        finally:
            self._state.lifecycle.end_steps()
            self._ended.set()


def _misused(how: str) -> ConfigError:
    return ConfigError(
        f"An around_turn hook {how}.", next_action="Return `await call_next(deps)`, called once."
    )
