"""An agent as another's tool. If its turn pauses, so does the call, and later both go on."""

from collections.abc import Awaitable, Callable
from typing import Any

import attrs
import trio

from .._hosts.crossings import either_loop
from .._tools.context import ToolContext
from .._tools.definition import tool
from .._tools.tools import Tool
from .._values.errors import AgentloopError, ToolError
from .._values.log import logger
from .._values.messages import AssistantMessage
from .._values.notices import without_last_notices
from .._values.progress import TurnStart
from .._values.results import TurnResult
from .driver import Driver, build_turn
from .family import Delegation, current_parent
from .handoffs import Team
from .swapping import Swap
from .turn import open_turn


@attrs.frozen(eq=False)
class Delegate:
    """The function of `Agent.as_tool`. `team_of` is passed in, as its module imports this one."""

    get_agent: Callable[[], Any]
    team_of: Callable[[Any], Team]
    name: str

    def get_team(self) -> Team:
        return self.team_of(self.get_agent())

    def as_tool(self, description: str) -> Tool:
        made = tool(self.delegate, name=self.name, description=description)
        return attrs.evolve(made, subagent=self.get_team)

    def _with_models(self, swap: Swap) -> "Delegate":
        return attrs.evolve(self, get_agent=swap.later(self.get_agent()))

    @either_loop
    async def delegate(self, ctx: ToolContext, prompt: str) -> object:
        team = self.get_team()
        if (result := await run_subagent(ctx, self.get_team, team, self.name, prompt)) is None:
            return None
        if result.finish_reason in ("length", "refusal"):
            flaw = "was cut off" if result.finish_reason == "length" else "is a refusal"
            raise ToolError(f"The sub-agent's answer {flaw}:\n{result.text}")
        last = without_last_notices(result.messages)[-1]
        if isinstance(last, AssistantMessage) and not last.text.strip():
            raise ToolError("The sub-agent gave no answer. Its calls may have had effects.")
        # `Execution` tags the answer of a sub-agent that it knows of, unless it keeps the value.
        if (reader := team.root.output) and not _delegation_to(self.get_team):
            return reader.with_tags(result.output)
        return result.output


def _delegation_to(get_team: Callable[[], Team]) -> Delegation | None:
    """None under a function that wraps the tool: its own work could not be resumed."""
    delegation = link.delegation if (link := current_parent()) else None
    return delegation if delegation is not None and delegation.subagent == get_team else None


async def run_subagent(
    ctx: ToolContext, get_team: Callable[[], Team], team: Team, name: str, prompt: str
) -> TurnResult[Any] | None:
    """Start the call's sub-agent, or go on with it. `None` if it has paused."""
    link, delegation = current_parent(), _delegation_to(get_team)
    start = TurnStart(prompt=prompt, is_delegated=True)
    if delegation is not None and (history := delegation.take_history()):
        start = TurnStart(history=history, has_unreported_answers=True, is_delegated=True)

    def keep_approved(result: TurnResult[Any]) -> None:
        if link is not None and link.state is not None:
            link.state.transcript.note_subagent(ctx.call_id, result.messages)

    async def prepare() -> Driver:
        driver = build_turn(team, start, ctx.deps, link)
        driver.watch(keep_approved)
        return driver

    try:
        result = await _run(prepare)
    except AgentloopError as error:
        # If it passed one of our limits, this turn is failing too, and needs no result.
        await trio.lowlevel.checkpoint_if_cancelled()
        logger.warning("Sub-agent %r failed: %s", name, error)
        # Only the code: the message may name a server, and results reach clients.
        raise ToolError(f"The sub-agent failed with {error.code}.") from None
    if result.status != "paused":
        return result
    if delegation is None:
        logger.error("Sub-agent %r paused. Put its as_tool(...) in tools= unwrapped.", name)
        raise ToolError("The sub-agent needs an approval that cannot be asked for here.")
    delegation.pause(result.messages, result.pending)
    return None


async def _run(prepare: Callable[[], Awaitable[Driver]]) -> TurnResult[Any]:
    try:
        async with open_turn(prepare) as turn:
            return await turn.wait()
    finally:
        turn = None  # type: ignore[assignment]  # or it forms a cycle with its error
