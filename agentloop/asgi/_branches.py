"""The ids by which clients know calls, so that an answer reaches only the call that was shown.

A call's own id is unique only in the history that is left. After an edit, or in a thread that was
deleted and begun again, the model may use it for another call while a stale page still shows the
first. So each of those starts a branch, whose random name goes before the ids that clients see.
A thread's first branch has no name.
"""

import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from .._values.pausing import PendingCall
from ._notes import notes_of

if TYPE_CHECKING:
    from ..store import TurnRecord


def new_branch() -> str:
    return f"{secrets.token_hex(6)}-"


def branch_of(record: "TurnRecord | None") -> str:
    return str(notes_of(record)["branch"]) if record else ""


def as_shown(pending: Sequence[PendingCall], branch: str) -> list[PendingCall]:
    return [attrs.evolve(call, id=branch + call.id) for call in pending]
