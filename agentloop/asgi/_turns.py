"""Which turn a request means: a new one, or one that the store already has."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Protocol

import attrs
import msgspec

from .._tools.definition import client_tool
from .._turn.agent import Agent, team_of
from .._values.errors import AgentloopError, ConfigError, GuardError
from .._values.log import logger
from .._values.messages import Content, Prompts
from .._values.pausing import PendingCall, is_nested
from ._callers import Thread, check_id
from ._edits import HeldMessage, find_message
from ._http import Json, Refusal
from ._input import (
    ClientTool,
    RunInput,
    read_answers,
    read_content,
    require_storable,
    result_ids_of,
)
from ._notes import notes_of
from ._prompts import prompts_for_answers, prompts_for_message
from ._rules import Rules

if TYPE_CHECKING:
    from ..store import Store, TurnRecord


class Turns(Protocol):
    """All that the app needs of a scheduler."""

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


def store_of(scheduler: Turns) -> "Store":
    if scheduler.store is None:
        raise ConfigError(
            "The app's scheduler has no store.",
            next_action="Open it with open_scheduler(store=...), from agentloop.store.open_store.",
        )
    return scheduler.store


def pending_of(record: "TurnRecord | None") -> Sequence[PendingCall]:
    return record.outcome.pending if record and record.outcome else ()


def _tools_of(record: "TurnRecord") -> list[ClientTool]:
    return msgspec.convert(notes_of(record)["tools"], list[ClientTool])


def thread_busy() -> Refusal:
    return Refusal(
        409,
        "thread_busy",
        "This thread already has a running or queued turn.",
        "Follow it at threads/{threadId}/events, or stop it, and then send this again.",
    )


@attrs.frozen
class ThreadTurns:
    agent: Agent[Any, Any]
    scheduler: Turns
    thread: Thread
    rules: Rules

    @property
    def store(self) -> "Store":
        return store_of(self.scheduler)

    async def latest(self) -> "TurnRecord | None":
        return await self.store.latest_turn(self.thread.conversation_id)

    async def find_or_start(self, run: RunInput) -> "TurnRecord":
        """Start what the request asks for, unless an earlier copy of it already has."""
        # Read first: a copy that starts after this is then found by its id, not taken for another.
        latest = await self.latest()
        last, asked, held = run.last_message, None, None
        if last is not None and last.role == "user":
            prompt = read_content(last)
            message_id = check_id("The message's id", last.id or run.run_id)
            turn_id = self.thread.turn_id("message", message_id, prompt)
            asked = await self.store.get_turn(turn_id)
            if self.rules.allow_edits and latest is not None:
                held = await find_message(self.store, latest, message_id)
                edit = (
                    None
                    if run.resume
                    else await self._edit(run, latest, prompt, message_id, held, asked)
                )
                if edit is not None:
                    return edit
                if held and self._was_sent_as(held.turn, prompt):
                    asked = held.turn
            if asked is None:
                return await self._start(run, latest, turn_id, prompt, message_id)
        resumed = sorted(entry.interrupt_id for entry in run.resume or ())
        turn_id = self.thread.turn_id("run", run.run_id, resumed, last and last.tool_call_id)
        if (same := await self.store.get_turn(turn_id)) is not None:
            return same
        if asked is None or not set(resumed) <= set(notes_of(asked)["calls"]):
            return await self._start(run, latest, turn_id)
        if (
            latest is not None
            and latest.status in ("failed", "stopped")
            and (notes_of(latest)["message_id"] == message_id or (held and held.is_last))
            and notes_of(latest)["run_id"] != run.run_id
            and not resumed
        ):
            if (error := latest.outcome and latest.outcome.error) and error.code == GuardError.code:
                return latest  # a refusal stands, and its prompt may have left the history
            return await self._start(run, latest, turn_id, None, message_id)  # "try again"
        return asked

    async def _edit(
        self,
        run: RunInput,
        latest: "TurnRecord",
        prompt: list[Content],
        message_id: str,
        held: HeldMessage | None,
        first: "TurnRecord | None",
    ) -> "TurnRecord | None":
        """The turn of an edit or a regeneration, or of a request that came before; else `None`.

        `first` is the turn that this very message started when it was new.
        """
        turn_id = self.thread.turn_id("edit", run.run_id, message_id, prompt)
        if first is not None and notes_of(first)["run_id"] == run.run_id:
            return first
        for earlier in turn_id, self.thread.turn_id("run", run.run_id, [], None):
            if (same := await self.store.get_turn(earlier)) is not None:
                return same
        if held is None:
            error = first and first.outcome and first.outcome.error
            if first is None or (error and error.code == GuardError.code):
                return None
            # An edit dropped it, and the old turn would replay an answer that the thread lacks.
        elif held.is_last and self._was_sent_as(held.turn, prompt):
            if latest.outcome is None:
                return latest
            if latest.status in ("failed", "stopped"):
                return None  # going on keeps what its tools did, where a cut would repeat it
        if held and run.last_message:  # the thread has all that came before it
            run = msgspec.structs.replace(run, messages=[run.last_message])
        return await self._start(run, latest, turn_id, prompt, message_id, held)

    def _was_sent_as(self, record: "TurnRecord", prompt: object) -> bool:
        """Judged by the turn's id, since that was made from the prompt as the client sent it."""
        notes = notes_of(record)
        return record.id in (
            self.thread.turn_id("message", notes["message_id"], prompt),
            self.thread.turn_id("edit", notes["run_id"], notes["message_id"], prompt),
        )

    async def _start(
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
        answers = read_answers(run, pending)
        if not (answers or message_id):
            raise Refusal(
                400,
                "nothing_to_run",
                "The request has no new user message, and answers nothing that is pending.",
                "End messages with a user message, or answer an open interrupt or client call.",
            )
        if answers and self.rules.may_answer:
            await self.rules.check_answers(caller, pending, answers)
            # That may take long, and what was allowed must not go to a later turn's call.
            now = await self.latest()
            if now is None or latest is None or now.id not in (latest.id, turn_id):
                raise thread_busy()
        tools = list(run.tools or ())
        if latest is not None:  # a pending call needs its tool, even if the client left it out
            missing = {call.name for call in pending} - {tool.name for tool in tools}
            tools += [tool for tool in _tools_of(latest) if tool.name in missing]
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
            "result_ids": result_ids_of(run, pending),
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
        agent = self._agent_with(tools)
        cut = {"keep": replaced.kept} if replaced else {}
        try:
            async with self.rules.room_for(caller, self.scheduler, self.store):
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

    def _agent_with(self, tools: Sequence[ClientTool]) -> Agent[Any, Any]:
        if not tools:
            return self.agent
        made = {tool.name: tool for tool in self.agent.tools}
        # With those that the library adds, and those of each agent that a handoff can reach.
        taken = {name for plan in team_of(self.agent).plans for name in plan.tools}
        for each in tools:
            is_taken = each.name in made or each.name in taken
            problem = "has the name of another tool" if is_taken else ""
            try:
                made[each.name] = client_tool(
                    each.name, description=each.description or "", schema=each.parameters or None
                )
            except ConfigError:
                problem = "has an invalid name or schema"
            if problem:
                raise Refusal(
                    400,
                    "invalid_tool",
                    f"The client's tool {each.name[:100]!r} {problem}.",
                    "Give it a name of its own (up to 64 letters, digits, _ or -), and an "
                    "object's JSON Schema as parameters.",
                )
        return self.agent.replace(tools=list(made.values()))

    async def revive(self, turn_id: str) -> None:
        """Resume the turn if its owner has died."""
        record = await self.store.get_turn(turn_id)
        if record is None or record.status != "interrupted":
            return
        agent = self._agent_with(_tools_of(record))
        try:
            await self.scheduler.resume_turn(agent, turn_id, deps=self.thread.caller.deps)
        except AgentloopError as error:
            # In each of these cases another request got there first.
            if error.code not in ("conversation_busy", "turn_ended", "duplicate_turn_id"):
                raise

    async def stop(self, turn_id: str, reason: str) -> bool:
        return await self.store.request_stop(turn_id, reason)
