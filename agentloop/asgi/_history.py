"""A page of a thread's messages, ending exactly where the live turn's stream begins."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from .._values.messages import (
    AssistantMessage,
    ReasoningPart,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from .._values.pausing import PendingCall, is_nested
from ._branches import as_shown, branch_of
from ._callers import digest_of
from ._edits import PAGE_BYTES, id_at
from ._endings import endings_between
from ._frames import EventId
from ._http import Json
from ._notes import notes_of
from ._shapes import (
    client_calls_of,
    content_of,
    failure_of,
    flaw_of,
    interrupts_of,
    result_id,
    result_of,
)
from ._subagents import approved_in
from ._threads import cursor_after, read_limit, read_position
from ._turns import ThreadTurns, pending_of

if TYPE_CHECKING:
    from ..store import StoredMessage, TurnRecord

_Approved = dict[str, tuple[ToolCall, ToolResultMessage | None]]


async def read_page(turns: ThreadTurns, query: Mapping[str, str]) -> Json:
    limit = read_limit(query, 100)
    store = turns.store
    latest = await turns.latest()
    while True:
        after = read_position(query, latest)
        rows, following = await _read_rows(turns, after, limit)
        approved = await _read_approved(turns, rows)
        before, latest = latest, await turns.latest()
        if _phase(before) == _phase(latest):  # else a turn began or ended meanwhile
            break
    if latest is None:
        return {"messages": [], "endings": [], "nextCursor": None, **state_of(None)}
    live = latest if latest.outcome is None else None
    streamed_calls = notes_of(live)["calls"] if live else ()
    pending = await _resumed_calls(turns, live) if live else pending_of(latest)
    messages: list[Json] = []
    endings: list[Json] = []
    author: TurnRecord | None = None  # of the row before
    next_cursor = None
    for row in [*rows, following]:
        previous = author
        if row is None or author is None or author.id != row.turn_id:
            author = await store.get_turn(row.turn_id) if row else None
        if previous or not after:  # else they were on the page before
            place = {"afterMessageId": messages[-1]["id"] if messages else None}
            endings += [x | place for x in await endings_between(store, latest, previous, author)]
        if row is None or (live and row.turn_id == live.id and _is_streamed(row.message)):
            break
        if row is following:
            next_cursor = cursor_after(rows[-1].position, latest)
        elif getattr(row.message, "call_id", None) not in streamed_calls:
            messages += _shown(row, author, pending, approved.get(row.position, {}))
    return {"messages": messages, "endings": endings, "nextCursor": next_cursor, **state_of(latest)}


def state_of(latest: "TurnRecord | None") -> Json:
    if latest is None:
        return {"version": None, "turn": None}
    state = [latest.id, latest.started_at, latest.status, latest.is_stopping]
    version = digest_of(state, 16)
    return {"version": version, "turn": _describe(latest)}


async def _read_rows(
    turns: ThreadTurns, after: int, limit: int
) -> tuple[list["StoredMessage"], "StoredMessage | None"]:
    """A page's rows, and the one that follows them."""
    read, conversation = turns.store.read_messages, turns.thread.conversation_id
    if not (rows := await read(conversation, after=after, limit=limit, max_bytes=PAGE_BYTES)):
        return [], None
    return rows, next(iter(await read(conversation, after=rows[-1].position, limit=1)), None)


async def _read_approved(
    turns: ThreadTurns, rows: Sequence["StoredMessage"]
) -> dict[int, _Approved]:
    """By a reply's position, what was approved in its sub-agents. It may be on a later page."""
    approved: dict[int, _Approved] = {}
    inner: _Approved = {}
    step_end = 0
    while rows:
        for row in rows:
            if isinstance(row.message, AssistantMessage):
                inner = approved[row.position] = {}
                step_end = row.position + len(row.message.calls)
            inner |= {call.id: (call, result) for call, result in approved_in(row.message)}
        if (after := rows[-1].position) >= step_end:
            break
        rows = await turns.store.read_messages(
            turns.thread.conversation_id, after=after, limit=step_end - after, max_bytes=PAGE_BYTES
        )
    return approved


async def _resumed_calls(turns: ThreadTurns, live: "TurnRecord") -> Sequence[PendingCall]:
    """The calls that were pending before this turn, and whose results its stream will carry."""
    if not (calls := notes_of(live)["calls"]):
        return ()
    earlier = await turns.numbered(live.number - 1)
    return [call for call in pending_of(earlier) if call.id in calls]


def _phase(record: "TurnRecord | None") -> object:
    return record and (record.id, record.started_at, record.outcome is None)


def _is_streamed(message: object) -> bool:
    if isinstance(message, UserMessage):
        return message.source == "steer"
    return isinstance(message, AssistantMessage)


def _shown(
    row: "StoredMessage",
    author: "TurnRecord | None",
    pending: Sequence[PendingCall],
    approved: _Approved,
) -> Iterator[Json]:
    message, branch = row.message, branch_of(author)
    if isinstance(message, ToolResultMessage):
        yield _result(message, branch)
    elif isinstance(message, AssistantMessage):
        yield from _reply(id_at(row.position), message, pending, approved, branch)
        to_come = {call.id for call in pending}
        for call, result in approved.values():
            if result and call.id not in to_come:
                yield _result(result, branch)
    elif message.source in ("prompt", "steer"):
        # The client's own id, so that sending the message back is not taken for a new one.
        own_id = notes_of(author)["message_id"] if author and message.source == "prompt" else None
        content = content_of(message.content)
        yield {
            "id": message.client_id or own_id or id_at(row.position),
            "role": "user",
            "content": content,
        }


def _result(message: ToolResultMessage, branch: str) -> Json:
    result = result_of(branch + message.call_id, message.status, message.content)
    if message.status != "ok" and isinstance(result["content"], str):
        result["error"] = result["content"]
    return {"id": result_id(branch + message.call_id), **result}


def _reply(
    message_id: str,
    message: AssistantMessage,
    pending: Sequence[PendingCall],
    approved: _Approved,
    branch: str,
) -> Iterator[Json]:
    for index, part in enumerate(message.content):
        if isinstance(part, ReasoningPart) and part.text:
            yield {"id": f"{message_id}-{index}", "role": "reasoning", "content": part.text}
    reply: Json = {"content": message.text} if message.text else {}
    if flaw := flaw_of(message.finish_reason):
        reply = {"content": message.text, "metadata": flaw}
    # Of a sub-agent's history, a client is given only the calls that it approved or is asked about.
    asked = [
        ToolCall(inner.id, inner.name, inner.arguments)
        for inner in pending
        if any(is_nested(inner.id, call.id) for call in message.calls)
    ]
    around = [call for call in asked if any(is_nested(x, call.id) for x in approved)]
    calls: dict[str, tuple[str, str]] = {}
    for call in (*message.calls, *around, *(call for call, _ in approved.values()), *asked):
        calls.setdefault(call.id, (call.name, call.arguments_json))
    if calls:
        reply["toolCalls"] = [
            {
                "id": branch + call_id,
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
            for call_id, (name, arguments) in calls.items()
        ]
    if reply:
        yield {"id": message_id, "role": "assistant", **reply}


def _describe(record: "TurnRecord") -> Json:
    outcome, pending = record.outcome, as_shown(pending_of(record), branch_of(record))
    return {
        "runId": notes_of(record)["run_id"],
        "status": record.status,
        # A queued turn with more than its `TurnStarted` has lost the worker that ran it.
        "isResuming": record.status == "interrupted"
        or (record.status == "queued" and record.last_seq > 1),
        "isStopping": record.is_stopping,
        "interrupts": interrupts_of(pending),
        "pendingToolCallIds": client_calls_of(pending),
        "lastEventId": None if outcome else str(EventId(record.number)),
        "error": failure_of(outcome.error) if outcome and outcome.error else None,
    }
