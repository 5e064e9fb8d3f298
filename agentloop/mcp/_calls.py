"""One call, with its progress."""

import contextvars
from contextlib import suppress
from typing import Any

import trio
from mcp import Client, types
from opentelemetry import trace

from .._hosts.crossings import either_loop
from .._tools.context import ToolContext
from .._values.errors import PayloadTooLargeError, ToolError
from .._values.groups import bare_errors
from .._values.messages import Content
from ._callers import Caller
from ._content import to_parts
from ._session import Session

_MAX_WAITING_REPORTS = 256
_MAX_REPORT_CHARS = 4096


@either_loop
async def call_tool(
    session: Session, name: str, arguments: dict[str, Any], ctx: ToolContext[Any]
) -> list[Content] | str:
    send, reports = trio.open_memory_channel[dict[str, object]](_MAX_WAITING_REPORTS)
    outcome: list[types.CallToolResult | ToolError] = []
    caller, mark = Caller(ctx), session.watcher.call_begins()
    parent = trace.NonRecordingSpan(trace.get_current_span().get_span_context())

    async def on_progress(progress: float, total: float | None, message: str | None) -> None:
        # The SDK starts a task for each report. Never waiting keeps them few, and in order.
        message = message and message[:_MAX_REPORT_CHARS]
        with suppress(trio.ClosedResourceError):
            if send.statistics().current_buffer_used == _MAX_WAITING_REPORTS:
                reports.receive_nowait()
            send.send_nowait({"progress": progress, "total": total, "message": message})

    async def send_call(client: Client) -> types.CallToolResult:
        return await client.call_tool(name, arguments, progress_callback=on_progress)

    async def request() -> None:
        with send, trace.use_span(parent):
            try:
                outcome.append(await session.request(caller, send_call))
            except ToolError as error:  # raised only after the reports that came before it
                outcome.append(error.with_traceback(None))

    with bare_errors():
        async with trio.open_nursery() as nursery:
            # The SDK keeps its last caller's context variables, which can lead to the turn.
            contextvars.Context().run(nursery.start_soon, request)
            async for report in reports:
                with suppress(PayloadTooLargeError):  # a report must not cost the result
                    await ctx.emit("progress", report)
    await session.watcher.catch_up(mark)
    if isinstance(outcome[0], ToolError):
        raise outcome.pop()  # type: ignore[misc]
    return to_parts(outcome[0]) or ""
