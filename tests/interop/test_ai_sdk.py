"""npm's `ai` package against `protocol="ai-sdk"`, on hypercorn."""

import json
import math
from pathlib import Path

import pytest
import trio

from agentloop import (
    Agent,
    Citation,
    GuardError,
    HostedToolCalled,
    ModelError,
    ReasoningPart,
    TextPart,
    ToolContext,
    client_tool,
    tool,
)
from agentloop.hooks import Guard
from agentloop.models import Retry
from agentloop.testing import Call, ScriptedModel, Wait
from tests.asgi.support import serving

CHAT = Path(__file__).with_name("ai_sdk_chat.mjs").read_text(encoding="utf-8")
HI = 'await chat.sendMessage({ text: "Hi" }); await look();'
REFUND = Call("refund", {"euros": 9}, id="r")
ASKED, PAID = ("refund", "approval-requested", None), ("refund", "output-available", "paid 9")


async def search(ctx: ToolContext, query: str) -> dict:
    await ctx.emit("progress", 50)
    return {"found": query}


async def hang() -> str:
    await trio.sleep_forever()


@tool(needs_approval=True)
async def refund(euros: int) -> str:
    return f"paid {euros}"


@pytest.fixture
def drive(node, node_modules, tmp_path):
    async def run(agent, script, **options):
        script = f"{CHAT}{script}\nconsole.log(JSON.stringify(seen));"
        async with serving(agent, tmp_path, protocol="ai-sdk", **options) as client:
            with trio.fail_after(60):
                done = await trio.run_process(
                    [node, "--input-type=module", "--eval", script, str(client.base_url)],
                    cwd=node_modules.parent,
                    capture_stdout=True,
                    capture_stderr=True,
                    check=False,
                )
        assert (done.returncode, done.stderr.decode()) == (0, "")
        return json.loads(done.stdout)

    return run


def gist(messages):
    """Each message's parts: a text as itself, and a call as its name, state and output."""
    return [
        [
            (part["type"].removeprefix("tool-"), part["state"], part.get("output"))
            if "toolCallId" in part
            else part.get("text", part["type"])
            for part in message["parts"]
            if part["type"] != "step-start"
        ]
        for message in messages
    ]


def agreed(seen, errors=()):
    """The gist at each look, which a reload must not change."""

    def outline(messages):
        return [
            (
                each["id"],
                each.get("metadata", {}).get("status"),
                [(part["type"], part.get("input")) for part in each["parts"]],
            )
            for each in messages
        ]

    assert seen["errors"] == list(errors)
    for look in seen["looks"]:
        assert gist(look["shown"]) == gist(look["stored"])
        assert outline(look["shown"]) == outline(look["stored"])
    return [gist(look["shown"]) for look in seen["looks"]]


async def test_reasoning_text_tools_and_a_picture(drive):
    """The server's tools never reach onToolCall, and a bad call shows as an error."""
    calls = [Call("search", {"query": "a"}), Call("missing")]
    model = ScriptedModel([ReasoningPart("Hm."), "Let me ", "see.", *calls], "Found.", "A dot.")
    picture = '{ type: "file", mediaType: "image/png", url: "data:image/png;base64,AAAA" }'
    script = f'{HI} await chat.sendMessage({{ text: "And?", files: [{picture}] }}); await look();'
    seen = await drive(Agent(model, tools=[search]), script)
    results = [("search", "output-available", {"found": "a"}), ("missing", "output-error", None)]
    assert agreed(seen)[-1] == [
        ["Hi"],
        ["Hm.", "Let me see.", *results, "Found."],
        ["file", "And?"],
        ["A dot."],
    ]
    assert (seen["toolCalls"], seen["data"], seen["posts"]) == ([], [["data-progress", 50]], 2)
    assert model.requests[-1].messages[-1].content[0].data == bytes(3)


@pytest.mark.parametrize("is_the_agents", [False, True])
async def test_a_client_tool(drive, is_the_agents):
    """Declared by the agent or the page, it runs once, and its output is posted once."""
    model = ScriptedModel(Call("locate", {"exact": True}, id="c"), "In Oslo.")
    declared = 'chat = open([], { body: { tools: [{ name: "locate" }] } });'
    answer = 'chat.addToolOutput({ tool: "locate", toolCallId: "c", output: { city: "Oslo" } })'
    agent = Agent(model)
    if is_the_agents:
        agent, declared = agent.replace(tools=[client_tool("locate", description="Where.")]), ""
    seen = await drive(agent, f"{declared}{HI} await posting(() => {answer}); await look();")
    paused, done = agreed(seen)
    assert paused[1] == [("locate", "input-available", None)]
    assert done[1:] == [[("locate", "output-available", {"city": "Oslo"}), "In Oslo."]]
    assert [call["input"] for call in seen["toolCalls"]] == [{"exact": True}]
    assert (seen["posts"], model.requests[1].messages[-1].text) == (2, '{"city":"Oslo"}')


async def test_an_approval_and_after_a_reload_a_denial(drive):
    """Both go on in the same assistant message, and the model hears the reason."""
    model = ScriptedModel(REFUND, Call("refund", {"euros": 5}, id="s"), "Done.")
    script = """await approve("r"); await look();
        chat = open(await load()); await approve("s", false, "Too much."); await look();"""
    seen = await drive(Agent(model, tools=[refund]), HI + script)
    denied = ("refund", "output-denied", None)
    assert [x[1:] for x in agreed(seen)] == [[[ASKED]], [[PAID, ASKED]], [[PAID, denied, "Done."]]]
    assert "Too much." in model.requests[-1].messages[-1].text
    assert seen["toolCalls"] == []


async def test_answers_one_at_a_time(drive):
    """Each call keeps its own state, and the client's tool is not run again at the second pause."""
    calls = [Call("search", {"query": "a"}), REFUND, Call("locate", id="c")]
    tools = [search, refund, client_tool("locate", description="Where.")]
    script = """await chat.addToolApprovalResponse({ id: "r", approved: true });
        await chat.sendMessage(); await look();
        const given = { tool: "locate", toolCallId: "c", output: "Oslo" };
        await posting(() => chat.addToolOutput(given)); await look();"""
    seen = await drive(Agent(ScriptedModel(calls, "Done."), tools=tools), HI + script)
    assert [look[1][1:] for look in agreed(seen)] == [
        [ASKED, ("locate", "input-available", None)],
        [PAID, ("locate", "input-available", None)],
        [PAID, ("locate", "output-available", "Oslo"), "Done."],
    ]
    assert (len(seen["toolCalls"]), seen["posts"]) == (1, 3)


@pytest.mark.parametrize("by", ["route", "disconnect"])
async def test_a_stop(drive, by):
    """A call that was cut off never looks pending, and the chat goes on."""
    stop = "await stopTurn();" if by == "route" else "await chat.stop(); await chat.resumeStream();"
    script = f"""const sent = chat.sendMessage({{ text: "Hi" }}); await shows("input-available");
        {stop} await sent; chat = {"chat" if by == "route" else "open(await load())"}; await look();
        await chat.sendMessage({{ text: "On" }}); await look();"""
    agent = Agent(ScriptedModel(["Wait.", Call("hang")], "Yes."), tools=[hang])
    seen = await drive(agent, script, stop_on_disconnect=by == "disconnect")
    cut = ("hang", "output-error", None)
    assert agreed(seen)[-1] == [["Hi"], ["Wait.", cut], ["On"], ["Yes."]]
    stopped = seen["looks"][0]["shown"][1]
    assert stopped["metadata"]["status"] == "stopped"
    assert "may have had effects" in stopped["parts"][-1]["errorText"]


@pytest.mark.parametrize("page", ["chat", "open(await load())"])
async def test_resuming_a_stream(drive, page):
    """On the same page or a reloaded one the message is whole, with what came before its pause."""
    model = ScriptedModel(["First.", REFUND], ["Half", Wait(math.inf)])
    script = f"""await chat.resumeStream(); {HI} await approve("r"); await shows("Half");
        await chat.stop(); chat = {page};
        const resumed = chat.resumeStream(); await until(() => chat.status === "streaming");
        await shows("Half"); await stopTurn(); await resumed; await look();
        await chat.resumeStream(); await look();"""
    seen = await drive(Agent(model, tools=[refund]), script)
    assert agreed(seen)[1:] == [[["Hi"], ["First.", PAID, "Half"]]] * 2
    assert seen["posts"] == 2


async def test_regenerating_and_editing(drive):
    """Each replaces what followed the message, however alike the requests are."""
    model = ScriptedModel("One.", "Two.", "Three.", "Four.")
    script = """await chat.regenerate(); await look(); await chat.regenerate(); await look();
        await chat.sendMessage({ text: "Ho", messageId: chat.messages[0].id }); await look();"""
    assert agreed(await drive(Agent(model), HI + script, allow_edits=True)) == [
        [["Hi"], ["One."]],
        [["Hi"], ["Two."]],
        [["Hi"], ["Three."]],
        [["Ho"], ["Four."]],
    ]
    assert [len(request.messages) for request in model.requests] == [1] * 4


async def test_a_failure_and_trying_again(drive):
    """The provider's words stay on the server, and regenerate needs no allow_edits here."""
    model = ScriptedModel(ModelError("http://internal.test said no", kind="auth"), "Better.")
    seen = await drive(Agent(model), f"{HI} await chat.regenerate(); await look();")
    assert seen["errors"] == ["The turn failed (model_auth). The server's log has the cause."]
    failed, retried = seen["looks"]
    for view in ("shown", "stored"):
        assert failed[view][1]["metadata"]["error"]["code"] == "model_auth"
        assert gist(retried[view]) == [["Hi"], ["Better."]]


async def test_a_retry_voids_its_attempt(drive):
    """Neither the failed attempt's text nor its call is left, and the step before it stays."""
    void = ["Wrong.", Call("search", {"query": "x"}), ModelError("Busy.", kind="rate_limit")]
    retry = Retry(attempts=2, initial_delay=0.01)
    model = ScriptedModel(Call("search", {"query": "a"}), void, "Right.", retry=retry)
    seen = await drive(Agent(model, tools=[search]), HI)
    assert agreed(seen) == [[["Hi"], [("search", "output-available", {"found": "a"}), "Right."]]]
    assert seen["data"][-1][0] == "data-agentloop.retrying"


async def test_a_guards_refusal(drive):
    """The user reads its words, and the prompt stays out though the client sends it again."""

    async def on_topic(ctx, message):
        if message.text == "Hi":
            raise GuardError("Orders only.")

    agent = Agent(ScriptedModel(lambda request: "Sure."), hooks=[Guard(prompt=on_topic)])
    seen = await drive(agent, HI + 'await chat.sendMessage({ text: "Order" }); await look();')
    assert seen["errors"] == ["Orders only."]
    assert gist(seen["looks"][1]["shown"]) == [["Hi"], [], ["Order"], ["Sure."]]
    assert gist(seen["looks"][1]["stored"]) == [["Order"], ["Sure."]]


async def test_a_handoff(drive):
    """The page is told who answers now."""
    billing = Agent(ScriptedModel("Billing here."), name="billing", description="Money.")
    seen = await drive(Agent(ScriptedModel(Call("transfer_to_billing")), handoffs=[billing]), HI)
    [[_, [call, text]]] = agreed(seen)
    assert (call[:2], text) == (("transfer_to_billing", "output-available"), "Billing here.")
    assert seen["data"] == [["data-agentloop.handed_off", {"agent": "billing"}]]


@pytest.mark.parametrize("depth", [1, 2])
async def test_a_sub_agents_pauses(drive, depth):
    """Its calls are answered as the parent's own, and the call that waits holds nothing up."""
    again = Call("refund", {"euros": 9}, id="s")
    agent = Agent(ScriptedModel(REFUND, again, "Inner."), tools=[refund])
    for _ in range(depth):
        model = ScriptedModel(["Asking.", Call("helper", {"prompt": "Go."}, id="o")], "Done.")
        agent = Agent(model, tools=[agent.as_tool(name="helper", description="Helps.")])
    inside = "o/" * depth
    script = f'await approve("{inside}r"); await look(); await approve("{inside}s"); await look();'
    seen = await drive(agent, HI + script)
    shown, stored = ([gist(x[view])[1] for x in seen["looks"]] for view in ("shown", "stored"))
    waiting = ["Asking.", *[("helper", "input-available", None)] * depth]
    helped = [("helper", "output-available", text) for text in ["Done.", "Inner."][-depth:]]
    assert shown[:2] == [[*waiting, ASKED], [*waiting, PAID, ASKED]]
    assert shown[2] == ["Asking.", *helped, PAID, PAID, "Done."]
    assert stored == [*shown[:2], ["Asking.", helped[0], PAID, PAID, "Done."]]
    assert (seen["errors"], seen["toolCalls"]) == ([], [])


async def test_searches_and_sources(drive):
    """They outlast a pause, a failed attempt's are taken back, and the client runs nothing."""
    hosted = HostedToolCalled(name="web_search", arguments={"query": "a"})
    cited = [Citation("https://a.example", "A", 0, 2), Citation("https://a.example", "", 3, 5)]
    said = [hosted, "So ", TextPart("it is.", citations=cited)]
    replies = [hosted, ModelError("Busy.", kind="server")], [*said, REFUND], said
    agent = Agent(ScriptedModel(*replies, retry=Retry(initial_delay=0.01)), tools=[refund])
    seen = await drive(agent, f'{HI} await approve("r"); await look();', may_answer=lambda *_: True)
    found = [("web_search", "output-available", None), "So it is."]
    assert agreed(seen)[-1][-1] == [*found, PAID, "source-url", *found, "source-url"]
    shown, stored = (seen["looks"][-1][each][-1]["parts"][-1] for each in ("shown", "stored"))
    assert (shown, shown["title"]) == (stored, "A")
    assert shown["providerMetadata"] == {"agentloop": {"spans": [[3, 5], [6, 8]]}}
    assert (seen["toolCalls"], seen["posts"]) == ([], 2)
