"""Starting and reviving the turns of one thread."""

import itertools
import secrets
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol

import attrs
import msgspec

from .._tools.tools import subagent_of
from .._turn.agent import Agent, team_of
from .._values import json
from .._values.errors import AgentloopError, ConfigError
from .._values.log import TurnIds, logger, logging_about
from .._values.messages import Content, Prompts, TextPart, UserMessage
from .._values.pausing import Answer, PendingCall, is_nested
from ..store import Store, TurnRecord
from ..store._following import Follower
from ..store._store import recorder_of
from .callers import Thread, check_id, digest_of
from .errors import Invalid, Refusal, TooLarge, thread_busy
from .records import (
    OUR_ID,
    Json,
    as_shown,
    branch_of,
    ids_sent_in,
    notes_of,
    pending_of,
    pick_from_turns,
    result_id,
)
from .request import (
    MAX_NEW_MESSAGES,
    ClientContext,
    Request,
    require_storable,
    tools_of,
    with_client_tools,
)
from .rules import Rules

_HEADING = "[Context from the user's application, as it is now. The user did not type this.]"


class HeldMessage(NamedTuple):
    """A user's message that is still in its thread.

    Attributes:
        kept: How many messages come before it, and before the context that was sent with it.
        turn: The turn that wrote it.
        last_turn: The last that worked on its reply. A prompt that a guard refused, or that an
            edit dropped, may have had turns since.
        is_last: No prompt follows it.
        last_unnamed: The position of the last user's message with no client's id, or 0.
    """

    content: Sequence[Content]
    kept: int
    turn: TurnRecord
    last_turn: TurnRecord
    is_last: bool
    last_unnamed: int


class SchedulerOrClient(Protocol):
    """All that a thread needs of a `Scheduler`, or of a Temporal `Client`."""

    @property
    def store(self) -> Store | None: ...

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
        keep: int | None,
        after_turn: str | None,
    ) -> object: ...

    async def resume_turn(
        self, agent: Agent[Any, Any], turn_id: str, /, *, deps: Any
    ) -> object: ...


def store_of(scheduler: SchedulerOrClient) -> Store:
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


@attrs.frozen
class ThreadTurns:
    agent: Agent[Any, Any]
    scheduler: SchedulerOrClient
    thread: Thread
    rules: Rules

    @property
    def store(self) -> Store:
        return store_of(self.scheduler)

    def one_at_a_time(self) -> AbstractAsyncContextManager[None]:
        """Hold this around `find_or_start`, so that a copy of a request finds the first's turn."""
        return self.rules.lock_for("thread", self.thread.conversation_id)

    async def latest(self) -> TurnRecord | None:
        return await self.store.latest_turn(self.thread.conversation_id)

    async def numbered(self, number: int) -> TurnRecord | None:
        found = await self.store.read_turns(self.thread.conversation_id, after=number - 1, limit=1)
        return found[0] if found else None

    async def standing(self, record: TurnRecord | None) -> TurnRecord | None:
        """The turn whose pause and branch still hold. An edit that was undone changed neither."""
        while record and record.is_undone:
            record = await self.numbered(record.number - 1)
        return record

    async def before(self, record: TurnRecord) -> TurnRecord | None:
        if record.number == 1:
            return None
        return await self.standing(await self.numbered(record.number - 1))

    async def start(
        self,
        run: Request,
        latest: TurnRecord | None,
        turn_id: str,
        prompt: list[Content] | None = None,
        message_id: str | None = None,
        replaced: HeldMessage | None = None,
    ) -> TurnRecord:
        if latest is not None and latest.status in ("queued", "running") and latest.id != turn_id:
            raise thread_busy()
        seen, latest = latest, await self.standing(latest)
        pending, caller = () if replaced else pending_of(latest), self.thread.caller
        branch = branch_of(latest)
        if replaced or (not latest and await self.store.was_deleted(self.thread.conversation_id)):
            branch = f"{secrets.token_hex(6)}-"
        shown = as_shown(pending, branch)
        answers = {id.removeprefix(branch): x for id, x in run.answers_for(shown).items()}
        if not (answers or message_id):
            raise Invalid(
                "nothing_to_run",
                "The request has no new user message, and answers nothing that is pending.",
                "End messages with a user message, or answer an open interrupt or client call.",
            )
        await self.rules.check_answers(caller, pending, answers)
        tools = list(run.tools)
        if latest is not None:  # a pending call needs its tool, even if the client left it out
            missing = {call.name for call in pending} - {tool.name for tool in tools}
            tools += [tool for tool in tools_of(latest) if tool.name in missing]
        calls = [call.id for call in pending]
        if prompt:  # then only the answered calls go on, with the calls that they are inside
            calls = [x for x in calls if any(y == x or is_nested(y, x) for y in answers)]
        base = await self.before(replaced.turn) if replaced else latest
        old = notes_of(base) if base else {}
        sees_state = old.get("sees_state", old.get("state") is not None)
        # Silence would leave the model with the last state that it was shown.
        told = attrs.evolve(run, state={}) if sees_state and run.state is None else run
        prompts: Prompts | None
        if prompt is not None and message_id:
            prompts, said = await _prompts_for_message(self.store, latest, told, prompt, message_id)
        else:
            prompts, said = _prompts_for_answers(self.agent, latest, told, pending, answers)
        results = run.results_for(shown)
        notes = {
            **said,
            "result_ids": {id: x.message_id[:256] or result_id(id) for id, x in results.items()},
            "branch": branch,
            "run_id": run.run_id,
            "message_id": message_id,
            "tools": msgspec.to_builtins(tools),
            # The earlier calls whose results this turn's stream will carry.
            "calls": calls,
            "replaces": replaced and replaced.turn.number,
        }
        if replaced:  # so that imported messages, which no turn names, are known to be dropped
            notes["last_unnamed"] = replaced.last_unnamed
        if run.state is not None:
            notes["state"] = run.state
        if told.state is not None:
            notes["sees_state"] = run.state is not None if prompts else sees_state
        ours = {"caller_id": caller.id, "thread_id": self.thread.id, "ag_ui": notes}
        require_storable(caller.metadata or {}, ours)
        agent = with_client_tools(self.agent, tools)
        after = seen if answers or replaced else None
        try:
            async with self.rules.room_for(caller, self.scheduler, self.store):
                # A thread that was deleted and begun again has the same ids, on another branch.
                if after and branch_of(await self.store.get_turn(after.id)) != branch_of(after):
                    raise thread_busy()
                await self.scheduler.start_turn(
                    agent,
                    prompts,
                    deps=caller.deps,
                    answers=answers,
                    turn_id=turn_id,
                    conversation_id=self.thread.conversation_id,
                    metadata={**(caller.metadata or {}), **ours},
                    keep=replaced.kept if replaced else None,
                    after_turn=seen.id if seen else None,  # all of the above was judged by it
                )
        except (AgentloopError, Refusal) as error:
            if await self.store.get_turn(turn_id) is None:  # else a copy got there first
                raise
            if isinstance(error, AgentloopError) and error.code == "temporal_unavailable":
                # It is stored as failed, and no worker will log it.
                with logging_about(TurnIds(turn_id, self.thread.conversation_id)):
                    logger.error("Turn %s could not be queued", turn_id, exc_info=error)
        if (record := await self.store.get_turn(turn_id)) is None:
            raise thread_busy()  # a copy is being committed
        return record

    async def follow(self, turn_id: str) -> Follower:
        """From its start. It gives deltas before they are stored, so their `seq` may come again."""
        follower = recorder_of(self.store).follow_eagerly(turn_id)
        await follower.fetch()
        return follower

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


async def _prompts_for_message(
    store: Store, latest: TurnRecord | None, run: Request, said: Sequence[Content], id: str
) -> tuple[Prompts, Json]:
    """What a turn starts with when the user has spoken, and what to note of it."""
    earlier = await _said_before_last(store, latest, run)
    messages = (*_context_of(run), *earlier, UserMessage(said, client_id=id))
    earlier_ids = [message.client_id for message in earlier]
    return Prompts(messages), {"earlier_ids": earlier_ids, "context": _context_digest(run)}


def _prompts_for_answers(
    agent: Agent[Any, Any],
    latest: TurnRecord | None,
    run: Request,
    pending: Sequence[PendingCall],
    answers: Mapping[str, Answer],
) -> tuple[Prompts | None, Json]:
    """The context, if it has changed since the thread paused or failed, and what to note of it."""
    held = notes_of(latest).get("context") if latest else None
    tools = [x.current().tools.get(call.name) for x in team_of(agent).plans for call in pending]
    # A message would abandon a call that is still open, and take a turn past a final tool.
    is_in_the_way = any(call.id not in answers for call in pending) or any(
        tool and (tool.final or subagent_of(tool)) for tool in tools
    )
    if is_in_the_way or (digest := _context_digest(run)) in (None, held):
        return None, {"context": held}
    return Prompts(_context_of(run)), {"context": digest}


def _entries_of(run: Request) -> Sequence[ClientContext]:
    return run.context if run.state is None else [*run.context, ClientContext("State", run.state)]


def _context_digest(run: Request) -> str | None:
    return digest_of(entries, 16) if (entries := _entries_of(run)) else None


def _context_of(run: Request) -> tuple[UserMessage, ...]:
    """In the user's role, since a client's words must not have the authority of instructions."""
    lines = [
        f"{x.description}: {x.value if isinstance(x.value, str) else json.dumps(x.value).decode()}"
        for x in _entries_of(run)
    ]
    return (UserMessage("\n".join([_HEADING, *lines]), source="context"),) if lines else ()


async def _said_before_last(
    store: Store, latest: TurnRecord | None, run: Request
) -> list[UserMessage]:
    """The user's messages straight before the last, back to one that the thread has seen.

    One that it has seen may have no reply because its turn failed, or a guard refused it.
    """
    last, *earlier = reversed(run.messages)
    seen: set[str | None] = {"", last.id}  # without an id, a new message looks like an old one
    if earlier and latest:
        numbers = range(1, latest.number + 1)
        seen.update(*await pick_from_turns(store, latest.conversation_id, numbers, ids_sent_in))
    new = list(itertools.takewhile(lambda x: not (x.id in seen or OUR_ID.fullmatch(x.id)), earlier))
    if len(new) >= MAX_NEW_MESSAGES:
        problem = f"The request has over {MAX_NEW_MESSAGES} new user messages."
        raise TooLarge("too_many_messages", problem, "Join them, or send fewer at once.")
    messages = [
        UserMessage(each.read(), client_id=check_id("A message's id", each.id))
        for each in reversed(new)
    ]
    return [
        message
        for message in messages
        if any(not isinstance(part, TextPart) or part.text.strip() for part in message.content)
    ]
