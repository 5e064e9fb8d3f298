"""Where the app differs for `useChat`: its request, its stream and the URL it reconnects to."""

import re
from collections.abc import Hashable
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import attrs

from .._callers import check_thread_id
from .._frames import EventId, frame
from .._http import Exchange, Json, Refusal
from .._input import RunInput
from .._routes import AgUiApp
from .._turns import ThreadTurns, pending_of
from .history import read_page, read_parts_before
from .replies import reply_id, turns_up_to
from .request import ANSWERS, find_or_start_chat, read_request
from .sharing import SharedOpening
from .translate import DONE, Translator, opening

if TYPE_CHECKING:
    from ...store import TurnRecord

_RECONNECT = re.compile(r"/(.+)/stream", re.DOTALL)
_HEADERS = {"x-vercel-ai-ui-message-stream": "v1"}


@attrs.frozen(eq=False)
class ChatApp(AgUiApp):
    _openings: WeakValueDictionary[Hashable, SharedOpening] = attrs.field(
        factory=WeakValueDictionary
    )

    async def _route(self, exchange: Exchange) -> None:
        request = exchange.request
        if request.method != "GET" or not (route := _RECONNECT.fullmatch(request.path)):
            return await super()._route(exchange)
        turns = self._turns(await self._identify(request), check_thread_id(route[1]))
        latest = await turns.latest()
        if latest is None or latest.outcome is not None:
            return await exchange.send_nothing()  # so the client knows not to resume
        return await self._rejoin(exchange, turns, latest)

    def _read_input(self, body: object) -> RunInput:
        return read_request(body)

    async def _find_or_start(self, turns: ThreadTurns, run: RunInput) -> "TurnRecord":
        return await find_or_start_chat(turns, run)

    async def _read_page(self, turns: ThreadTurns, exchange: Exchange) -> Json:
        return await read_page(turns, exchange.request.query)

    def _error_frame(self, refusal: Refusal) -> bytes:
        return frame({"type": "error", "errorText": refusal.error["message"]}) + DONE

    async def _follow(
        self,
        exchange: Exchange,
        turns: ThreadTurns,
        record: "TurnRecord",
        run_id: str,
        after: EventId | None,
    ) -> None:
        """Always from the turn's start: this protocol has no event ids."""
        *earlier, _ = reply = await turns_up_to(turns, record)
        # Only a client that posts answers adds to the message that it holds. Others start anew.
        adds = exchange.request.method == "POST" and run_id.startswith(ANSWERS)

        async def build() -> bytes:
            parts = await read_parts_before(turns, earlier) if earlier and not adds else ()
            return opening(reply_id(reply[0]), parts)

        turn_key = record.id, record.started_at  # a deleted thread's turn ids may come again
        shared = self._openings.setdefault((turn_key, adds), SharedOpening())
        await shared.fill(build)
        translator = Translator(turn_key, shared)
        if earlier:
            translator.expect(pending_of(earlier[-1]))
        await self._stream(exchange, turns, record, translator, _HEADERS)
