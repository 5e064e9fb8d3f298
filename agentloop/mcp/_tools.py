"""From a server's listing to tools, and their calls."""

import contextvars
import hashlib
import re
from collections.abc import Callable, Collection, Coroutine, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import attrs
import trio
from mcp import Client, types
from opentelemetry import trace

from .._hosts.crossings import either_loop
from .._tools.context import ToolContext
from .._tools.definition import tool, with_unchecked_schema
from .._tools.tools import Tool
from .._values.checks import require, require_seconds
from .._values.errors import ConfigError, PayloadTooLargeError, ToolError
from .._values.groups import bare_errors
from .._values.messages import Content
from ._arguments import mend_arguments
from ._callers import Caller
from ._content import to_parts
from ._session import Session

ToolFilter: TypeAlias = bool | Collection[str] | Callable[[types.Tool], object]
"""Some of a server's tools: a bool, their names, or a function of `mcp.types.Tool`."""

_CHOICES = ("include", "needs_approval", "idempotent", "read_only", "deferred")
_MAX_NAME = 64
_MAX_KEPT_NAMES = 10_000
_MAX_WAITING_REPORTS = 256
_MAX_REPORT_CHARS = 4096


@attrs.frozen
class ToolOptions:
    prefix: str
    include: ToolFilter
    needs_approval: ToolFilter
    idempotent: ToolFilter
    read_only: ToolFilter
    deferred: ToolFilter
    background_after: float | Mapping[str, float] | None
    call_timeout: float

    def __attrs_post_init__(self) -> None:
        require_seconds("call_timeout", self.call_timeout)
        require(isinstance(self.prefix, str), "prefix", self.prefix, "a string")
        if (after := self.background_after) is not None:
            for seconds in after.values() if isinstance(after, Mapping) else [after]:
                require_seconds("background_after", seconds, allow_zero=True)
        for setting in _CHOICES:
            choice = getattr(self, setting)
            is_names = isinstance(choice, Collection) and not isinstance(choice, str | dict)
            is_right = isinstance(choice, bool) or callable(choice) or is_names
            require(is_right, setting, choice, "a bool, a list of names or a function")

    def chooses(self, setting: str, listed: types.Tool) -> bool:
        choice = getattr(self, setting)
        if not callable(choice):
            return choice if isinstance(choice, bool) else listed.name in choice
        answer = choice(listed)
        if isinstance(answer, Coroutine):
            answer.close()
            raise ConfigError(
                f"{setting} cannot be async.", next_action=f"Set {setting} to a plain function."
            )
        return bool(answer)


class ServerTools:
    """A server's tools as of its latest listing. One that has not changed stays the same object."""

    def __init__(self, options: ToolOptions, session: Session, listing: list[types.Tool]) -> None:
        self.options, self.session = options, session
        self.tools: tuple[Tool, ...] = ()
        self._names: dict[str, str] = {}  # ours, by the server's
        self._made: dict[str, tuple[types.Tool, Tool]] = {}
        self._first = {each.name for each in listing} | session.left_out
        for setting in (*_CHOICES, "background_after"):
            choice = getattr(options, setting)
            # A misspelt name must not let a tool run without approval.
            if isinstance(choice, Collection) and (unknown := set(choice) - self._first):
                names = [each.name for each in listing[:50]]
                raise ConfigError(
                    f"The MCP server has no tool named {min(unknown, key=str)!r}.",
                    next_action=f"In {setting}=, use the server's names: {names}.",
                )
        self._update(listing)
        session.watcher.on_listed = self._update

    def _update(self, listing: list[types.Tool]) -> None:
        listed, options = {each.name: each for each in listing}, self.options
        # A name outlives its tool, so that a paused call cannot reach another one.
        if len(self._names) > _MAX_KEPT_NAMES:
            self._names = {name: ours for name, ours in self._names.items() if name in listed}
        _add_names(self._names, listed.keys() - self._names.keys(), options.prefix)
        # If a tool that was named for approval has gone, any newcomer may be that one, renamed.
        named = options.needs_approval
        is_one_gone = isinstance(named, Collection) and not listed.keys() >= set(named)
        made = {}
        for name, each in listed.items():
            if options.chooses("include", each):
                is_suspect = is_one_gone and name not in self._first
                asks = is_suspect or options.chooses("needs_approval", each)
                old = self._made.get(name)
                is_same = old and old[0] == each and old[1].needs_approval == asks
                made[name] = old if old and is_same else (each, self._make(each, asks))
        self._made, self.tools = made, tuple(each for _, each in made.values())

    def _make(self, listed: types.Tool, needs_approval: bool) -> Tool:
        read_only, after = self.options.chooses("read_only", listed), self.options.background_after

        def check() -> None:
            if (latest := self._made.get(listed.name)) is None:
                raise ToolError("The tool is no longer offered, so it was not run.")
            if latest[1].needs_approval and not needs_approval:
                raise ToolError("The tool has changed and now needs approval, so it was not run.")
            if read_only and not latest[1].read_only:  # this call may have begun early
                raise ToolError("The tool has changed and may now have effects, so it was not run.")

        # No server names an argument like this context.
        async def call(_agentloop_ctx: ToolContext[Any], /, **arguments: Any) -> object:
            arguments = mend_arguments(arguments, [listed.input_schema], listed.input_schema)
            return await call_tool(self.session, listed.name, arguments, _agentloop_ctx, check)

        made = tool(
            call,
            name=self._names[listed.name],
            description=listed.description or listed.title or "",
            schema={},  # the server checks its own calls
            timeout=self.options.call_timeout,
            needs_approval=needs_approval,
            idempotent=self.options.chooses("idempotent", listed),
            read_only=read_only,
            deferred=self.options.chooses("deferred", listed),
            background_after=after.get(listed.name) if isinstance(after, Mapping) else after,
        )
        return with_unchecked_schema(made, {"properties": {}, **listed.input_schema})


def _add_names(mended: dict[str, str], names: Iterable[str], prefix: str) -> None:
    """Valid names stay. The outcome does not depend on the listing's order, as histories last."""
    plain = {name: re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-]|$)", "_", prefix + name) for name in names}
    taken = set(mended.values())
    for name in sorted(plain, key=lambda name: (plain[name] != prefix + name, name)):
        candidate, seed = plain[name], ascii(name)
        while candidate in taken or len(candidate) > _MAX_NAME:
            seed = hashlib.sha256(seed.encode()).hexdigest()
            candidate = f"{plain[name][: _MAX_NAME - 9]}_{seed[:8]}"
        mended[name] = candidate
        taken.add(candidate)


@either_loop
async def call_tool(
    session: Session,
    name: str,
    arguments: dict[str, Any],
    ctx: ToolContext[Any],
    check: Callable[[], None],
) -> list[Content] | str:
    session.require_its_loop()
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
        check()  # only now, since a new session brings a new listing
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
