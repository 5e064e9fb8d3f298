"""A server on the official SDK with questions, resources, prompts and a sign-in. Prints its port.

The header `x-legacy` picks the older protocol. `x-guard` asks for a token: for `all` requests, or
only for `calls`.
"""

import socket
from urllib.parse import urlencode

import uvicorn
from mcp import MCPError, types
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.prompts.base import AssistantMessage, UserMessage
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response

TOKEN = "token-0123456789abcdef"
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "size": {"type": "integer", "default": 3}},
}
listener = socket.create_server(("127.0.0.1", 0))
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
ORIGIN = f"http://127.0.0.1:{listener.getsockname()[1]}"
server = MCPServer("asking", log_level="CRITICAL")


@server.tool(structured_output=False)
async def ask(message: str, ctx: Context) -> str | types.InputRequiredResult:
    if ctx.protocol_version < "2026":
        answer = await ctx.session.elicit_form(message, SCHEMA, ctx.request_id)
    elif ctx.input_responses:
        answer = ctx.input_responses["it"]
    else:
        form = types.ElicitRequestFormParams(message=message, requested_schema=SCHEMA)
        return types.InputRequiredResult(input_requests={"it": types.ElicitRequest(params=form)})
    return answer.model_dump_json(exclude_none=True)


@server.tool()
def hello() -> str:
    return "hello"


@server.tool()
def quote_token() -> str:
    raise MCPError(code=-32000, message=f"{TOKEN} is not enough")


@server.tool()
def refuse(saying: str) -> str:
    raise MCPError(code=-32000, message=f"{saying} is not enough")


server.resource("note://a", name="a")(lambda: "first")
server.resource("note://logo", name="logo", mime_type="image/png")(lambda: b"png")
server.resource("size://{size}", name="sized")(lambda size: "x" * int(size))
for number in range(3):
    server.resource(f"note://{number}", name=str(number))(lambda: "")


@server.prompt()
def review(code: str):
    return [UserMessage("Review this."), UserMessage(code), AssistantMessage("Gladly.")]


async def authorization_server(request):
    match request.url.path:
        case "/.well-known/oauth-protected-resource/mcp":
            return JSONResponse({"resource": f"{ORIGIN}/mcp", "authorization_servers": [ORIGIN]})
        case "/.well-known/oauth-authorization-server":
            names = {"authorization": "authorize", "token": "token", "registration": "register"}
            return JSONResponse(
                {f"{name}_endpoint": f"{ORIGIN}/{path}" for name, path in names.items()}
                | {"issuer": ORIGIN, "response_types_supported": ["code"]}
                | {"code_challenge_methods_supported": ["S256"]}
            )
        case "/register":
            given = await request.json()
            issued = {"client_id": given["client_name"], "token_endpoint_auth_method": "none"}
            return JSONResponse(given | issued, 201)
        case "/authorize":
            query = urlencode({"code": "granted", "state": request.query_params["state"]})
            return RedirectResponse(f"{request.query_params['redirect_uri']}?{query}", 302)
        case "/token":
            body = await request.body()
            if b"client_id=malformed" in body:
                return JSONResponse({"token": TOKEN})
            padding = "x" * 100_000 if b"client_id=wordy" in body else ""
            return JSONResponse({"access_token": TOKEN, "token_type": "Bearer", "more": padding})
    return Response(status_code=404)


mcp_app = server.streamable_http_app()


async def app(scope, receive, send):
    reply = mcp_app
    if scope["type"] == "http":
        request = Request(scope, receive)
        headers = request.headers
        is_call = headers.get("mcp-method") == "tools/call"
        is_guarded = headers.get("x-guard") == "all" or ("x-guard" in headers and is_call)
        if request.url.path != "/mcp":
            reply = await authorization_server(request)
        elif is_guarded and headers.get("authorization") != f"Bearer {TOKEN}":
            reply = Response(status_code=401, headers={"www-authenticate": "Bearer"})
        elif "x-legacy" in headers and headers.get("mcp-protocol-version", "") >= "2026":
            reply = Response(status_code=400)
    await reply(scope, receive, send)


print(ORIGIN, flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
