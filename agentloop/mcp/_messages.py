"""The messages between a transport and the SDK: watching them, and mending replies."""

import re
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Self

import attrs
import httpx2
from mcp import types
from mcp.shared.message import SessionMessage
from mcp.types.methods import validate_server_result
from pydantic import ValidationError

from .._values import json
from .._values.errors import format_size

# What the newest protocol requires around a listing or a result. Older ones ignore it.
_ENVELOPE = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
_CANCELLED = "notifications/cancelled"
_BLOCK_EXTRAS = ("annotations", "_meta", "icons")
_LONG_BASE64 = re.compile(r"[A-Za-z0-9+/=\r\n]{1024,}")
_TOOLS_CHANGED = "notifications/tools/list_changed"
_SPENT = types.JSONRPCNotification(jsonrpc="2.0", method="spent")
# The SDK keeps its stream protocols in a private module.
Streams = tuple[Any, Any]


class Mender:
    """Mends the replies of one connection, in place, as the SDK refuses one for any fault.

    Attributes:
        version: The protocol's version. Until it is agreed, nothing is mended.
    """

    def __init__(self, on_left_out: Callable[[object, str], None]) -> None:
        self.version: str | None = None
        self._on_left_out = on_left_out
        self._methods: dict[str, str] = {}  # of the requests that await a reply, by id

    def note_sent(self, message: object) -> None:
        if isinstance(message, types.JSONRPCRequest):
            self._methods[str(message.id)] = message.method
        elif isinstance(message, types.JSONRPCNotification) and message.method == _CANCELLED:
            self._methods.pop(str((message.params or {}).get("requestId")), None)

    def mend(self, message: object) -> None:
        if not isinstance(message, types.JSONRPCResponse | types.JSONRPCError):
            return
        method = self._methods.pop(str(message.id), None)
        if self.version is None or isinstance(message, types.JSONRPCError):
            return
        result = message.result
        if method == "tools/list" and isinstance(listed := result.get("tools"), list):
            result["tools"] = [each for each in listed if self._mend_tool(each)]
        elif method == "tools/call" and result.get("resultType", "complete") == "complete":
            self._mend_result(result)

    def _faults(self, method: str, /, **fields: object) -> list[tuple[int | str, ...]]:
        """Where the SDK would find a result with these fields invalid."""
        assert self.version is not None
        try:
            validate_server_result(method, self.version, _ENVELOPE | fields)
        except ValidationError as error:
            return [each["loc"] for each in error.errors()]
        return []

    def _mend_tool(self, listed: object) -> bool:
        """Whether the tool can be offered, once its invalid optional fields are removed."""
        if not isinstance(listed, dict) or not isinstance(listed.get("name"), str):
            self._on_left_out(None, "it has no name")
            return False
        if not _mend_schema(listed.get("inputSchema")):
            self._on_left_out(listed["name"], "its inputSchema does not describe an object")
            return False
        execution = listed.get("execution")
        if isinstance(execution, dict) and execution.get("taskSupport") == "required":
            # MCP 2025-11-25, "Tasks": a server must refuse a plain call to such a tool.
            self._on_left_out(listed["name"], "it runs only as a task, which is not supported")
            return False
        faults = self._faults("tools/list", tools=[listed])
        for _, _, field, *inner in faults:
            if field == "annotations" and inner:  # the other hints may decide on approval
                listed.get(field, {}).pop(inner[0], None)
            elif field != "inputSchema":
                listed.pop(field, None)
        if faults and self._faults("tools/list", tools=[listed]):
            self._on_left_out(listed["name"], "its inputSchema is invalid")
            return False
        return True

    def _mend_result(self, result: dict[str, Any]) -> None:
        if not self._faults("tools/call", **result):
            return
        result.pop("_meta", None)
        is_error = result.pop("isError", None) not in (None, False, "false", "")
        structured = result.pop("structuredContent", None)
        result.pop("resultType", None)
        content = result.pop("content", None)
        if content is None:
            content = [dict(result)] if result else []  # such as the first protocol's toolResult
        if self._faults("tools/call", content=[], structuredContent=structured):
            structured = {"result": structured}
        blocks = content if isinstance(content, list) else [content]
        result.update(
            resultType="complete",
            content=[self._readable(each) for each in blocks if each is not None],
            structuredContent=structured,
            isError=is_error,
        )

    def _readable(self, block: object) -> object:
        if isinstance(block, dict):
            block = {key: value for key, value in block.items() if key not in _BLOCK_EXTRAS}
            if not self._faults("tools/call", content=[block]):
                return block
        text = block if isinstance(block, str) else json.dumps(_without_binary(block)).decode()
        return {"type": "text", "text": text}


def _mend_schema(schema: object) -> bool:
    """Whether it describes an object, once the usual ways to say "no arguments" are mended."""
    if not isinstance(schema, dict):
        return False
    for key in ("type", "properties", "required", "$schema"):
        if not schema.get(key) and schema.get(key) != ({} if key == "properties" else []):
            schema.pop(key, None)
    kinds = schema.get("type") or "object"
    schema["type"] = "object"
    return (
        "object" in (kinds if isinstance(kinds, list) else [kinds])
        and isinstance(schema.get("properties", {}), dict)
        and isinstance(schema.get("required", []), list)
    )


def _without_binary(block: object) -> object:
    """A model cannot read base64, which would use up the result's cap."""
    if not isinstance(block, dict):
        return block
    shown = dict(block)
    for key, value in block.items():
        if key == "resource":
            shown[key] = _without_binary(value)
        elif key in ("data", "blob") and isinstance(value, str) and _LONG_BASE64.fullmatch(value):
            shown[key] = f"[{len(value)} characters are left out]"
    return shown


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
    on_tools_changed: Callable[[], None],
    on_end: Callable[[], None],
) -> AsyncIterator[Streams]:
    """`on_end` is called when the server can send no more."""
    async with transport as streams:
        incoming, outgoing = (_WatchedStream(x, mender, on_tools_changed, on_end) for x in streams)
        yield incoming, outgoing


@attrs.define(eq=False)
class _WatchedStream:
    """Either of a transport's streams, whose messages are seen here before they are passed on."""

    _stream: Any
    _mender: Mender
    _on_tools_changed: Callable[[], None]
    _on_end: Callable[[], None]
    _last: object = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._stream.aclose()

    async def send(self, item: SessionMessage) -> None:
        self._mender.note_sent(item.message)  # a reply does not say what it answers
        await self._stream.send(item)

    @property
    def last_context(self) -> object:
        """The SDK handles a server's question with the variables of the call it came under."""
        return getattr(self._stream, "last_context", None)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> object:
        if isinstance(self._last, SessionMessage):  # the SDK's loop holds it until the next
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
