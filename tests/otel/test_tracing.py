"""Spans, as the SDK's in-memory exporter sees them."""

import json
import subprocess
import sys
from importlib.metadata import version
from urllib.parse import urlsplit

import pytest
import trio
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from agentloop import Agent, ModelError, ToolError, Usage, UserMessage, open_scheduler
from agentloop._scheduler.scheduler import hand_over
from agentloop.hooks import TrimHistory
from agentloop.models import OpenAIChat, Retry
from agentloop.otel import Tracing
from agentloop.store import open_store
from agentloop.testing import Call, ScriptedModel, Wait, open_model_server
from tests.wire.harness import chunk, play, sse

SDK_VERSION = tuple(map(int, version("opentelemetry-sdk").split(".")[:2]))


@pytest.fixture
def provider():
    provider = TracerProvider(shutdown_on_exit=False)
    exporter = InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    provider.spans = exporter.get_finished_spans
    return provider


def paths(spans):
    by_id = {span.context.span_id: span for span in spans}

    def path(span):
        return f"{path(by_id[span.parent.span_id])}/{span.name}" if span.parent else span.name

    return sorted(map(path, spans))


async def test_nesting_under_concurrency(provider, autojump_clock):
    """Interleaved turns, threads and sub-agents each nest under their own caller."""
    tracer, hooks = provider.get_tracer("test"), [Tracing(tracer_provider=provider)]
    child = Agent(ScriptedModel(lambda _: [Wait(1), "ok"], name="c"), hooks=hooks)

    def blocking() -> None:
        tracer.start_span("thread").end()

    async def delegate() -> None:
        await child.run("go")

    calls = [Wait(1), Call("blocking"), Call("delegate")]
    model = ScriptedModel(lambda request: calls if request.step == 1 else "ok", name="p")
    agent = Agent(model, tools=[blocking, delegate], hooks=hooks)

    async def serve(name):
        with tracer.start_as_current_span(name) as span:
            async with agent.open_turn("go") as turn:
                async for _ in turn:
                    assert trace.get_current_span() is span

    async with trio.open_nursery() as nursery:
        for name in "abc":
            nursery.start_soon(serve, name)
    inside = ["", "/chat p", "/chat p", "/execute_tool blocking", "/execute_tool blocking/thread"]
    inside += [f"/execute_tool delegate{end}" for end in ("", "/invoke_agent")]
    inside += ["/execute_tool delegate/invoke_agent/chat c"]
    expected = [*"abc", *(f"{name}/invoke_agent{end}" for name in "abc" for end in inside)]
    assert paths(provider.spans()) == sorted(expected)


async def test_usage_and_attempts(provider, autojump_clock):
    """Each request has a span with its own usage, whether a retry or an outer hook made it."""
    model = ScriptedModel(
        [Usage(input_tokens=1), ModelError("Busy.", kind="server")],
        [Usage(input_tokens=2), ModelError("Long.", kind="context_overflow")],
        ["ok", Usage(input_tokens=4, output_tokens=3, cache_read_tokens=2)],
        retry=Retry(attempts=2),
    )
    hooks = [TrimHistory(max_tokens=9999), Tracing(tracer_provider=provider, agent_name="desk")]
    await Agent(model, hooks=hooks).run("go", history=[UserMessage("x" * 999)])
    seen = [span.attributes for span in provider.spans()]
    assert [a["gen_ai.usage.input_tokens"] for a in seen] == [1, 2, 4, 7]
    errors = [a.get("error.type") for a in seen]
    assert errors == ["model_server", "model_context_overflow", None, None]
    assert seen[2]["gen_ai.usage.cache_read.input_tokens"] == 2
    assert seen[2]["gen_ai.response.finish_reasons"] == ("stop",)
    assert provider.spans()[-1].name == "invoke_agent desk"


@pytest.mark.parametrize("reason", ["enough", "cancelled"])
@pytest.mark.parametrize(("reply", "count"), [(Wait(99), 2), (Call("hang"), 3)])
async def test_stopped_turn(provider, autojump_clock, reason, reply, count):
    """Every span ends, and none is an error."""

    async def hang() -> None:
        await trio.sleep_forever()

    agent = Agent(ScriptedModel(reply), tools=[hang], hooks=[Tracing(tracer_provider=provider)])
    with trio.move_on_after(2):
        async with agent.open_turn("go") as turn:
            await trio.sleep(1)
            if reason == "enough":
                turn.stop(reason)
            await turn.wait()
    spans = provider.spans()
    assert [span.status.status_code for span in spans] == [trace.StatusCode.UNSET] * count
    assert [span.attributes["agentloop.stop_reason"] for span in spans[-2:]] == [reason] * 2
    assert spans[-1].attributes["agentloop.turn.status"] == "stopped"


@pytest.mark.parametrize("content", [False, True])
async def test_content_is_opt_in(provider, content):
    """Content appears only when asked for, keys never, and all names are the conventions'."""

    async def echo(text: str) -> str:
        return text

    async def refuse() -> None:
        raise ToolError("PRIVATE")

    calls = ["PRIVATE", Call("echo", {"text": "PRIVATE"}), Call("refuse")]
    failure = ModelError("PRIVATE sk-0123456789", kind="bad_request", status=400)
    async with open_model_server(calls, failure) as server:
        model = OpenAIChat("m", base_url=server.base_url, api_key="sk-0123456789", max_tokens=9)
        hooks = [Tracing(tracer_provider=provider, content=content)]
        with pytest.raises(ModelError):
            await Agent(model, tools=[echo, refuse], instructions="PRIVATE", hooks=hooks).run(
                "PRIVATE"
            )
    spans = provider.spans()
    assert ["PRIVATE" in span.to_json() for span in spans] == [content] * 5
    assert not any("sk-0123" in span.to_json() for span in spans)
    errors = [s.attributes["error.type"] for s in spans if not s.status.is_ok]
    assert errors == ["tool_error", "model_bad_request", "model_bad_request"]
    assert spans[0].attributes["gen_ai.provider.name"] == "openai"
    used = {key for span in spans for key in span.attributes if key.startswith("gen_ai.")}
    if SDK_VERSION >= (1, 46):  # an older SDK brings an older list of names
        assert used <= {name for name in vars(gen_ai_attributes).values() if isinstance(name, str)}


async def test_content_is_bounded(provider):
    """A long history is cut to valid JSON that ends with the prompt."""
    agent = Agent(ScriptedModel("ok"), hooks=[Tracing(tracer_provider=provider, content=True)])
    await agent.run("last", history=[UserMessage("é" * 50_000)] * 50)
    recorded = provider.spans()[0].attributes["gen_ai.input.messages"]
    assert 50_000 < len(recorded.encode()) <= 65_536
    assert json.loads(recorded)[-1]["parts"] == [{"type": "text", "content": "last"}]


def test_missing_extra_is_named():
    """Without OpenTelemetry, the import says what to install."""
    code = "import sys; sys.modules['opentelemetry'] = None; import agentloop.otel"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "[otel]" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("conversation_id", ["c1", None])
async def test_every_span_names_its_conversation(provider, tmp_path, conversation_id):
    """So do a tool's and a sub-agent's, and those of a turn that another owner resumes."""
    hooks, asked = [Tracing(tracer_provider=provider)], trio.Event()
    child = Agent(ScriptedModel("ok"), hooks=hooks)

    async def delegate() -> None:
        await child.run("go")

    def stall(request):
        asked.set()
        return [Wait(1000)]

    async with open_store(tmp_path / "chat.db") as store:
        async with open_scheduler(store=store) as scheduler:
            agent = Agent(ScriptedModel(stall), hooks=hooks)
            await scheduler.start_turn(agent, "go", turn_id="t1", conversation_id=conversation_id)
            await asked.wait()
            await hand_over(scheduler)
        async with open_scheduler(store=store) as scheduler:
            agent = Agent(ScriptedModel(Call("delegate"), "ok"), tools=[delegate], hooks=hooks)
            await (await scheduler.resume_turn(agent, "t1")).wait()
    named = [span.attributes["gen_ai.conversation.id"] for span in provider.spans()]
    assert named == [conversation_id or "t1"] * 8


async def test_a_chat_span_names_the_response(provider):
    """The model behind an alias shows beside the one that was asked for."""
    body = sse(chunk("stop", content="Hi") | {"id": "r1", "model": "m-1"})
    await play([body], hooks=[Tracing(tracer_provider=provider)])
    names = ("request.model", "response.model", "response.id", "conversation.id")
    attributes = provider.spans()[0].attributes
    assert [attributes.get(f"gen_ai.{name}") for name in names] == ["m", "m-1", "r1", None]


async def test_a_traced_url_is_not_left_in_the_standard_cache(provider):
    """`urlsplit` remembers what it is given, which would keep a password after its model."""
    async with open_model_server("Hello.") as server:
        url = server.base_url.replace("://", "://user:hunter2@")
        model = OpenAIChat("m", base_url=url)
        await Agent(model, hooks=[Tracing(tracer_provider=provider)]).run("go")
    assert {span.attributes["server.address"] for span in provider.spans()} == {"127.0.0.1"}
    hits = urlsplit.cache_info().hits
    urlsplit(url)
    assert urlsplit.cache_info().hits == hits
