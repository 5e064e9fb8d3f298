"""Storing a history that no turn ran. Each prompt gets a made-up turn, as readers expect one."""

import os
from collections.abc import Callable, Iterator, Sequence

from .._values import json
from .._values.errors import StoreError
from .._values.events import TurnFinished
from .._values.history import find_open_calls, interrupted, unfinished, without_subagents
from .._values.messages import AssistantMessage, Message, UserMessage
from .._values.serial import dump_event, dump_messages
from ._database import Connection
from ._listing import title_among
from ._ownership import cut_off_paused
from ._reads import revision_of


def _closed(messages: list[Message]) -> list[Message]:
    """With a result for each open call. Only one that awaited approval is sure not to have run."""
    if open_calls := {id(call) for call in find_open_calls(messages)}:
        at, reply = [x for x in enumerate(messages) if isinstance(x[1], AssistantMessage)][-1]
        assert isinstance(reply, AssistantMessage)
        messages[at] = without_subagents(reply)
        for place, call in enumerate(reply.calls, at + 1):
            if id(call) in open_calls:
                has_waited = call.approval == "asked" or call.subagent_history is not None
                messages.insert(place, (unfinished if has_waited else interrupted)(call))
    return messages + cut_off_paused(messages)


def _exchanges(messages: Sequence[Message]) -> Iterator[range]:
    """Each begins at a prompt, or at the context just before one."""
    start = before_context = 0
    for index, message in enumerate(messages):
        source = message.source if isinstance(message, UserMessage) else None
        if source == "prompt" and before_context > start:
            yield range(start, start := before_context)
        if source != "context":
            before_context = index + 1
    yield range(start, len(messages))


def prepare_import(
    id: str, messages: list[Message], updated_at: float | None
) -> Callable[[Connection], None]:
    """Check and encode the history, and give the job that writes it."""
    messages, revision = _closed(messages), os.urandom(12).hex()
    turns, rows = [], []
    for number, indexes in enumerate(_exchanges(messages), 1):
        turn_id = f"turn_{os.urandom(12).hex()}"
        rows += [(id, i + 1, turn_id, dump_messages([messages[i]])) for i in indexes]
        # The web app finds a message to edit by its turn's notes.
        sent = [x for i in indexes if (x := getattr(messages[i], "client_id", None))]
        metadata = json.dumps({"ag_ui": {"earlier_ids": sent}} if sent else {}).decode()
        outcome = dump_event(TurnFinished(turn_id=turn_id, seq=1, status="completed"))
        turns.append((turn_id, id, number, metadata, outcome))

    def write(db: Connection) -> None:
        if revision_of(db, id) == revision:  # a repeat, after a commit whose answer was lost
            return
        claim = "INSERT INTO agentloop_conversations VALUES (?, ?) ON CONFLICT DO NOTHING"
        db.execute(claim, [id, revision])
        if revision_of(db, id) != revision:
            raise StoreError(
                f"The store already has a conversation {id!r}.",
                code="conversation_exists",
                next_action="Import it under another id, or delete that one first.",
            )
        time = db.now() if updated_at is None else updated_at
        db.execute_many(
            "INSERT INTO agentloop_turns (id, conversation_id, number, metadata, outcome,"
            " started_at, finished_at, owner, lease_until, last_seq, progress, pruned,"
            " has_usage_record) VALUES (?, ?, ?, ?, ?, ?, ?, '', 0, 1, '{}', 1, 1)",
            [(*turn, time, time) for turn in turns],
        )
        db.execute_many("INSERT INTO agentloop_messages VALUES (?, ?, ?, ?)", rows)
        title = json.dumps(title_among(messages) or "").decode()
        db.execute("INSERT INTO agentloop_listing VALUES (?, ?, ?)", [id, time, title])

    return write
