"""Servers that break the protocol, restart or hang, and the proxies in front of them."""

import json
import sys
from contextlib import asynccontextmanager

import pytest
import trio

from agentloop import ConfigError, ImagePart, McpError
from agentloop.mcp import open_mcp
from tests.mcp.scripted_server import ScriptedServer, command, listed
from tests.mcp.support import SSE, call

TEXT = {"type": "text", "text": "saved"}
RESULTS = [
    ({"content": [TEXT, {"type": "json", "n": 1}]}, ["saved", '{"type":"json","n":1}']),
    ({"content": [TEXT | {"annotations": {"priority": 9}}, None, "bare"]}, ["saved", "bare"]),
    (
        {"content": [{"type": "video", "data": "A" * 2000}]},
        ['{"type":"video","data":"[2000 characters are left out]"}'],
    ),
    ({"content": "saved", "_meta": 1}, ["saved"]),
    ({"structuredContent": {"n": 1}}, ['{"n":1}']),
    ({"content": [TEXT], "structuredContent": [1]}, ["saved", '{"result":[1]}']),
    ({"toolResult": 1}, ['{"toolResult":1}']),
    ({"content": [TEXT | {"text": "😀\\ud83d \ud83d"}]}, ["😀\\ud83d \ufffd"]),
]


@asynccontextmanager
async def opened(kind, tools, **options):
    async with ScriptedServer(tools, events=kind == "sse").over_http() as url:
        where = {"command": command(tools)} if kind == "stdio" else {"url": url}
        async with open_mcp(**where, **options) as offered:
            yield offered


@pytest.mark.parametrize("kind", ["stdio", "json", SSE])
async def test_a_fault_costs_only_its_own_tool_or_block(kind, caplog):
    """What can be mended is, a warning names each tool that is left out, and results keep all."""
    hints = {"readOnlyHint": "perhaps", "destructiveHint": True}
    listing = [
        None,
        {"name": "bare"},
        listed("scalar", type="string"),
        listed("odd_property", properties={"a": "string"}),
        listed("slow") | {"execution": {"taskSupport": "required"}},
        {"name": "empty", "inputSchema": {}, "execution": {"taskSupport": "optional"}},
        listed("php", properties=[], required=None),
        listed("extras") | {"description": 1, "outputSchema": [], "annotations": hints},
    ]
    async with opened(
        kind,
        listing,
        idempotent=["bare"],
        needs_approval=lambda each: each.annotations and each.annotations.destructive_hint,
    ) as tools:
        seen = [(each.name, each.needs_approval) for each in tools]
        assert seen == [("empty", False), ("php", False), ("extras", True)]
        assert tools[1].schema == {"type": "object", "properties": {}}
        for result, texts in RESULTS:
            given = await call(tools, "empty", result=json.dumps(result))
            assert (given.status, [part.text for part in given.content]) == ("ok", texts)
        failed = await call(tools, "empty", result='{"content": ["no"], "isError": true}')
        assert (failed.status, failed.text) == ("error", "no")
    for name in ("no name", "'bare'", "'scalar'", "'odd_property'", "'slow'"):
        assert name in caplog.text


async def test_only_nulls_that_the_schema_refuses_are_left_out():
    """At any depth and through references. A null that may mean something is sent."""
    number = {"type": "integer"}
    kept = {
        "either": {"anyOf": [number, {"type": "null"}]},
        "open_api": number | {"nullable": True},
        "anything": {},
        "needed": number,
    }
    properties = kept | {
        "limit": number,
        "order": {"enum": ["up"]},
        "rows": {"type": "array", "items": {"$ref": "#/$defs/row"}},
    }
    row = {"type": "object", "properties": {"n": number, "next": {"$ref": "#/$defs/row"}}}
    tool = listed("echo", properties=properties, required=["needed"], **{"$defs": {"row": row}})
    nulls = dict.fromkeys([*kept, "undeclared"])
    async with opened("json", [tool]) as tools:
        rows = [{"n": None, "next": {"n": 1, "next": None}}, None]
        given = await call(tools, "echo", **nulls, limit=None, order=None, rows=rows)
    assert json.loads(given.text) == nulls | {"rows": [{"next": {"n": 1}}, None]}


async def test_a_value_in_a_string_is_converted_by_the_schema():
    """At any depth. One that the schema allows, or that has no reading, is sent as it is."""
    whole, row = {"type": "integer"}, {"$ref": "#/$defs/row"}
    cases = [
        (row, '{"n": "3", "tag": "4"}', {"n": 3, "tag": "4"}),
        ({"type": "array", "items": row}, '["{\\"n\\": null}"]', [{}]),
        ({"anyOf": [whole, {"type": "null"}]}, "7", 7),
        ({"type": "number"}, "1.5", 1.5),
        ({"type": "number"}, "9007199254740993", 9007199254740993),
        ({"type": "boolean"}, "False", False),
        ({"enum": [1, 2]}, "2", 2),
        ({"type": "string"}, 12, "12"),
        ({"type": ["string", "object"]}, "{}", "{}"),
        ({"anyOf": [whole, {"description": "Any."}]}, "1", "1"),
        ({}, "[1]", "[1]"),
        (whole, "1.5", "1.5"),
        (whole, "true", "true"),
        ({"type": "number"}, "1e999", "1e999"),
        (row, "[1]", "[1]"),
    ]
    schemas, written, wanted = (
        {f"a{at}": each for at, each in enumerate(column)} for column in zip(*cases, strict=True)
    )
    defined = {"row": {"type": "object", "properties": {"n": whole, "tag": {"type": "string"}}}}
    async with opened("json", [listed("echo", properties=schemas, **{"$defs": defined})]) as tools:
        assert json.loads((await call(tools, "echo", **written)).text) == wanted


@pytest.mark.parametrize("status", [400, 401, 404])
async def test_a_restarted_server_is_joined_again(status):
    """Even after failed tries. A refusal of the call alone keeps the session, and is not resent."""
    server = ScriptedServer([listed("echo")])
    server.forgotten_status = status
    async with server.over_http() as url, open_mcp(url=url) as tools:
        server.refusals = {"tools/call": 400}
        assert (await call(tools, "echo")).status == "error"
        assert [server.methods.count(each) for each in ("initialize", "tools/call")] == [1, 1]
        server.refusals = {}
        server.sessions.clear()
        assert (await call(tools, "echo")).status == "ok"
        server.refusals = {"initialize": 503}
        server.sessions.clear()
        for _ in range(2):
            said = (await call(tools, "echo")).text
            assert ("was not run" in said, "HTTP 503" in said) == (True, True)
        server.refusals = {}
        assert (await call(tools, "echo")).status == "ok"


async def test_a_call_has_a_time_limit(mock_clock):
    """By default, and the session goes on."""
    mock_clock.rate = 1
    async with open_mcp(command=command([listed("hang"), listed("echo")])) as tools:
        mock_clock.autojump_threshold = 0.05
        with trio.fail_after(700):
            assert "timed out after 600 s" in (await call(tools, "hang")).text
        mock_clock.autojump_threshold = float("inf")
        assert (await call(tools, "echo")).status == "ok"


@pytest.mark.parametrize(
    ("scheme", "error", "text"),
    [
        ("socks5", ConfigError, r"httpx2\[socks\]"),
        ("socks4", ConfigError, "not a proxy's URL"),
        ("http", McpError, "through a proxy"),
    ],
)
async def test_a_proxy_matters_only_where_it_is_used(monkeypatch, scheme, error, text):
    """A host in NO_PROXY is reached. For any other, the error names the proxy but no password."""
    monkeypatch.setitem(sys.modules, "socksio", None)
    with trio.socket.socket() as deaf:
        await deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://me:hunter2@127.0.0.1:{deaf.getsockname()[1]}")
        async with ScriptedServer([listed("echo")]).over_http() as url:
            for exempt in ("localhost, 127.0.0.0/8", "http://127.0.0.1"):
                monkeypatch.setenv("NO_PROXY", exempt)
                async with open_mcp(url=url) as tools:
                    assert (await call(tools, "echo")).status == "ok"
            monkeypatch.delenv("NO_PROXY")
            with pytest.raises(error, match=text) as caught:
                async with open_mcp(url=url):
                    pass
    assert "hunter2" not in f"{caught.value} {caught.value.__context__}"


@pytest.mark.parametrize("kind", ["stdio", "json", SSE])
async def test_the_model_hears_which_argument_was_refused(kind):
    """Servers put that in the error's `data`."""
    error = {"code": -32602, "message": "Invalid params", "data": {"id": "is required"}}
    async with opened(kind, [listed("find")]) as tools:
        given = await call(tools, "find", error=error)
    assert given.status == "error"
    assert given.text.endswith('Invalid params {"id":"is required"}')


@pytest.mark.parametrize(
    "body",
    [
        '{"detail": "id is required"}',
        '{"jsonrpc": "2.0", "id": null, "error": {"code": -32602, "message": "id is required"}}',
    ],
)
async def test_the_model_hears_a_refusal_over_http(body):
    """A web framework's own check does not answer in JSON-RPC."""
    server = ScriptedServer([listed("find")])
    async with server.over_http() as url, open_mcp(url=url) as tools:
        server.refusals["tools/call"], server.refusal_body = 422, body
        assert "id is required" in (await call(tools, "find")).text


async def test_an_image_given_as_a_data_url():
    """The protocol wants the base64 alone."""
    block = {"type": "image", "mimeType": "image/png", "data": "data:image/png;base64,YWJj"}
    async with opened("json", [listed("draw")]) as tools:
        given = await call(tools, "draw", result=json.dumps({"content": [block]}))
    assert given.content == (ImagePart(b"abc", "image/png"),)
