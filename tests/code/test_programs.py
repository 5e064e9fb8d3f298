"""A program's calls are real calls, and what it is given and gives back is true."""

import ast
import asyncio
import subprocess
import sys
import weakref

import attrs
import pytest
import trio
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from agentloop import (
    Agent,
    AssistantMessage,
    GuardError,
    ImagePart,
    LimitExceededError,
    Limits,
    SubagentEvent,
    ToolContext,
    ToolError,
    ToolFinished,
    ToolResultMessage,
    client_tool,
    tool,
)
from agentloop.code import CodeMode
from agentloop.code._program import Program
from agentloop.hooks import Guard, ShortenResults
from agentloop.mcp import open_mcp
from agentloop.models import Price
from agentloop.otel import Tracing
from agentloop.testing import Call, Cassette, ScriptedModel
from tests.code.programs import coder, echo, outcome, price, writer

SUM = "total = 0\nfor item in range({}):\n    total += await price(item=item)\ntotal"


async def test_fifty_records_take_two_model_calls(capfd):
    model = writer("print('adding')\n" + SUM.format(50), price=Price(input=3, output=15))
    agent = Agent(model, tools=[CodeMode([price])], limits=Limits(max_steps=2, max_cost=1))
    result = await agent.run("go")
    assert outcome(result) == ("ok", "adding\n12250")
    assert (result.usage.requests, set(result.usage.by_model)) == (2, {model.name})
    assert "async def price(*, item: int) -> int" in model.requests[0].tools[0].description
    assert not capfd.readouterr().out


async def test_a_step_is_given_only_what_is_new(monkeypatch):
    sizes, respond = [], Program.respond

    async def counting(self, request, reply):
        sizes.append(len(request.messages))
        await respond(self, request, reply)

    monkeypatch.setattr(Program, "respond", counting)
    assert outcome(await coder(SUM.format(600), price).run("go")) == ("ok", "1797000")
    assert sizes == [1] + [2] * 600


async def test_values_keep_their_types():
    values = ["42", 42, '{"a": 1}', {"a": [1, None]}, "null", None, True, "", 2.5, "é", 2**70 + 1]
    code = f"repr([await echo(value=each) for each in {values!r}])"
    assert outcome(await coder(code, echo).run("go")) == ("ok", repr(values))


@pytest.mark.parametrize(
    ("code", "status", "text"),
    [
        ("[float('nan'), 1]", "ok", "[nan, 1]"),
        ("{1: 2, '1': 3}", "ok", "{1: 2, '1': 3}"),
        ("{(1, 2): [3]}", "ok", "{(1, 2): [3]}"),
        ("import asyncio\nawait asyncio.gather(asyncio.sleep(0, 1), echo(2))", "ok", "[1,2]"),
        ("echo(1)\nawait echo(2)", "ok", "2"),
        ("x = 1", "ok", "no value"),
        ("class A:\n  def __init__(self, n): self.n = n\n[A(1), A(2)]", "ok", '[{"n":1},{"n":2}]'),
        ("f = echo\nawait f(5)", "ok", "5"),
        ("import asyncio\nawait asyncio.sleep(0.001, 5)", "ok", "5"),
        ("await echo(value=float('inf'))", "error", "TypeError: Arguments must be plain data"),
        ("await echo(value={1: 2, '1': 3})", "error", "TypeError: Arguments must be plain data"),
        ("await echo(1, value=2)", "error", "Pass each argument once"),
        ("echo(value=1)", "error", "echo(...) was not awaited"),
        ("await other()", "error", "NameError"),
        ("print('charged')\nraise ValueError('gone')", "error", "charged\nTraceback"),
        ("for for", "error", "SyntaxError"),
        (" ", "error", "empty"),
    ],
)
async def test_endings(code, status, text):
    got = outcome(await coder(code, echo).run("go"))
    assert got[0] == status
    assert text in got[1]


async def test_each_call_is_checked_timed_hooked_and_reported():
    hooked = []

    @tool(timeout=0.01)
    async def hang() -> None:
        await trio.sleep_forever()

    async def leak() -> None:
        raise ValueError("secret")

    async def long() -> str:
        return "a" * 5000

    async def picture() -> ImagePart:
        return ImagePart(b"\x89PNG\r\n\x1a\n", "image/png")

    class NoEcho:
        async def around_tool(self, ctx, call, call_next):
            hooked.append(call.name)
            if call.name == "echo":
                raise ToolError("not here")
            return await call_next(call)

    calls = ["echo()", "price(item=[])", "hang()", "leak()", "long()", "picture()"]
    code = "".join(f"try: await {x}\nexcept RuntimeError as e: print('caught', e)\n" for x in calls)
    tools, limits = (echo, price, hang, leak, long, picture), Limits(max_tool_result_bytes=4000)
    async with coder(code, *tools, hooks=[NoEcho()], limits=limits).open_turn("go") as turn:
        inner = [each.event async for each in turn if isinstance(each, SubagentEvent)]
    text, names = outcome(turn.result)[1], [each.partition("(")[0] for each in calls]
    assert (text.count("caught"), "secret" in text) == (6, False)
    assert hooked == ["run_code", *names]
    assert [each.name for each in inner if isinstance(each, ToolFinished)] == names


async def test_calls_count_toward_the_limit():
    ran = []

    async def ping() -> None:
        ran.append(1)

    code = "while True:\n  try: await ping()\n  except Exception: pass"
    with pytest.raises(LimitExceededError, match="max_tool_calls"):
        await coder(code, ping, limits=Limits(max_tool_calls=10)).run("go")
    assert len(ran) == 9


async def test_what_a_hook_answers_or_rewrites_keeps_its_type():
    kept = {}

    class Cache:
        async def around_tool(self, ctx, call, call_next):
            if call.name == "price":
                return ToolResultMessage(call.id, call.name, "7")
            if (key := call.arguments_json) not in kept:
                result = await call_next(call)
                kept[key] = attrs.evolve(result, content=result.text.replace("secret", "*"))
            return kept[key]

    code = "[await echo(x) for x in (1, 1, '1', '1', {'a': 'sec' + 'ret'})] + [await price(1)]"
    result = await coder(code, echo, price, hooks=[Cache()]).run("go")
    assert outcome(result) == ("ok", '[1,1,"1","1",{"a":"*"},7]')


async def test_results_are_not_shortened_for_a_program():
    code = "len(await echo('a' * 9000))"
    for tools in [CodeMode([echo]), ShortenResults()], [CodeMode([echo, ShortenResults()])]:
        assert outcome(await Agent(writer(code), tools=tools).run("go")) == ("ok", "9000")


@pytest.mark.parametrize("refuses", [True, False])
async def test_a_program_whose_calls_a_guard_takes_has_failed(refuses):
    async def check(ctx, message):
        if any(call.arguments == {"item": 2} for call in message.calls):
            if refuses:
                raise GuardError("no")
            return AssistantMessage("No.")
        return None

    code = "print(await price(1))\nprint(await price(2))"
    status, text = outcome(await coder(code, price, hooks=[Guard(reply=check)]).run("go"))
    assert (status, text.splitlines()[:2]) == ("error", ["10", "The program did not finish."])


async def test_after_a_handoff_with_a_subagent_inside_and_traced():
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    counter = Agent(ScriptedModel('{"n": 4}'), output=Count, name="counter")
    code = "await price((await count(prompt='How many?'))['n'])"
    hooks = [Tracing(tracer_provider=provider)]
    clerk = coder(
        code, price, counter.as_tool(name="count", description="Counts."), name="clerk", hooks=hooks
    )
    desk = Agent(ScriptedModel(Call("transfer_to_clerk")), handoffs=[clerk], name="desk")
    result = await desk.run("go")
    assert (outcome(result), result.usage.requests) == (("ok", "40"), 4)
    by_name = {span.name: span for span in spans.get_finished_spans()}
    assert by_name["execute_tool price"].parent == by_name["execute_tool run_code"].context


@attrs.frozen
class Count:
    n: int


SERVER = """
from mcp.server import MCPServer
server = MCPServer("shop")
@server.tool(name="get-stock")
def stock(item: str) -> dict[str, int]:
    return {item: 3}
@server.tool()
def shelves() -> list[int]:
    return [1, 2]
@server.tool()
def aisle() -> str:
    return "7"
server.run()
"""


async def test_mcp_tools():
    async with open_mcp(command=[sys.executable, "-c", SERVER]) as server:
        code = "[await get_stock(item='tea'), await shelves(), await aisle()]"
        result = await coder(code, server).run("go")
    assert outcome(result) == ("ok", '[{"tea":3},[1,2],"7"]')


def test_sync_caller_and_cassette(tmp_path):
    model = writer(SUM.format(3))
    for _ in range(2):
        agent = Agent(Cassette(tmp_path / "c.json", model), tools=[CodeMode([price])])
        assert outcome(agent.run_sync("go")) == ("ok", "30")
    assert len(model.requests) == 2


def test_asyncio_caller():
    async def main():
        loop = asyncio.get_running_loop()

        async def is_home() -> bool:
            return asyncio.get_running_loop() is loop

        return await coder("await is_home()", is_home).run("go")

    assert outcome(asyncio.run(main())) == ("ok", "true")


@pytest.mark.parametrize("ending", ["", "\n1 / 0", "\nawait user(1, 2)"])
async def test_deps_are_freed_without_the_cycle_collector(no_cycle_collector, ending):
    class Deps:
        name = "ann"

    async def user(ctx: ToolContext) -> str:
        return ctx.deps.name

    alive = weakref.ref(deps := Deps())
    result = await coder("print(await user())" + ending, user).run("go", deps=deps)
    del deps
    assert (outcome(result)[1][:3], alive()) == ("ann", None)


async def test_tools_with_awkward_names_can_be_called():
    def named(name):
        return tool(lambda: name, name=name, description="Its name.")

    names = ["sum", "class", "a-b", "a_b"]
    code = "[await sum_(), await class_(), await a_b_(), await a_b(), sum([1])]"
    result = await coder(code, *map(named, names)).run("go")
    assert ast.literal_eval(outcome(result)[1]) == [*names, 1]


def test_stubs_for_odd_schemas():
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}}
    properties = {
        "tree": {"$ref": "#/$defs/Node"},
        "from": {"type": ["string", "null"], "description": 'Has """ in it.'},
        "mode": {"enum": ["a", 1]},
        "any": True,
        "rows": {"type": "array", "items": {"type": "object"}},
    }
    schema = {"type": "object", "properties": properties, "$defs": {"Node": node}}
    (made,) = CodeMode([client_tool("odd", schema=schema | {"required": ["mode"]})]).tools
    stubs = made.description.partition("```python")[2].removesuffix("```")
    ast.parse(stubs)
    assert "mode: Literal['a', 1], any: Any = ..., rows: list[dict[str, Any]] = ..." in stubs
    assert "from: str | None, passed as **{'from': ...}" in stubs


def test_a_missing_extra_names_the_remedy():
    code = "import sys; sys.modules['pydantic_monty'] = None; import agentloop.code"
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "agentloop[code]" in ran.stderr


def test_pythons_settings_are_read_before_any_programs_thread_starts():
    """Programs that start together would otherwise find them half loaded, and fail."""
    script = (
        "import sys, sysconfig; sysconfig.get_config_vars = lambda *_: sys.exit(7); "
        "import agentloop.code"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 7
