"""AG-UI events as SSE frames, with ids from which a client can go on. No I/O."""

import re
from collections.abc import Mapping
from typing import NamedTuple, Self

from .._values import json
from .._values.events import Event, TurnFinished
from ._http import Json, Refusal
from ._translate import Translator, last_event


class EventId(NamedTuple):
    """A turn's number in its thread, an event's `seq`, and which of that event's AG-UI events.

    The last event of a turn has the `part` 0, as has the place before the first.
    """

    turn: int
    seq: int = 0
    part: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        if not re.fullmatch(r"[1-9][0-9]{0,14}(\.[0-9]{1,15}){2}", text):
            raise unknown_event_id()
        return cls(*map(int, text.split(".")))

    @property
    def is_last(self) -> bool:
        return self.seq > 0 and self.part == 0

    def __str__(self) -> str:
        return f"{self.turn}.{self.seq}.{self.part}"


def unknown_event_id() -> Refusal:
    return Refusal(
        400,
        "unknown_event_id",
        "Last-Event-ID is not the id of an event in this thread.",
        "Send the last id that you received, or none to start from the top of the turn.",
    )


def frame(event: Json, event_id: EventId | None = None) -> bytes:
    head = b"" if event_id is None else f"id: {event_id}\n".encode()
    return b"%bdata: %b\n\n" % (head, json.dumps(event))


class Framer:
    """Is fed a turn from its start, and gives the frames that come after `after`.

    Args:
        result_ids: For each call that a client ran, the id of that client's tool message.
        is_sender: Whether this is that client, which must not be sent its own results.
    """

    def __init__(
        self,
        turn_id: str,
        branch: str,
        thread_id: str,
        run_id: str,
        after: EventId,
        result_ids: Mapping[str, str],
        is_sender: bool,
    ) -> None:
        self._result_ids = result_ids
        self._is_sender = is_sender
        self._translator = Translator(turn_id, branch)
        self._branch = branch
        self._run = {"threadId": thread_id, "runId": run_id}
        self._after = after
        self._still_open: dict[tuple[str, str], Json] = {}

    def begin(self) -> bytes:
        # What is sent again has no id, so that the client's place never moves back.
        event_id = None if self._after.seq else self._after
        return frame({"type": "RUN_STARTED", **self._run, "protocolVersion": "1.0"}, event_id)

    def feed(self, event: Event) -> bytes:
        frames: list[bytes] = []
        for part, translated in enumerate(self._translator.translate(event), 1):
            event_id = EventId(self._after.turn, event.seq, part)
            if event_id <= self._after:
                self._skip(translated)
                continue
            if translated["type"] == "TOOL_CALL_RESULT" and (
                own_id := self._result_ids.get(translated["toolCallId"])
            ):
                if self._is_sender:
                    continue
                translated["messageId"] = own_id
            frames += map(frame, self._still_open.values())
            self._still_open.clear()
            frames.append(frame(translated, event_id))
        if isinstance(event, TurnFinished):
            last = last_event(event, self._run, self._branch)
            frames.append(frame(last, EventId(self._after.turn, event.seq)))
        return b"".join(frames)

    def _skip(self, event: Json) -> None:
        kind, _, edge = event["type"].rpartition("_")
        key = (
            kind,
            event.get("toolCallId") or event.get("messageId") or event.get("subagentRunId", ""),
        )
        if edge in ("START", "STARTED"):
            self._still_open[key] = event
        elif edge in ("END", "FINISHED", "ERROR"):
            del self._still_open[key]
