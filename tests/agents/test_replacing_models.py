"""Copies for a tenant: nothing reachable stays on our model, and no secret of ours follows."""

import functools
import gc
import weakref
from types import SimpleNamespace

import httpx
import pytest

from agentloop import Agent, Approve, AssistantMessage, ConfigError, UserMessage, tool
from agentloop.code import CodeMode
from agentloop.hooks import CompactHistory
from agentloop.models import Bedrock, Fallback, OpenAIChat, Retry, Vertex, WebSearch, make_model
from agentloop.testing import Call, ScriptedModel, open_model_server
from tests.support import tool_results

ASK = Call("clerk", {"prompt": "Look."})
PROGRAM = Call("run_code", {"code": "await clerk(prompt='Look.')"})


def saying(text):
    return ScriptedModel(lambda request: text, name=text)


def toolset(*tools):
    return SimpleNamespace(tools=list(tools), instructions="Ask the clerk.")


@pytest.mark.parametrize(
    ("hold", "calls"),
    [
        (lambda x: x, [ASK]),
        (lambda x: tool(x, timeout=5), [ASK]),
        (lambda x: tool(functools.partial(x, prompt="Look."), name="clerk"), [Call("clerk")]),
        (lambda x: tool(x, deferred=True), [Call("search_tools", {"query": "clerk"}), ASK]),
        (toolset, [ASK]),
        (lambda x: CodeMode([x]), [PROGRAM]),
        (lambda x: CodeMode(toolset(x)), [PROGRAM]),
        (lambda x: toolset(*CodeMode([x]).tools), [PROGRAM]),
    ],
)
async def test_a_subagent_is_reached_however_it_is_held(hold, calls):
    """Also in a copy of a copy, and the first agent is left as it was."""
    lead = Agent(ScriptedModel(), tools=[hold(Agent(saying("ours"), name="clerk").as_tool())])
    once = lead.replace_models(lambda old: saying(f"{old.name} 1"))
    twice = once.replace_models(lambda old: saying(f"{old.name} 2"))
    for agent, said in (twice, "ours 1 2"), (once, "ours 1"), (lead, "ours"):
        result = await agent.replace(model=ScriptedModel(*calls, "Done.")).run("go")
        assert tool_results(result)[-1].text == said


async def test_a_copied_toolset_keeps_its_instructions():
    await Agent(saying("ours"), tools=toolset()).replace_models(theirs := saying("a")).run("go")
    assert theirs.requests[0].instructions == "Ask the clerk."


@pytest.mark.parametrize("get", [lambda x: x, Agent.replace], ids=["same", "made anew"])
async def test_each_copy_made_in_a_loop_has_its_own_tenants_models(get):
    """Though the handoffs are lazy and go in a circle, and the function's variable moves on."""
    clerk = Agent(saying("ours"), name="clerk")
    front = Agent(saying("ours"), name="front", handoffs=lambda: [get(billing)])
    billing = Agent(saying("ours"), name="billing", tools=[clerk.as_tool()], handoffs=[front])
    copies = {}
    for tenant in "ann", "bob":
        model = ScriptedModel(
            Call("transfer_to_billing"), ASK, "", Call("transfer_to_front"), tenant
        )
        copies[tenant] = front.replace_models(lambda old: model)  # noqa: B023
    assert [(await each.run("go")).output for each in copies.values()] == ["ann", "bob"]


async def test_agents_that_appear_later_are_reached_and_not_kept():
    tools = toolset()
    front = Agent(saying("ours"), tools=tools, handoffs=lambda: [billing])
    copy = front.replace_models(ScriptedModel(ASK, "Found.", Call("transfer_to_billing"), "theirs"))
    billing = Agent(saying("ours"), name="billing")
    tools.tools.append((clerk := Agent(saying("ours"), name="clerk")).as_tool())
    result = await copy.run("go")
    assert (tool_results(result)[0].text, result.output) == ("Found.", "theirs")
    tools.tools.append(Agent(saying("ours"), name="passing").as_tool())
    passing = weakref.ref(tools.tools[-1].function.__self__.get_agent())
    assert len(copy.tools[0].tools) == 2
    del tools.tools[-1]
    assert (len(copy.tools[0].tools), clerk.model.requests) == (1, [])
    gc.collect()
    assert passing() is None


async def test_circles_through_a_toolset_or_new_agents_end():
    def make():
        return Agent(saying("ours"), name="clerk", tools=tools, handoffs=lambda: [make()])

    tools = toolset()
    tools.tools.append((agent := make()).as_tool())
    result = await agent.replace_models(ScriptedModel(ASK, "inner", "outer")).run("go")
    assert (tool_results(result)[0].text, result.output) == ("inner", "outer")


async def test_a_shared_toolsets_hook_still_runs_once():
    class Counter:
        tools, count = (), 0

        async def around_model(self, ctx, request, call_next):
            self.count += 1
            return await call_next(request)

    counter = Counter()
    agent = Agent(saying("ours"), tools=[counter, WebSearch()], hooks=[counter])
    await agent.replace_models(theirs := saying("theirs")).run("go")
    assert (counter.count, theirs.requests[0].web_search) == (1, True)


async def test_the_summariser_and_each_fallback_are_replaced():
    ours = saying("summary")
    agent = Agent(Fallback(saying("a"), saying("b")), hooks=[CompactHistory(ours, max_tokens=500)])
    made = {}
    copy = agent.replace_models(lambda old: made.setdefault(old.name, saying(old.name.upper())))
    await copy.run("go", history=[UserMessage("word " * 50), AssistantMessage("Yes.")] * 10)
    assert [each.name for each in copy.model.models] == ["A", "B"]
    assert made["summary"].requests
    assert not ours.requests


@pytest.mark.parametrize("wrong", [None, OpenAIChat, lambda old: None, "no-provider"])
def test_what_gives_no_model_is_refused(wrong):
    with pytest.raises(ConfigError):
        Agent(saying("ours")).replace_models(wrong)


async def test_a_models_copy_sends_only_the_key_that_it_was_given(monkeypatch):
    async with open_model_server(lambda request: "Hi.") as server:
        monkeypatch.setenv("GROQ_API_KEY", "ours")
        monkeypatch.setenv("GROQ_BASE_URL", server.base_url)
        ours = make_model("groq:m", temperature=0.5, retry=Retry(attempts=1))
        copies = [{}, {"api_key": "theirs"}, {"api_key": None}, {"base_url": server.base_url}]
        for options in copies:
            await Agent(ours.replace(**options)).run("go")
    sent = [each.get("authorization") for each in server.headers]
    assert sent == ["Bearer ours", "Bearer theirs", None, None]
    assert ours.replace(max_tokens=5) == make_model(
        "groq:m", temperature=0.5, retry=Retry(attempts=1), max_tokens=5
    )


CREDENTIALS = SimpleNamespace(refresh=None, get_credentials=None)
URL = {"base_url": "http://127.0.0.1:1"}


@pytest.mark.parametrize(
    ("kind", "secret", "value", "move"),
    [
        (OpenAIChat, "api_key", "ours", URL),
        (OpenAIChat, "api_key", lambda: "ours", {"provider": "groq"}),
        (OpenAIChat, "extra_headers", {"x-key": "ours"}, URL),
        (OpenAIChat, "client", httpx.AsyncClient(verify=False, headers={"x-key": "ours"}), URL),
        (OpenAIChat, "client", httpx.AsyncClient(verify=False, auth=("a", "ours")), URL),
        (OpenAIChat, "extra_body", {"tools": [{"type": "mcp", "authorization": "ours"}]}, URL),
        (Bedrock, "credentials", CREDENTIALS, URL),
        (Vertex, "credentials", CREDENTIALS, URL),
    ],
)
def test_no_secret_follows_to_another_server(kind, secret, value, move):
    ours = kind("m", **{secret: value})
    with pytest.raises(ConfigError, match=f"{secret}=") as caught:
        ours.replace(**move)
    assert "ours" not in str(caught.value)
    assert not getattr(ours.replace(**move, **{secret: None}), secret)
    assert getattr(ours.replace(max_tokens=5), secret) == value


@pytest.mark.parametrize("kind", [Bedrock, Vertex])
def test_a_tenant_with_no_credentials_does_not_get_the_environments(kind):
    assert kind("m", credentials=CREDENTIALS).replace(credentials=None) == kind("m", api_key=None)
    assert kind("m", credentials=CREDENTIALS).replace(api_key="k") == kind("m", api_key="k")
    assert kind("m", api_key="k").replace(credentials=CREDENTIALS).credentials is CREDENTIALS
    with pytest.raises(ConfigError, match="api_key="):
        kind("m", **URL).replace(base_url=None)


@pytest.mark.parametrize("change", [{"api_key": "theirs"}, {"credentials": None}])
@pytest.mark.parametrize(
    ("secret", "value"),
    [
        ("extra_headers", {"Authorization": "Bearer ours"}),
        ("extra_headers", {"api-key": "ours"}),
        ("client", httpx.AsyncClient(verify=False, headers={"X-Api-Key": "ours"})),
        ("client", httpx.AsyncClient(verify=False, auth=("a", "ours"))),
    ],
)
def test_a_key_that_we_send_another_way_does_not_pay_for_a_tenant(secret, value, change):
    ours = Bedrock("m", **{secret: value})
    with pytest.raises(ConfigError, match=f"{secret}="):
        ours.replace(**change)
    assert getattr(ours.replace(**change, **{secret: value}), secret)
    assert Bedrock("m", extra_headers={"x-title": "App"}).replace(**change).extra_headers


def test_only_what_a_client_sends_everywhere_is_its_secret():
    """A provider's cookie comes with its first reply, and goes only back to it."""
    ours = OpenAIChat("m", client=(client := httpx.AsyncClient(verify=False)))
    client.cookies.set("visit", "1", domain="api.openai.com")
    assert ours.replace(**URL).client is client
    client.cookies.set("session", "ours")
    with pytest.raises(ConfigError, match="client="):
        ours.replace(**URL)
    signing = httpx.AsyncClient(verify=False, event_hooks={"request": [print]})
    with pytest.raises(ConfigError, match="client="):
        ours.replace(client=signing).replace(**URL)


@pytest.mark.parametrize("hold", [toolset, lambda x: CodeMode(toolset(x))])
async def test_a_copy_builds_no_schema_or_stub_again(hold):
    class Shop:
        def stock(self, item: str) -> int:
            return 3

    agent = Agent(ScriptedModel("Hi."), tools=hold(Shop().stock))
    copy = agent.replace_models(ScriptedModel("Hi."))
    for each in agent, copy:
        await each.run("go")
    [ours], [theirs] = (each.model.requests[0].tools for each in (agent, copy))
    assert ours is theirs


async def test_a_tenants_copies_share_remembered_summaries_and_no_one_else_does():
    hook = CompactHistory(saying("ours"), max_tokens=500, max_summaries=5)
    agent, asked = Agent(saying("ours"), hooks=[hook]), []
    history = [UserMessage("word " * 50), AssistantMessage("Yes.")] * 10
    for model in (ann := saying("ann")), ann, saying("bob"):
        before = len(model.requests)
        await agent.replace_models(model).run("go", history=history)
        asked.append(len(model.requests) - before)
    assert asked[0] == asked[2] > asked[1] == 1


@pytest.mark.parametrize(("hold", "ask"), [(toolset, ASK), (lambda x: CodeMode([x]), PROGRAM)])
async def test_a_subagent_that_paused_in_one_copy_goes_on_in_another(hold, ask):
    pay = tool(lambda: "paid", name="pay", needs_approval=True)
    clerk = Agent(saying("ours"), name="clerk", tools=[pay])
    lead = Agent(saying("ours"), tools=hold(clerk.as_tool()))
    paused = await lead.replace_models(ScriptedModel(ask, Call("pay"))).run("go")
    result = await lead.replace_models(ScriptedModel("Paid.", "Done.")).run(
        None, history=paused.messages, answers={paused.pending[-1].id: Approve()}
    )
    assert (tool_results(result)[-1].text, result.output) == ("Paid.", "Done.")
