"""What the app stores with each turn, and reading a thread's turns back."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from ._http import Json

if TYPE_CHECKING:
    from ..store import Store, TurnRecord

T = TypeVar("T")
_BATCH = 100


def notes_of(record: "TurnRecord") -> Json:
    """What the app stored about the request. A turn that other code started has the defaults."""
    defaults: Json = {
        "run_id": record.id,
        "message_id": None,
        "tools": [],
        "calls": [],
        "replaces": None,
        "branch": "",
    }
    return {**defaults, **record.metadata.get("ag_ui", {})}


def ids_sent_in(record: "TurnRecord") -> list[str | None]:
    """The client's ids of the messages that this turn brought."""
    notes = notes_of(record)
    return [notes["message_id"], *notes.get("earlier_ids", ())]


async def pick_from_turns(
    store: "Store", conversation_id: str, numbers: range, pick: Callable[["TurnRecord"], T | None]
) -> list[T]:
    """What `pick` finds in those turns. Their records can be large, so few are held at once."""
    picked: list[T] = []
    for first in numbers[::_BATCH]:
        limit = min(_BATCH, numbers.stop - first)
        records = await store.read_turns(conversation_id, after=first - 1, limit=limit)
        picked += filter(None, map(pick, records))
    return picked
