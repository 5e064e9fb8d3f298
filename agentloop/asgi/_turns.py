"""Finding, starting and reviving the turns of one thread."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Protocol

import attrs
import msgspec

from .._turn.agent import Agent
from .._values.errors import AgentloopError, ConfigError
from .._values.log import logger
from .._values.messages import Content, Prompts
from .._values.pausing import PendingCall, is_nested
from ._branches import as_shown, branch_of, new_branch
from ._callers import Thread
from ._client_tools import tools_of, with_client_tools
from ._edits import HeldMessage
from ._http import Json, Refusal
from ._input import (
    RunInput,
    read_answers,
    require_storable,
    result_ids_of,
)
from ._prompts import prompts_for_answers, prompts_for_message
from ._refusals import thread_busy
from ._rules import Rules

if TYPE_CHECKING:
    from ..store import Store, TurnRecord


class SchedulerOrClient(Protocol):
    """All that the app needs of a `Scheduler`, or of a Temporal `Client`."""

    @property
    def store(self) -> "Store | None": ...

    async def start_turn(
        self,
        agent: Agent[Any, Any],
        prompt: Any,
        /,
        *,
        deps: Any,
        answers: Any,
        turn_id: str,
        conversation_id: str,
        metadata: Json,
        keep: int | None = None,
    ) -> object: ...

    async def resume_turn(
        self, agent: Agent[Any, Any], turn_id: str, /, *, deps: Any
    ) -> object: ...

    def follow(self, turn_id: str, /) -> AbstractAsyncContextManager[Any]: ...


def store_of(scheduler: SchedulerOrClient) -> "Store":
    if not hasattr(scheduler, "store"):
        raise ConfigError(
            f"scheduler= gave {scheduler!r:.80}, which is not an open scheduler.",
            next_action="Pass what `async with open_scheduler(store=...)` gives. If a lifespan "
            "opens it later, pass a function, such as `lambda: app.state.scheduler`.",
        )
    if scheduler.store is None:
        raise ConfigError(
            "The app's scheduler has no store.",
            next_action="Open it with open_scheduler(store=...), from agentloop.store.open_store.",
        )
    return scheduler.store


def pending_of(record: "TurnRecord | None") -> Sequence[PendingCall]:
    return record.outcome.pending if record and record.outcome else ()


@attrs.frozen
class ThreadTurns:
    agent: Agent[Any, Any]
    scheduler: SchedulerOrClient
    thread: Thread
    rules: Rules

    @property
    def store(self) -> "Store":
        return store_of(self.scheduler)

    async def latest(self) -> "TurnRecord | None":
        return await self.store.latest_turn(self.thread.conversation_id)

    async def numbered(self, number: int) -> "TurnRecord | None":
        found = await self.store.read_turns(self.thread.conversation_id, after=number - 1, limit=1)
        return found[0] if found else None

    async def start(
        self,
        run: RunInput,
        latest: "TurnRecord | None",
        turn_id: str,
        prompt: list[Content] | None = None,
        message_id: str | None = None,
        replaced: HeldMessage | None = None,
    ) -> "TurnRecord":
        if latest is not None and latest.status in ("queued", "running") and latest.id != turn_id:
            raise thread_busy()
        pending, caller = () if replaced else pending_of(latest), self.thread.caller
        branch = branch_of(latest)
        if replaced or (not latest and await self.store.was_deleted(self.thread.conversation_id)):
            branch = new_branch()
        shown = as_shown(pending, branch)
        answers = {id.removeprefix(branch): x for id, x in read_answers(run, shown).items()}
        if not (answers or message_id):
            raise Refusal(
                400,
                "nothing_to_run",
                "The request has no new user message, and answers nothing that is pending.",
                "End messages with a user message, or answer an open interrupt or client call.",
            )
        await self.rules.check_answers(caller, pending, answers)
        tools = list(run.tools or ())
        if latest is not None:  # a pending call needs its tool, even if the client left it out
            missing = {call.name for call in pending} - {tool.name for tool in tools}
            tools += [tool for tool in tools_of(latest) if tool.name in missing]
        calls = [call.id for call in pending]
        if prompt:  # then only the answered calls go on, with the calls that they are inside
            calls = [x for x in calls if any(y == x or is_nested(y, x) for y in answers)]
        prompts: Prompts | None
        if prompt is not None and message_id:
            prompts, said = await prompts_for_message(self.store, latest, run, prompt, message_id)
        else:
            prompts, said = prompts_for_answers(self.agent, latest, run, pending, answers)
        notes = {
            **said,
            "result_ids": result_ids_of(run, shown),
            "branch": branch,
            "run_id": run.run_id,
            "message_id": message_id,
            "tools": msgspec.to_builtins(tools),
            # The earlier calls whose results this turn's stream will carry.
            "calls": calls,
            # The number of the first turn whose messages an edit dropped.
            "replaces": replaced and replaced.turn.number,
        }
        ours = {"caller_id": caller.id, "thread_id": self.thread.id, "ag_ui": notes}
        require_storable(caller.metadata or {}, ours)
        agent = with_client_tools(self.agent, tools)
        cut = {"keep": replaced.kept} if replaced else {}
        try:
            async with self.rules.room_for(caller, self.scheduler, self.store):
                if answers or replaced:
                    await self._require_no_turn_since(latest, turn_id)
                await self.scheduler.start_turn(
                    agent,
                    prompts,
                    deps=caller.deps,
                    answers=answers,
                    turn_id=turn_id,
                    conversation_id=self.thread.conversation_id,
                    metadata={**(caller.metadata or {}), **ours},
                    **cut,
                )
        except (AgentloopError, Refusal) as error:
            if await self.store.get_turn(turn_id) is None:  # else a copy got there first
                raise
            if isinstance(error, AgentloopError) and error.code == "temporal_unavailable":
                # It is stored as failed, and no worker will log it.
                logger.error("Turn %s could not be queued", turn_id, exc_info=error)
        if (record := await self.store.get_turn(turn_id)) is None:
            raise thread_busy()  # a copy is being committed
        return record

    async def _require_no_turn_since(self, latest: "TurnRecord | None", turn_id: str) -> None:
        """Answers and cuts were meant for the thread as it was read, perhaps long ago."""
        now = await self.latest()
        # A thread that was deleted and begun again may have the same turn ids, on another branch.
        is_same = now and latest and (now.id, branch_of(now)) == (latest.id, branch_of(latest))
        if not (is_same or (now and now.id == turn_id)):
            raise thread_busy()

    async def revive(self, turn_id: str) -> None:
        """Resume the turn if its owner has died."""
        record = await self.store.get_turn(turn_id)
        if record is None or record.status != "interrupted":
            return
        agent = with_client_tools(self.agent, tools_of(record))
        try:
            await self.scheduler.resume_turn(agent, turn_id, deps=self.thread.caller.deps)
        except AgentloopError as error:
            # In each of these cases another request got there first.
            if error.code not in ("conversation_busy", "turn_ended", "duplicate_turn_id"):
                raise
