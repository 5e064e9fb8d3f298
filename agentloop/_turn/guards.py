"""Guards: checks on prompts and replies, and holding a reply back until they have passed."""

import functools
import itertools
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import attrs
import trio

from .._hosts.crossings import resolve
from .._values.checks import takes_arguments
from .._values.errors import ConfigError, GuardError
from .._values.events import (
    Event,
    HostedToolCalled,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
)
from .._values.groups import bare_errors, lone_errors
from .._values.messages import AssistantMessage, UserMessage
from .._values.notices import is_notice
from .state import ModelContext, TurnState

_MAX_HELD_EVENTS = 4096
_OF_A_REPLY = (TextDelta, ReasoningDelta, ToolCallDelta, HostedToolCalled)


@attrs.frozen(kw_only=True, eq=False)
class Guard:
    """A hook that checks prompts and replies. Either function refuses by raising `GuardError`.

    Attributes:
        prompt: `async (ctx, message)`, for each prompt and steer that no reply follows yet. It runs
            beside the model call, whose reply is held back until it passes. A refused message
            leaves the history.
        reply: `async (ctx, message)`, for each whole reply, before any of it is streamed. It
            returns `None`, or an `AssistantMessage` to stream, keep and act on in its place. It
            also checks the replies of turns opened inside tools, where a refusal fails only that
            turn.
    """

    prompt: Callable[[ModelContext[Any], UserMessage], Awaitable[None]] | None = None
    reply: (
        Callable[[ModelContext[Any], AssistantMessage], Awaitable[AssistantMessage | None]] | None
    ) = None

    def __attrs_post_init__(self) -> None:
        checks = [check for check in (self.prompt, self.reply) if check is not None]
        if not checks or not all(takes_arguments(check, 2) for check in checks):
            raise ConfigError(
                "This Guard has no function that it can call.",
                next_action="Set prompt=, reply= or both to an `async def` of (ctx, message).",
            )


def reply_checks(state: TurnState) -> list[tuple[Callable[..., Any], TurnState]]:
    """What a turn's replies must pass, innermost first, each with the turn whose guard it is."""
    turns = [state]
    for parent in state.ancestors():
        if not turns[-1].is_in_tool:  # a guard's own turn would be checked by that guard, for ever
            break
        turns.append(parent)
    # As with other hooks, the first is outermost, and so has the last word on a reply.
    checks: dict[tuple[Guard, int], TurnState] = {}
    for turn in reversed(turns):
        for guard in turn.active.guards:
            checks.setdefault((guard, id(turn.deps)), turn)  # other deps may give another verdict
    return [(guard.reply, turn) for (guard, _), turn in reversed(checks.items()) if guard.reply]


class GuardBuffer:
    """Stands between one step's model call and the outbox.

    Attributes:
        holds_whole_reply: A reply's deltas are dropped, as it must be checked whole first.
    """

    def __init__(self, guards: Sequence[Guard], state: TurnState, context: ModelContext) -> None:
        self._prompt_checks = [guard.prompt for guard in guards if guard.prompt]
        self._reply_checks = reply_checks(state)
        self._prompts = state.transcript.unanswered_prompts() if self._prompt_checks else []
        self._state = state
        self._context = context
        self._held: deque[Event] = deque()
        self._is_open = not self._prompts  # they have passed, and nothing is held any more
        self._opened = trio.Event()
        self.holds_whole_reply = bool(self._reply_checks)
        self._has_passed = not self._prompts
        state.transcript.has_passed_guards |= self._has_passed

    @property
    def hides_reply(self) -> bool:
        """Whether a check has yet to pass before the consumer may see any of the reply."""
        return self.holds_whole_reply or not self._has_passed

    def offer(self, event: Event) -> bool:
        if self.holds_whole_reply and isinstance(event, _OF_A_REPLY):
            return True
        if self._is_open:
            return self._state.outbox.offer(event)
        if has_room := len(self._held) < _MAX_HELD_EVENTS:
            self._held.append(event)
        return has_room

    async def wait_for_room(self) -> None:
        await (self._state.outbox.wait_for_room() if self._is_open else self._opened.wait())

    async def beside_prompt_checks(
        self, ask: Callable[[], Awaitable[AssistantMessage]], on_pass: Callable[[], None]
    ) -> AssistantMessage:
        """What `ask` gives, once the prompts have passed. A refusal fails the turn."""
        with bare_errors():
            async with trio.open_nursery() as nursery:
                with trio.CancelScope() as asking:
                    if not self._is_open:
                        nursery.start_soon(self._check_prompts, asking, on_pass, name="guard")
                    message = await ask()
        await trio.lowlevel.checkpoint_if_cancelled()
        return message

    async def _check_prompts(self, asking: trio.CancelScope, on_pass: Callable[[], None]) -> None:
        """One refusal ends the model call, but not the checks.

        A bad message that stayed in the history would have the next, good prompt refused.
        """
        state, refusals = self._state, list[Exception]()
        try:
            for prompt in self._prompts_to_check(refusals):
                try:
                    for check in self._prompt_checks:
                        if await _call(check, self._context, prompt) is not None:
                            raise _bad_verdict("prompt", "None")  # False must not count as a pass
                except GuardError as error:
                    asking.cancel()
                    state.transcript.note_refused(prompt)
                    refusals.append(error)
        except Exception as error:
            state.lifecycle.fail(error)
            return
        else:
            if refusals:
                state.lifecycle.fail(refusals[0])
                return
        finally:
            refusals.clear()  # or they form a cycle with this frame
        self._has_passed = state.transcript.has_passed_guards = True
        on_pass()
        while self._held:
            await state.outbox.send(self._held.popleft())
        self._is_open = True
        self._opened.set()

    def _prompts_to_check(self, refusals: list[Exception]) -> Iterator[UserMessage]:
        yield from self._prompts
        if refusals:  # no step follows to check these, nor any that come meanwhile
            yield from itertools.filterfalse(is_notice, self._state.transcript.steers)

    async def check_reply(self, message: AssistantMessage) -> AssistantMessage:
        for check, owner in self._reply_checks:
            if owner is self._state:
                verdict = await _call(check, self._context, message)
            else:  # with the deps, and on the loop, that it expects
                context = ModelContext[Any](owner, self._context.model)
                call = functools.partial(_call, check, context, message)
                verdict = await owner.resources.own_loop.run(call)
            if not isinstance(verdict, AssistantMessage | None):
                raise _bad_verdict("reply", "None or an AssistantMessage")
            if verdict is not None and verdict.content != message.content:
                # A query may quote what the guard took out.
                verdict = attrs.evolve(verdict, hosted_calls=())
            message = verdict or message
        self.holds_whole_reply = False
        return message


@trio.lowlevel.disable_ki_protection
async def _call(check: Callable[..., Any], context: ModelContext[Any], message: object) -> object:
    with lone_errors():
        return await resolve(check(context, message))


def _bad_verdict(kind: str, wanted: str) -> ConfigError:
    return ConfigError(
        f"A Guard's {kind}= function returned something that it may not.",
        next_action=f"Return {wanted}, and raise GuardError(...) to refuse.",
    )
