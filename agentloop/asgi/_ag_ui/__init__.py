"""AG-UI: its events as SSE frames, with ids from which a client can go on."""

import copy
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from ..._threads.errors import Refusal
from ..._threads.matching import find_or_start
from ..._threads.records import Json, branch_of, notes_of
from ..._threads.turns import ThreadTurns
from ..._tools.context import ToolContext
from ..._values.events import Event, TurnFinished
from ...store import TurnRecord
from ...store._following import Delta
from .._streaming import Encoder, EventId, frame, unknown_event_id
from .history import read_page
from .reader import read_request
from .translator import Translator, last_event, snapshot_of


def shared_state(ctx: ToolContext[Any]) -> Any:
    """A fresh copy of the `state` that the AG-UI client sent for this turn; `{}` if it sent none.

    To change the client's, call `await ctx.emit("agentloop.state", whole_state)`. That does not
    change what this gives: the client sends its state back with its next request.
    """
    return copy.deepcopy(ctx.metadata.get("ag_ui", {}).get("state", {}))


class AgUi:
    rejoin_route: ClassVar[re.Pattern[str] | None] = None
    read = staticmethod(read_request)
    find_or_start = staticmethod(find_or_start)
    read_page = staticmethod(read_page)

    async def encoder(
        self, turns: ThreadTurns, record: TurnRecord, posted: str | None, after: EventId | None
    ) -> Encoder | None:
        if after is None or after.turn != record.number:
            after = EventId(record.number)
        if after.seq > record.last_seq:
            raise unknown_event_id()
        if after.is_last and record.outcome and after.seq == record.last_seq:
            return None
        return _Framer(record, turns.thread.id, posted, after)

    def error_frame(self, refusal: Refusal) -> bytes:
        return frame({"type": "RUN_ERROR", "code": refusal.code, "message": refusal.message})


class _Framer:
    """Is fed a turn from its start, and gives the frames that come after `after`."""

    headers: ClassVar[Mapping[str, str]] = {}

    def __init__(self, record: TurnRecord, thread_id: str, posted: str | None, after: EventId):
        notes = notes_of(record)
        self._result_ids = notes.get("result_ids", {})  # of the sender's own tool messages
        self._is_sender = posted is not None  # who must not be sent those
        self._branch = branch_of(record)
        self._translator = Translator(record.id, self._branch)
        self._run = {"threadId": thread_id, "runId": posted or notes["run_id"]}
        self._after = after
        self._seq = self._part = 0
        self._still_open: dict[tuple[str, str], Json] = {}
        if not self._is_sender and notes["state"] is not None:
            self._skip(snapshot_of(notes["state"]))

    def begin(self) -> bytes:
        # What is sent again has no id, so that the client's place never moves back.
        event_id = None if self._after.seq else self._after
        return frame({"type": "RUN_STARTED", **self._run, "protocolVersion": "1.0"}, event_id)

    def feed(self, event: Event) -> bytes:
        frames: list[bytes] = []
        if not isinstance(event, Delta):
            self._seq, self._part = event.seq, 0
        for part, translated in enumerate(self._translator.translate(event), 1):
            self._part += 1
            event_id = EventId(self._after.turn, self._seq, self._part)
            # A client that was connected before an upgrade may name a delta by its own `seq`.
            if event_id <= self._after and (
                self._seq == self._after.seq or (event.seq, part) <= self._after[1:]
            ):
                self._skip(translated)
                continue
            if translated["type"] == "TOOL_CALL_RESULT" and (
                own_id := self._result_ids.get(translated["toolCallId"])
            ):
                if self._is_sender:
                    continue
                translated["messageId"] = own_id
            frames += self._catch_up(), frame(translated, event_id)
        if isinstance(event, TurnFinished):
            last = last_event(event, self._run, self._branch)
            frames += self._catch_up(), frame(last, EventId(self._after.turn, event.seq))
        return b"".join(frames)

    def _catch_up(self) -> bytes:
        """The latest state, and the start of whatever is open, for a client that joins here."""
        if not self._still_open:
            return b""
        due, self._still_open = self._still_open, {}
        return b"".join(map(frame, due.values()))

    def _skip(self, event: Json) -> None:
        kind, _, edge = event["type"].rpartition("_")
        key = (
            kind,
            event.get("toolCallId") or event.get("messageId") or event.get("subagentRunId", ""),
        )
        if edge == "SNAPSHOT":  # its sub-agent may have ended
            self._still_open[kind, ""] = snapshot_of(event["snapshot"])
        elif edge in ("START", "STARTED"):
            self._still_open[key] = event
        elif edge in ("END", "FINISHED", "ERROR"):
            del self._still_open[key]
