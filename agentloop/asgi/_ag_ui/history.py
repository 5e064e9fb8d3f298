"""A page of a thread's messages, ending exactly where the live turn's stream begins."""

from collections.abc import Iterator, Mapping, Sequence

from ..._threads import records
from ..._threads.errors import failure_of
from ..._threads.records import Json
from ..._threads.turns import ThreadTurns
from ..._values.messages import (
    AssistantMessage,
    Message,
    ReasoningPart,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from ..._values.notices import is_notice
from ..._values.pausing import PendingCall, is_nested
from ...store import Store, StoredMessage, TurnRecord
from .._pages import cursor_after, flaw_of, read_limit, read_position, state_of
from .translator import citations_of, content_of, result_of

_Approved = dict[str, tuple[ToolCall, ToolResultMessage | None]]


async def read_page(turns: ThreadTurns, query: Mapping[str, str]) -> Json:
    limit = read_limit(query, 100)
    store = turns.store
    latest = await turns.latest()
    while True:
        after = read_position(query, standing := await turns.standing(latest))
        rows, following = await _read_rows(turns, after, limit)
        approved, outcomes = await _read_later(turns, rows)
        before, latest = latest, await turns.latest()
        if _phase(before) == _phase(latest):  # else a turn began or ended meanwhile
            break
    if latest is None:
        return {"messages": [], "endings": [], "nextCursor": None, **state_of(None, None)}
    live = latest if latest.outcome is None else None
    streamed_calls = records.notes_of(live)["calls"] if live else ()
    pending = await _resumed_calls(turns, live) if live else records.pending_of(standing)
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
            endings += [x | place for x in await _endings_between(store, latest, previous, author)]
        if row is None or (live and row.turn_id == live.id and _is_streamed(row.message)):
            break
        if row is following:
            next_cursor = cursor_after(rows[-1].position, standing)
        elif getattr(message := row.message, "call_id", None) in streamed_calls:
            continue
        elif isinstance(message, ToolResultMessage) and message.is_background:
            if all(call.id != message.call_id for call in pending):
                outcome = records.outcome_of(message, outcomes.get(row.position))
                messages.append(_result(outcome, records.branch_of(author)))
        else:
            messages += _shown(row, author, pending, approved.get(row.position, {}))
    page = {"messages": messages, "endings": endings, "nextCursor": next_cursor}
    return page | state_of(latest, standing)


async def _read_rows(
    turns: ThreadTurns, after: int, limit: int
) -> tuple[list[StoredMessage], StoredMessage | None]:
    """A page's rows, and the one that follows them."""
    read, conversation = turns.store.read_messages, turns.thread.conversation_id
    if not (
        rows := await read(conversation, after=after, limit=limit, max_bytes=records.PAGE_BYTES)
    ):
        return [], None
    return rows, next(iter(await read(conversation, after=rows[-1].position, limit=1)), None)


async def _read_later(
    turns: ThreadTurns, rows: Sequence[StoredMessage]
) -> tuple[dict[int, _Approved], dict[int, UserMessage]]:
    """What these rows are shown with, though it may be on a later page.

    That is, by position, what was approved in each reply's sub-agents, and each stand-in's outcome.
    """
    store, conversation = turns.store, turns.thread.conversation_id
    approved: dict[int, _Approved] = {}
    outcomes: dict[int, UserMessage] = {}
    unended: dict[str, tuple[int, _Approved]] = {}  # each stand-in's position, and its reply's
    inner: _Approved = {}
    after = step_end = 0

    def note(message: Message, into: _Approved) -> None:
        into |= {call.id: (call, result) for call, result in records.approved_in(message)}

    def note_notice(notice: UserMessage) -> None:
        if notice.call_id in unended:
            position, into = unended[notice.call_id]
            note(notice, into)
            if notice.status:
                outcomes[position] = notice
                del unended[notice.call_id]

    while rows:
        for row in rows:
            if is_notice(message := row.message):
                note_notice(message)
                continue
            if isinstance(message, AssistantMessage):
                inner = approved[row.position] = {}
                step_end = row.position + len(message.calls)
            elif isinstance(message, ToolResultMessage) and message.is_background:
                unended[message.call_id] = row.position, inner
            note(message, inner)
        if (after := rows[-1].position) >= step_end:
            break
        rows = await store.read_messages(
            conversation, after=after, limit=step_end - after, max_bytes=records.PAGE_BYTES
        )
    for notice in await records.read_notices(store, conversation, after, unended):
        note_notice(notice)
    return approved, outcomes


async def _resumed_calls(turns: ThreadTurns, live: TurnRecord) -> Sequence[PendingCall]:
    """The calls that were pending before this turn, and whose results its stream will carry."""
    if not (calls := records.notes_of(live)["calls"]):
        return ()
    earlier = await turns.before(live)
    return [call for call in records.pending_of(earlier) if call.id in calls]


def _phase(record: TurnRecord | None) -> object:
    return record and (record.id, record.started_at, record.outcome is None)


def _is_streamed(message: object) -> bool:
    if isinstance(message, UserMessage):
        return message.source == "steer"
    return isinstance(message, AssistantMessage)


def _shown(
    row: StoredMessage,
    author: TurnRecord | None,
    pending: Sequence[PendingCall],
    approved: _Approved,
) -> Iterator[Json]:
    message, branch = row.message, records.branch_of(author)
    if isinstance(message, ToolResultMessage):
        yield _result(message, branch)
    elif isinstance(message, AssistantMessage):
        yield from _reply(records.id_at(row.position), message, pending, approved, branch)
        to_come = {call.id for call in pending}
        for call, result in approved.values():
            if result and call.id not in to_come:
                yield _result(result, branch)
    elif message.source in ("prompt", "steer"):
        own_id = records.id_of(message, row.position, author)
        yield {"id": own_id, "role": "user", "content": content_of(message.content)}


def _result(message: ToolResultMessage, branch: str) -> Json:
    result = result_of(branch + message.call_id, message.status, message.content)
    if message.status != "ok" and isinstance(result["content"], str):
        result["error"] = result["content"]
    return {"id": records.result_id(branch + message.call_id), **result}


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
    metadata = flaw_of(message.finish_reason)
    if hosted := [{"name": x.name, "arguments": x.arguments} for x in message.hosted_calls]:
        metadata |= {"hostedCalls": hosted}
    if cited := citations_of(message.citations):
        metadata |= {"citations": cited}
    if metadata:
        reply = {"content": message.text, "metadata": metadata}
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


async def _endings_between(
    store: Store, latest: TurnRecord, before: TurnRecord | None, after: TurnRecord | None
) -> list[Json]:
    """The turns that stopped or failed between two messages' authors. `None` is either end."""
    first = before.number if before else 1
    stop = after.number if after else latest.number + 1
    if stop <= first:
        return []

    def summarise(record: TurnRecord) -> tuple[int, int | None, Json | None]:
        # The latest turn may have ended since, but its messages were read while it was live.
        ending = _ending_of(latest if record.id == latest.id else record)
        return record.number, records.replaced_by(record), ending

    turns = [summarise(before)] if before else []
    unread = range(first + len(turns), stop)
    turns += await records.pick_from_turns(store, latest.conversation_id, unread, summarise)
    turns += [summarise(after)] if after else []
    endings: list[Json] = []
    dropped_from = stop  # an edit takes with it the endings of the turns that it replaces
    for number, replaces, ending in reversed(turns):
        if ending and number < dropped_from:
            endings.append(ending)
        dropped_from = min(dropped_from, replaces or stop)
    return endings[::-1]


def _ending_of(record: TurnRecord) -> Json | None:
    if record.outcome is None or record.status not in ("stopped", "failed"):
        return None
    error = failure_of(record.outcome.error) if record.status == "failed" else None
    return {"runId": records.notes_of(record)["run_id"], "status": record.status, "error": error}
