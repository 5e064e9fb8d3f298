"""A server on the official SDK. With "sse", "json" or "legacy" it prints an HTTP port."""

import os
import socket
import subprocess
import sys

import anyio
import uvicorn
from mcp import types
from mcp.server.mcpserver import Context, Image, MCPServer
from starlette.responses import Response

IS_LEGACY = sys.argv[1:] == ["legacy"]


class PagedServer(MCPServer):
    """An empty cursor is the last in the older protocol, and leads on in the newer."""

    async def _handle_list_tools(self, ctx, params):
        tools = (await super()._handle_list_tools(ctx, params)).tools
        if IS_LEGACY:
            return types.ListToolsResult(tools=tools, next_cursor="")
        if params is None or params.cursor is None:
            return types.ListToolsResult(tools=tools[:1], next_cursor="")
        return types.ListToolsResult(tools=tools[1:])


server = PagedServer("test", log_level="CRITICAL")
cancelled = anyio.Event()


@server.tool(annotations=types.ToolAnnotations(read_only_hint=True))
async def text(size: int) -> str:
    return "x" * size


@server.tool()
async def count(to: int, ctx: Context) -> str:
    for done in range(to):
        await ctx.report_progress(done, to)
    return "counted"


@server.tool()
async def hang(ctx: Context) -> str:
    try:
        await ctx.report_progress(0)
        await anyio.sleep_forever()
    finally:
        cancelled.set()


@server.tool()
async def wait_for_cancel() -> str:
    await cancelled.wait()
    return "cancelled"


@server.tool()
async def die() -> str:
    os._exit(3)


@server.tool()
def family() -> dict:
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    print("\x1b[2Jhello", os.environ["GIVEN"], file=sys.stderr, flush=True)
    return {"pids": [os.getpid(), child.pid], "env": list(os.environ)}


@server.tool()
async def mixed(error: bool = False) -> types.CallToolResult:
    note = types.TextResourceContents(uri="note://a", text="inside")
    return types.CallToolResult(
        content=[
            types.TextContent(text="hi"),
            Image(data=b"png", format="png").to_image_content(),
            types.EmbeddedResource(resource=note),
            types.ResourceLink(uri="note://b", name="b"),
        ],
        structured_content={"n": 1},
        is_error=error,
    )


for name in ("a.b", "a_b", "9" * 70):
    server.add_tool(lambda name=name: name, name=name)


def with_sessions(app):
    """Speak only the older protocol, and add a tool that expires every session so far."""
    seen, expired = set(), set()
    server.add_tool(lambda: expired.update(seen) or str(len(expired)), name="expire")

    async def legacy(scope, receive, send):
        if scope["type"] == "http":
            headers = dict(scope["headers"])
            if headers.get(b"mcp-protocol-version", b"") >= b"2026":
                return await Response(status_code=400)(scope, receive, send)
            if session := headers.get(b"mcp-session-id"):
                seen.add(session)
            if session in expired:
                scope["headers"] = list({**headers, b"mcp-session-id": b"unknown"}.items())
        return await app(scope, receive, send)

    return legacy


if sys.argv[1:]:
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(listener.getsockname()[1], flush=True)
    app = server.streamable_http_app(json_response=sys.argv[1] != "sse")
    app = with_sessions(app) if IS_LEGACY else app
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
else:
    server.run()
