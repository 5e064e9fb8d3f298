"""Which turn a request means: one that the store already has, a retry, an edit or a new one."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from .._values.errors import GuardError
from .._values.messages import Content
from ._branches import branch_of
from ._callers import Thread, check_id
from ._edits import HeldMessage, find_message
from ._input import RunInput
from ._notes import notes_of
from ._parts import read_parts
from ._shapes import content_of
from ._turns import ThreadTurns

if TYPE_CHECKING:
    from ..store import TurnRecord

_CUT_SHORT = ("failed", "stopped")


async def find_or_start(turns: ThreadTurns, run: RunInput) -> "TurnRecord":
    """Start what the request asks for, unless an earlier copy of it already has."""
    # Read first: a copy that starts after this is then found by its id, not taken for another.
    latest = await turns.latest()
    last, asked, tried = run.last_message, None, None
    if last is not None and last.role == "user":
        prompt = read_parts(last.content)
        message_id = check_id("The message's id", last.id or run.run_id)
        turn_id = turns.thread.message_turn_id(message_id, prompt)
        asked = await turns.store.get_turn(turn_id)
        if latest and notes_of(latest)["message_id"] == message_id:
            tried = latest
        if latest and (turns.rules.allow_edits or latest.status in _CUT_SHORT):
            held = await find_message(turns.store, latest, message_id)
            may_edit = turns.rules.allow_edits and not run.resume
            if may_edit and (
                edit := await _edit(turns, run, latest, prompt, message_id, held, asked)
            ):
                return edit
            if held and is_unchanged(turns.thread, held, prompt):
                asked, tried = held.turn, held.last_turn if held.is_last else None
        if asked is None:
            return await turns.start(run, latest, turn_id, prompt, message_id)
    resumed = sorted(entry.interrupt_id for entry in run.resume or ())
    turn_id = turns.thread.turn_id("run", run.run_id, resumed, last and last.tool_call_id)
    if (same := await turns.store.get_turn(turn_id)) is not None:
        return same
    if asked is None or not set(resumed) <= {
        branch_of(asked) + x for x in notes_of(asked)["calls"]
    }:
        return await turns.start(run, latest, turn_id)
    if resumed or tried is None or tried.status not in _CUT_SHORT:
        return asked
    if run.run_id in (notes_of(asked)["run_id"], notes_of(tried)["run_id"]):
        return asked
    if _was_refused(tried):
        return tried  # a refusal stands, and its prompt may have left the history
    return await turns.start(run, latest, turn_id, None, message_id)  # "try again"


async def _edit(
    turns: ThreadTurns,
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
    turn_id = turns.thread.turn_id("edit", run.run_id, message_id, prompt)
    if first is not None and notes_of(first)["run_id"] == run.run_id:
        return first
    for earlier in turn_id, turns.thread.turn_id("run", run.run_id, [], None):
        if (same := await turns.store.get_turn(earlier)) is not None:
            return same
    if held is None:
        if first is None or _was_refused(first):
            return None
        # An edit dropped it, and the old turn would replay an answer that the thread lacks.
    elif held.is_last and is_unchanged(turns.thread, held, prompt):
        if held.last_turn.outcome is None:
            return held.last_turn
        if held.last_turn.status in _CUT_SHORT:
            return None  # going on keeps what its tools did, where a cut would repeat it
    if held and run.last_message:  # the thread has all that came before it
        run = msgspec.structs.replace(run, messages=[run.last_message])
    return await turns.start(run, latest, turn_id, prompt, message_id, held)


def is_unchanged(thread: Thread, held: HeldMessage, prompt: Sequence[Content]) -> bool:
    """Whether this is the message as a reloaded page has it, or as the client first sent it."""
    notes = notes_of(held.turn)
    return content_of(prompt) == content_of(held.content) or held.turn.id in (
        thread.message_turn_id(notes["message_id"], prompt),
        thread.turn_id("edit", notes["run_id"], notes["message_id"], prompt),
    )


def _was_refused(record: "TurnRecord") -> bool:
    error = record.outcome.error if record.outcome else None
    return error is not None and error.code == GuardError.code
