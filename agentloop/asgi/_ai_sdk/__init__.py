"""The Vercel AI SDK's UI message stream, for `useChat`."""

import re
from collections.abc import Hashable
from typing import ClassVar
from weakref import WeakValueDictionary

from ..._threads.errors import Refusal
from ..._threads.records import pending_of
from ..._threads.turns import ThreadTurns
from ...store import TurnRecord
from .._streaming import Encoder, EventId, frame
from .history import read_page, read_parts_before, reply_id, turns_up_to
from .reader import ANSWERS, find_or_start_chat, read_request
from .translator import DONE, SharedOpening, Translator, opening


class AiSdk:
    rejoin_route: ClassVar[re.Pattern[str] | None] = re.compile(r"/(.+)/stream", re.DOTALL)
    read = staticmethod(read_request)
    find_or_start = staticmethod(find_or_start_chat)
    read_page = staticmethod(read_page)

    def __init__(self) -> None:
        self._openings = WeakValueDictionary[Hashable, SharedOpening]()

    async def encoder(
        self, turns: ThreadTurns, record: TurnRecord, posted: str | None, after: EventId | None
    ) -> Encoder:
        """Always from the turn's start: this protocol has no event ids."""
        *earlier, _ = reply = await turns_up_to(turns, record)
        # Only a client that posts answers adds to the message that it holds. Others start anew.
        adds = posted is not None and posted.startswith(ANSWERS)

        async def build() -> bytes:
            parts = await read_parts_before(turns, earlier) if earlier and not adds else ()
            return opening(reply_id(reply[0]), parts)

        turn_key = record.id, record.started_at  # a deleted thread's turn ids may come again
        shared = self._openings.setdefault((turn_key, adds), SharedOpening())
        await shared.fill(build)
        return Translator(turn_key, shared, pending_of(earlier[-1]) if earlier else ())

    def error_frame(self, refusal: Refusal) -> bytes:
        return frame({"type": "error", "errorText": refusal.message}) + DONE
