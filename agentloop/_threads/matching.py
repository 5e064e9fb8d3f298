"""Which turn a request means: one that the store already has, a retry, an edit or a new one."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from .._values.errors import GuardError
from .._values.messages import Content, TextPart, UserMessage, text_of
from ..store import Store, StoredMessage, TurnRecord
from .callers import Thread, check_id
from .records import OUR_ID, branch_of, id_at, ids_sent_in, notes_of, pick_from_turns, read_rows
from .request import Request
from .turns import HeldMessage, ThreadTurns

_CUT_SHORT = ("failed", "stopped")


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
        if latest and notes_of(latest)["message_id"] == message_id:
            tried = latest
        if latest and (turns.rules.allow_edits or latest.status in _CUT_SHORT):
            held = await find_message(turns.store, latest, message_id)
            may_edit = turns.rules.allow_edits and not run.approvals
            if may_edit and (
                edit := await _edit(turns, run, latest, prompt, message_id, held, asked)
            ):
                return edit
            if held and is_unchanged(turns.thread, held, prompt):
                asked, tried = held.turn, held.last_turn if held.is_last else None
        if asked is None:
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
    if _was_refused(tried):
        return tried  # a refusal stands, and its prompt may have left the history
    return await turns.start(run, latest, turn_id, None, message_id)  # "try again"


async def _edit(
    turns: ThreadTurns,
    run: Request,
    latest: TurnRecord,
    prompt: list[Content],
    message_id: str,
    held: HeldMessage | None,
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
    if held is None:
        if first is None or _was_refused(first):
            return None
        # An edit dropped it, and the old turn would replay an answer that the thread lacks.
    elif held.is_last and is_unchanged(turns.thread, held, prompt):
        if held.last_turn.outcome is None:
            return held.last_turn
        if held.last_turn.status in _CUT_SHORT:
            return None  # going on keeps what its tools did, where a cut would repeat it
    if held:  # the thread has all that came before it
        run = attrs.evolve(run, messages=run.messages[-1:], results=())
    return await turns.start(run, latest, turn_id, prompt, message_id, held)


def is_unchanged(thread: Thread, held: HeldMessage, prompt: Sequence[Content]) -> bool:
    """Whether this is the message as a reloaded page has it, or as the client first sent it."""
    notes = notes_of(held.turn)
    return _visible(prompt) == _visible(held.content) or held.turn.id in (
        thread.message_turn_id(notes["message_id"], prompt),
        thread.turn_id("edit", notes["run_id"], notes["message_id"], prompt),
    )


def _was_refused(record: TurnRecord) -> bool:
    error = record.outcome.error if record.outcome else None
    return error is not None and error.code == GuardError.code


def _visible(parts: Sequence[Content]) -> object:
    """What a client is shown of a message, and so can send back."""
    if all(isinstance(part, TextPart) for part in parts):
        return text_of(parts)
    fields = ("text", "data", "media_type", "charset", "name")
    return [(type(part), *(getattr(part, x, None) or None for x in fields)) for part in parts]


class _Turn(NamedTuple):
    id: str
    message_id: str | None  # `None` if it only answered calls
    is_sender: bool


async def find_message(store: Store, latest: TurnRecord, message_id: str) -> HeldMessage | None:
    """The newest user's message that clients know by this id."""

    def summarise(record: TurnRecord) -> _Turn:
        return _Turn(record.id, notes_of(record)["message_id"], message_id in ids_sent_in(record))

    conversation = latest.conversation_id
    turns = await pick_from_turns(store, conversation, range(1, latest.number + 1), summarise)
    senders = {turn.id for turn in turns if turn.is_sender}
    if not (senders or OUR_ID.fullmatch(message_id)):
        return None  # the usual case, for which no message need be read
    found: tuple[StoredMessage, int] | None = None
    # Counted, since positions have gaps where a crash left a call without its result.
    count, kept, is_last = 0, 0, False
    async with contextlib.aclosing(read_rows(store, conversation)) as rows:
        async for row in rows:
            source, count = getattr(row.message, "source", None), count + 1
            if _is_known_as(row, message_id, senders):
                found, is_last = (row, kept), True
            elif source == "prompt":
                is_last = False
            if source != "context":
                kept = count
    if found is None or (turn := await store.get_turn(found[0].turn_id)) is None:
        return None
    (row, kept), last_id = found, turn.id
    own_ids, is_its_own = (message_id, notes_of(turn)["message_id"]), True
    for later in turns[turn.number :]:
        is_its_own = later.message_id in own_ids if later.message_id else is_its_own
        last_id = later.id if is_its_own else last_id
    last_turn = latest if last_id == latest.id else await store.get_turn(last_id)
    assert isinstance(row.message, UserMessage)
    return HeldMessage(row.message.content, kept, turn, last_turn or turn, is_last)


def _is_known_as(row: StoredMessage, message_id: str, senders: set[str]) -> bool:
    message = row.message
    if not (isinstance(message, UserMessage) and message.source in ("prompt", "steer")):
        return False
    if message.client_id:
        return message.client_id == message_id
    # In a store that 0.1 wrote, the id is noted only on the turn.
    is_sent = message.source == "prompt" and row.turn_id in senders
    return is_sent or id_at(row.position) == message_id
