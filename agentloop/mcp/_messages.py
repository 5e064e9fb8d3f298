"""What the transports share: the SDK's stream types, and the end of a message's life."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Self

import httpx2
from mcp import types
from mcp.shared.message import SessionMessage

from .._values import json
from .._values.errors import format_size
from ._mending import Mender

# The SDK keeps its stream protocols in a private module.
Streams = tuple[Any, Any]

_TOOLS_CHANGED = "notifications/tools/list_changed"
_SPENT = types.JSONRPCNotification(jsonrpc="2.0", method="spent")


class RefusedError(httpx2.RequestError):
    """The SDK fails only the one call for an error of this kind."""


def method_of(request: httpx2.Request) -> str | None:
    """The JSON-RPC method of one of the SDK's requests."""
    return json.loads(request.content).get("method") if request.method == "POST" else None


def too_large(max_bytes: int) -> str:
    return (
        f"The server's message passed {format_size(max_bytes)}. "
        "Ask for less, or raise open_mcp(max_message_bytes=...)."
    )


@asynccontextmanager
async def watched(
    transport: AbstractAsyncContextManager[Streams],
    mender: Mender,
    *,
    on_tools_changed: Callable[[], None],
    on_end: Callable[[], None],
) -> AsyncIterator[Streams]:
    """`on_end` is called when the server can send no more."""
    async with transport as (incoming, outgoing):
        yield _Incoming(incoming, mender, on_tools_changed, on_end), _Outgoing(outgoing, mender)


class _Wrapper:
    def __init__(self, stream: Any, mender: Mender) -> None:
        self._stream, self._mender = stream, mender

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._stream.aclose()


class _Outgoing(_Wrapper):
    """Tells the mender of each request, since a reply does not say what it answers."""

    async def send(self, item: SessionMessage) -> None:
        self._mender.note_sent(item.message)
        await self._stream.send(item)


class _Incoming(_Wrapper):
    """Empties each message once it is handled, as the SDK's loop holds it until the next."""

    def __init__(
        self,
        stream: Any,
        mender: Mender,
        on_tools_changed: Callable[[], None],
        on_end: Callable[[], None],
    ) -> None:
        super().__init__(stream, mender)
        self._on_tools_changed, self._on_end = on_tools_changed, on_end
        self._last: object = None

    @property
    def last_context(self) -> object:
        """The SDK handles a server's question with the variables of the call it came under."""
        return getattr(self._stream, "last_context", None)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> object:
        if isinstance(self._last, SessionMessage):
            self._last.message, self._last.metadata = _SPENT, None
        try:
            # The SDK would start a task for each, which a later reply could overtake.
            while _is_tools_change(item := await anext(self._stream)):
                self._on_tools_changed()
            self._last = item
        except StopAsyncIteration:
            self._on_end()
            raise
        if isinstance(self._last, SessionMessage):
            self._mender.mend(self._last.message)
        return self._last


def _is_tools_change(item: object) -> bool:
    message = item.message if isinstance(item, SessionMessage) else None
    return isinstance(message, types.JSONRPCNotification) and message.method == _TOOLS_CHANGED
