"""Which turn a request means: one that the store already has, a retry, an edit or a new one."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import attrs

from .._values.errors import GuardError
from .._values.messages import Content, TextPart, UserMessage, text_of
from ..store import Store, StoredMessage, TurnRecord
from .callers import Thread, check_id
from .errors import edits_not_allowed, stale_edit
from .records import (
    OUR_ID,
    branch_of,
    id_at,
    ids_sent_in,
    notes_of,
    pick_from_turns,
    read_rows,
    replaced_by,
)
from .request import Request
from .turns import HeldMessage, ThreadTurns

_CUT_SHORT = ("failed", "stopped")
_ANSWERED = ("completed", "paused")


async def find_or_start(turns: ThreadTurns, run: Request) -> TurnRecord:
    """Start what the request asks for, unless an earlier copy of it already has."""
    # Read first: a copy that starts after this is then found by its id, not taken for another.
    latest = await turns.latest()
    asked, tried = None, None
    if run.messages:
        last = run.messages[-1]
        prompt = last.read()
        message_id = check_id("The message's id", last.id or run.run_id)
        turn_id = turns.thread.message_turn_id(message_id, prompt)
        asked = await turns.store.get_turn(turn_id)
        if latest and not latest.is_undone and notes_of(latest)["message_id"] == message_id:
            tried = latest
        if run.replace and not turns.rules.allow_edits:
            raise edits_not_allowed()
        held = None
        if latest and (turns.rules.allow_edits or latest.status in _CUT_SHORT or run.is_edit):
            held = await _find_message(turns.store, latest, message_id)
        if latest and held:
            is_same = _is_unchanged(turns.thread, held, prompt)
            if turns.rules.allow_edits and not run.approvals:
                if edit := await _edit(turns, run, latest, prompt, message_id, held, asked):
                    return edit
            elif run.is_edit and not (
                is_same and held.is_last and held.last_turn.status not in _ANSWERED
            ):
                raise edits_not_allowed()  # the client has dropped what the store has not
            if is_same:
                asked, tried = held.turn, held.last_turn if held.is_last else None
        if asked is None:
            is_lost = run.is_edit and not (held or tried)
            if is_lost and await turns.store.was_deleted(turns.thread.conversation_id):
                raise stale_edit()
            return await turns.start(run, latest, turn_id, prompt, message_id)
    resumed = sorted(each.call_id for each in run.approvals)
    turn_id = turns.thread.turn_id("run", run.run_id, resumed, run.last_call_id)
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
    if tried.outcome and tried.outcome.error and tried.outcome.error.code == GuardError.code:
        return tried  # a refusal stands, and its prompt may have left the history
    return await turns.start(run, latest, turn_id, None, message_id)  # "try again"


async def _edit(
    turns: ThreadTurns,
    run: Request,
    latest: TurnRecord,
    prompt: list[Content],
    message_id: str,
    held: HeldMessage,
    first: TurnRecord | None,
) -> TurnRecord | None:
    """The turn of an edit or a regeneration, or of a request that came before; else `None`.

    `first` is the turn that this very message started when it was new.
    """
    turn_id = turns.thread.turn_id("edit", run.run_id, message_id, prompt)
    if first is not None and notes_of(first)["run_id"] == run.run_id:
        return first
    for earlier in turn_id, turns.thread.turn_id("run", run.run_id, [], None):
        if (same := await turns.store.get_turn(earlier)) is not None:
            return same
    if held.is_last and not run.replace and _is_unchanged(turns.thread, held, prompt):
        if held.last_turn.outcome is None:
            return held.last_turn
        if held.last_turn.status in _CUT_SHORT:
            return None  # going on keeps what its tools did, where a cut would repeat it
    run = attrs.evolve(run, messages=run.messages[-1:], results=())  # the thread has the rest
    return await turns.start(run, latest, turn_id, prompt, message_id, held)


def _is_unchanged(thread: Thread, held: HeldMessage, prompt: Sequence[Content]) -> bool:
    """Whether this is the message as a reloaded page has it, or as the client first sent it."""
    notes = notes_of(held.turn)
    return _visible(prompt) == _visible(held.content) or held.turn.id in (
        thread.message_turn_id(notes["message_id"], prompt),
        thread.turn_id("edit", notes["run_id"], notes["message_id"], prompt),
    )


def _visible(parts: Sequence[Content]) -> object:
    """What a client is shown of a message, and so can send back."""
    if all(isinstance(part, TextPart) for part in parts):
        return text_of(parts)
    fields = ("text", "data", "media_type", "charset", "name")
    return [(type(part), *(getattr(part, x, None) or None for x in fields)) for part in parts]


class _Turn(NamedTuple):
    """What a turn did about the message that is sought."""

    id: str
    message_id: str | None  # `None` if it only answered calls
    is_undone: bool
    is_sender: bool
    replaces: int | None
    proves_it_was_held: bool


def _summarise(message_id: str, record: TurnRecord) -> _Turn:
    notes, replaces = notes_of(record), replaced_by(record)
    is_sender = not record.is_undone and message_id in ids_sent_in(record)
    ours = OUR_ID.fullmatch(message_id)
    has_dropped = bool(replaces and ours and int(ours[1]) <= notes["last_unnamed"])
    return _Turn(
        record.id,
        notes["message_id"],
        record.is_undone,
        is_sender,
        replaces,
        has_dropped or (is_sender and record.status in _ANSWERED),
    )


async def _find_message(store: Store, latest: TurnRecord, message_id: str) -> HeldMessage | None:
    """The newest user's message that clients know by this id. Refuses one that has been dropped."""
    conversation, numbers = latest.conversation_id, range(1, latest.number + 1)
    turns = await pick_from_turns(store, conversation, numbers, partial(_summarise, message_id))
    senders = {turn.id: number for number, turn in enumerate(turns, 1) if turn.is_sender}
    if len(turns) == latest.number and not (senders or OUR_ID.fullmatch(message_id)):
        return None  # the usual case, for which no message need be read
    found: tuple[StoredMessage, int] | None = None
    # Counted, since positions have gaps where a crash left a call without its result.
    count, kept, last_unnamed, is_last = 0, 0, 0, False
    async with contextlib.aclosing(read_rows(store, conversation)) as rows:
        async for row in rows:
            source, count = getattr(row.message, "source", None), count + 1
            if source in ("prompt", "steer"):
                client_id = getattr(row.message, "client_id", None)
                its_id = client_id or id_at(row.position)
                # In a store that 0.1 wrote, the id is noted only on the turn.
                is_old = source == "prompt" and not client_id and row.turn_id in senders
                if its_id == message_id or is_old:
                    found, is_last = (row, kept), True
                elif source == "prompt":
                    is_last = False
                last_unnamed = last_unnamed if client_id else row.position
            if source != "context":
                kept = count
    if found is None:
        # Otherwise it is new, or a guard kept it out.
        sent = max(senders.values(), default=len(turns))
        was_cut = any(later.replaces and later.replaces <= sent for later in turns[sent:])
        is_deleted = await store.get_turn(latest.id) is None
        if was_cut or is_deleted or any(turn.proves_it_was_held for turn in turns):
            raise stale_edit()
        return None
    row, kept = found
    if (turn := await store.get_turn(row.turn_id)) is None:
        raise stale_edit()
    own_ids, is_its_own, last_id = (message_id, notes_of(turn)["message_id"]), True, turn.id
    for later in turns[turn.number :]:
        if not later.is_undone:
            is_its_own = later.message_id in own_ids if later.message_id else is_its_own
            last_id = later.id if is_its_own else last_id
    last_turn = latest if last_id == latest.id else await store.get_turn(last_id)
    assert isinstance(row.message, UserMessage)
    return HeldMessage(row.message.content, kept, turn, last_turn or turn, is_last, last_unnamed)
