"""Which turns were stopped or failed between two of a thread's messages."""

from typing import TYPE_CHECKING

from ._http import Json
from ._notes import notes_of, pick_from_turns
from ._shapes import failure_of

if TYPE_CHECKING:
    from ..store import Store, TurnRecord


async def endings_between(
    store: "Store", latest: "TurnRecord", before: "TurnRecord | None", after: "TurnRecord | None"
) -> list[Json]:
    """`before` and `after` wrote the two messages. `None` is the thread's start, or its end."""
    first = before.number if before else 1
    stop = after.number if after else latest.number + 1
    if stop <= first:
        return []

    def summarise(record: "TurnRecord") -> tuple[int, int | None, Json | None]:
        # The latest turn may have ended since, but its messages were read while it was live.
        ending = _ending_of(latest if record.id == latest.id else record)
        return record.number, notes_of(record)["replaces"], ending

    turns = [summarise(before)] if before else []
    unread = range(first + len(turns), stop)
    turns += await pick_from_turns(store, latest.conversation_id, unread, summarise)
    turns += [summarise(after)] if after else []
    endings: list[Json] = []
    dropped_from = stop  # an edit takes with it the endings of the turns that it replaces
    for number, replaces, ending in reversed(turns):
        if ending and number < dropped_from:
            endings.append(ending)
        dropped_from = min(dropped_from, replaces or stop)
    return endings[::-1]


def _ending_of(record: "TurnRecord") -> Json | None:
    if record.outcome is None or record.status not in ("stopped", "failed"):
        return None
    error = failure_of(record.outcome.error) if record.status == "failed" else None
    return {"runId": notes_of(record)["run_id"], "status": record.status, "error": error}
