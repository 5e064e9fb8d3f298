"""The JSON that is the same in every protocol: lists of threads, cursors, and a turn's state."""

import re
from collections.abc import Mapping, Sequence

from .._threads.callers import Caller, digest_of, prefix_of
from .._threads.errors import Conflict, Refusal, failure_of, invalid_request
from .._threads.records import Json, as_shown, branch_of, notes_of, pending_of
from .._values.errors import ConfigError
from .._values.pausing import PendingCall
from .._values.usage import Usage
from ..store import Store, TurnRecord
from ._streaming import EventId

_MAX_LIMIT = 1000
_APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "arguments": {"type": "object"},
        "reason": {"type": "string"},
    },
    "required": ["approved"],
    "additionalProperties": False,
}


def _invalid_page() -> Refusal:
    return invalid_request(
        "cursor or limit is not valid.",
        "Set cursor to the last page's nextCursor, and limit to a whole number above 0.",
    )


def read_limit(query: Mapping[str, str], default: int) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,14}", limit := query.get("limit", str(default))):
        raise _invalid_page()
    return min(int(limit), _MAX_LIMIT)


def cursor_after(position: int, latest: TurnRecord | None) -> str:
    """The cursor of a page of messages. It holds only until an edit or a deletion."""
    return f"{branch_of(latest)}{position}"


def read_position(query: Mapping[str, str], latest: TurnRecord | None) -> int:
    cursor = query.get("cursor", "0")
    if not (found := re.fullmatch(r"(?:[0-9a-f]{12}-)?([0-9]{1,15})", cursor)):
        raise _invalid_page()
    if (position := int(found[1])) and (latest is None or cursor != cursor_after(position, latest)):
        raise Conflict(
            "thread_changed",
            "The thread has been edited or deleted since the page before this one.",
            "Discard the pages that you have, and read again with no cursor.",
        )
    return position


async def list_threads(store: Store, caller: Caller, query: Mapping[str, str]) -> Json:
    prefix, limit = prefix_of(caller), read_limit(query, 50)
    try:
        # One more than is shown, to know whether there is a next page.
        found = await store.list_conversations(
            prefix=prefix, before=query.get("cursor"), limit=limit + 1
        )
    except ConfigError:
        raise _invalid_page() from None
    return {
        "threads": [
            {
                "threadId": each.id.removeprefix(prefix),
                "title": each.title,
                "updatedAt": each.updated_at,
            }
            for each in found[:limit]
        ],
        "nextCursor": found[limit - 1].cursor if len(found) > limit else None,
    }


def state_of(latest: TurnRecord | None, standing: TurnRecord | None) -> Json:
    if latest is None:
        return {"version": None, "turn": None}
    state = [latest.id, latest.started_at, latest.status, latest.is_stopping]
    return {"version": digest_of(state, 16), "turn": _describe(latest, standing)}


def _describe(record: TurnRecord, standing: TurnRecord | None) -> Json:
    outcome, pending = record.outcome, as_shown(pending_of(standing), branch_of(standing))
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


def flaw_of(finish_reason: str) -> Json:
    """A reply's metadata, if the model's output limit or its provider ended it."""
    return {"finishReason": finish_reason} if finish_reason in ("length", "refusal") else {}


def interrupts_of(pending: Sequence[PendingCall]) -> list[Json]:
    return [
        {
            "id": call.id,
            "reason": "tool_call",
            "message": f"Allow {call.name} to run?",
            "toolCallId": call.id,
            "responseSchema": _APPROVAL_SCHEMA,
            "metadata": {"name": call.name, "arguments": call.arguments},
        }
        for call in pending
        if call.kind == "approval"
    ]


def client_calls_of(pending: Sequence[PendingCall]) -> list[str]:
    return [call.id for call in pending if call.kind == "client"]


def usage_of(usage: Usage) -> Json:
    """One total for all models, whose names are not a client's business."""
    return {
        "inputTokens": usage.input_tokens,
        "outputTokens": usage.output_tokens,
        "totalTokens": usage.total_tokens,
        "cachedInputTokens": usage.cache_read_tokens,
        "cacheWriteInputTokens": usage.cache_write_tokens,
        "reasoningTokens": usage.reasoning_tokens,
    }


def caveat_of(usage: Usage) -> Json:
    """For metadata, since AG-UI's client drops an unknown field of the usage itself."""
    return {"usageIsEstimate": True} if usage.is_estimate else {}
