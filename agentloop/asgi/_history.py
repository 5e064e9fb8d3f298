"""A page of a thread's messages, ending exactly where the live turn's stream begins."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from .._values import json
from .._values.messages import AssistantMessage, ReasoningPart, ToolResultMessage, UserMessage
from .._values.pausing import PendingCall, is_nested
from ._frames import EventId
from ._http import Json, Refusal
from ._shapes import client_calls_of, content_of, failure_of, interrupts_of, result_id, result_of
from ._turns import ThreadTurns, notes_of, pending_of

if TYPE_CHECKING:
    from ..store import StoredMessage, TurnRecord

_MAX_LIMIT = 1000


async def read_page(turns: ThreadTurns, query: Mapping[str, str]) -> Json:
    cursor, limit = query.get("cursor", "0"), query.get("limit", "100")
    if not (re.fullmatch(r"[0-9]{1,15}", cursor) and re.fullmatch(r"[1-9][0-9]{0,14}", limit)):
        raise Refusal(
            400,
            "invalid_request",
            "cursor or limit is not valid.",
            "Set cursor to the last page's nextCursor, and limit to a whole number above 0.",
        )
    store, conversation = turns.store, turns.thread.conversation_id
    latest = await turns.latest()
    while True:
        size = min(int(limit), _MAX_LIMIT)
        rows = await store.read_messages(conversation, after=int(cursor), limit=size)
        has_more = bool(
            rows and await store.read_messages(conversation, after=rows[-1].position, limit=1)
        )
        before, latest = latest, await turns.latest()
        if _phase(before) == _phase(latest):  # else a turn began or ended meanwhile
            break
    live = latest if latest and latest.outcome is None else None
    streamed_calls = notes_of(live)["calls"] if live else ()
    pending = await _resumed_calls(turns, live) if live else pending_of(latest)
    messages: list[Json] = []
    for row in rows:
        message = row.message
        if live and row.turn_id == live.id and _is_streamed(message):
            has_more = False
            break
        if isinstance(message, ToolResultMessage):
            if message.call_id not in streamed_calls:
                messages.append(_result(message))
        elif isinstance(message, AssistantMessage):
            messages += _reply(f"message-{row.position}", message, pending)
        elif message.source in ("prompt", "steer"):
            message_id = message.client_id or await _user_message_id(turns, row, message)
            messages.append(
                {"id": message_id, "role": "user", "content": content_of(message.content)}
            )
    return {
        "messages": messages,
        "nextCursor": str(rows[-1].position) if has_more else None,
        "turn": latest and _describe(latest),
    }


async def _resumed_calls(turns: ThreadTurns, live: "TurnRecord") -> Sequence[PendingCall]:
    """The calls that were pending before this turn, and whose results its stream will carry."""
    if not (calls := notes_of(live)["calls"]):
        return ()
    conversation = turns.thread.conversation_id
    earlier = await turns.store.read_turns(conversation, after=live.number - 2, limit=1)
    return [call for record in earlier for call in pending_of(record) if call.id in calls]


def _phase(record: "TurnRecord | None") -> object:
    return record and (record.id, record.outcome is None)


def _is_streamed(message: object) -> bool:
    if isinstance(message, UserMessage):
        return message.source == "steer"
    return isinstance(message, AssistantMessage)


async def _user_message_id(turns: ThreadTurns, row: "StoredMessage", message: UserMessage) -> str:
    """The client's own id, so that sending the message back is not taken for a new one."""
    record = await turns.store.get_turn(row.turn_id) if message.source == "prompt" else None
    return (notes_of(record)["message_id"] if record else None) or f"message-{row.position}"


def _result(message: ToolResultMessage) -> Json:
    result = result_of(message.call_id, message.status, message.content)
    if message.status != "ok" and isinstance(result["content"], str):
        result["error"] = result["content"]
    return {"id": result_id(message.call_id), **result}


def _reply(
    message_id: str, message: AssistantMessage, pending: Sequence[PendingCall]
) -> Iterator[Json]:
    for index, part in enumerate(message.content):
        if isinstance(part, ReasoningPart) and part.text:
            yield {"id": f"{message_id}-{index}", "role": "reasoning", "content": part.text}
    reply: Json = {"content": message.text} if message.text else {}
    calls = {call.id: (call.name, call.arguments_json) for call in message.calls}
    for inner in pending:  # all that a client is given of a paused sub-agent's history
        if any(is_nested(inner.id, call.id) for call in message.calls):
            calls.setdefault(inner.id, (inner.name, json.dumps(inner.arguments).decode()))
    if calls:
        reply["toolCalls"] = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for call_id, (name, arguments) in calls.items()
        ]
    if reply:
        yield {"id": message_id, "role": "assistant", **reply}


def _describe(record: "TurnRecord") -> Json:
    outcome = record.outcome
    return {
        "runId": notes_of(record)["run_id"],
        "status": record.status,
        "interrupts": interrupts_of(pending_of(record)),
        "pendingToolCallIds": client_calls_of(pending_of(record)),
        "lastEventId": None if outcome else str(EventId(record.number)),
        "error": failure_of(outcome.error) if outcome and outcome.error else None,
    }
