"""npm's AG-UI clients against the app, on hypercorn."""

import json
import math

import trio

from agentloop import Agent, Citation, HostedToolCalled, ReasoningPart, TextPart, ToolContext, tool
from agentloop.testing import Call, ScriptedModel, Wait
from tests.asgi.support import history, serving
from tests.asgi.test_state import add

AG_UI = """
import { HttpAgent } from "@ag-ui/client";
const url = process.argv[1], events = [];
const agent = new HttpAgent({ url, threadId: "t" });
const run = (input = {}, more = {}) =>
  agent.runAgent(input, { onEvent: ({ event }) => void events.push(event), ...more });
agent.addMessage({ id: "m1", role: "user", content: "Hi" });
%s
console.log(JSON.stringify({ events, messages: agent.messages }));
"""
TANSTACK = """
import { ChatClient, fetchServerSentEvents } from "@tanstack/ai-client";
const events = [];
const client = new ChatClient({
  threadId: "t",
  connection: fetchServerSentEvents(process.argv[1]),
  onChunk: (event) => events.push(event),
  onError: (error) => { console.error(error); process.exitCode = 1; },
});
await client.sendMessage("Hi");
await client.sendMessage("Again");
console.log(JSON.stringify({ events, messages: client.getMessages() }));
"""


async def search(ctx: ToolContext, query: str) -> str:
    await ctx.emit("progress", None)
    return f"found {query}"


@tool(needs_approval=True)
async def refund(euros: int) -> str:
    return f"paid {euros}"


async def drive(node, node_modules, folder, script, *replies):
    """The client's events and messages, and the server's messages."""
    child = Agent(ScriptedModel(Call("search", {"query": "b"}), "Inner."), tools=[search])
    tools = [search, refund, add, child.as_tool(name="ask", description="Ask.")]
    agent = Agent(ScriptedModel(*replies), tools=tools)
    async with serving(agent, folder, may_answer=lambda *_: True) as client:
        with trio.fail_after(60):
            done = await trio.run_process(
                [node, "--input-type=module", "--eval", script, str(client.base_url)],
                cwd=node_modules.parent,
                capture_stdout=True,
                capture_stderr=True,
                check=False,
            )
        stored = (await history(client))["messages"]
    assert (done.returncode, done.stderr.decode()) == (0, "")  # it warns of what it cannot read
    seen = json.loads(done.stdout)
    assert seen["events"][-1]["type"] == "RUN_FINISHED"
    return seen["events"], seen["messages"], stored


def essence(messages):
    return [
        (each["role"], each.get("content") or None, each.get("toolCalls"))
        for each in messages
        if "subagentRunId" not in each
    ]


async def test_text_tools_and_a_subagent(node, node_modules, tmp_path):
    """The client ends with the same messages as the store."""
    first = [ReasoningPart("Hm."), "Let me ", "look.", Call("search", {"query": "a"})]
    replies = first, Call("ask", {"prompt": "?"}), "Done."
    script = AG_UI % "await run();"
    events, messages, stored = await drive(node, node_modules, tmp_path, script, *replies)
    assert events[-1]["outcome"] == {"type": "success"}
    assert essence(messages) == essence(stored)
    assert messages[-1]["content"] == "Done."


async def test_stop(node, node_modules, tmp_path):
    """A stop in mid-sentence ends the run as cancelled."""
    script = (
        AG_UI
        % """await run({}, { onTextMessageContentEvent: async () => {
      await fetch(new URL("/threads/t/stop", url), { method: "POST" });
    } });"""
    )
    reply = ["Half", Wait(math.inf)]
    events, messages, _ = await drive(node, node_modules, tmp_path, script, reply)
    assert events[-1]["outcome"] == {"type": "cancelled"}
    assert messages[-1]["content"] == "Half"


async def test_interrupt_and_resume(node, node_modules, tmp_path):
    """The client finds the interrupt, and its edited approval runs the call."""
    script = (
        AG_UI
        % """await run();
    const payload = { approved: true, arguments: { euros: 9 } };
    await run({ resume: agent.pendingInterrupts.map(
      ({ id }) => ({ interruptId: id, status: "resolved", payload })) });"""
    )
    replies = Call("refund", {"euros": 900}), "Done."
    events, messages, _ = await drive(node, node_modules, tmp_path, script, *replies)
    outcomes = [event["outcome"]["type"] for event in events if event["type"] == "RUN_FINISHED"]
    assert outcomes == ["interrupt", "success"]
    assert [message["content"] for message in messages[-2:]] == ["paid 9", "Done."]


async def test_client_tool_context_and_two_messages(node, node_modules, tmp_path):
    """The client ends with what the store shows: its result once, both messages and no context."""
    script = (
        AG_UI
        % """agent.addMessage({ id: "m2", role: "user", content: "Teal or red?" });
    const tools = [{ name: "pick", description: "Pick.", parameters: { type: "object" } }];
    await run({ tools, context: [{ description: "Page", value: "walls" }] });
    agent.addMessage({ id: "m3", role: "tool", toolCallId: "c", content: "teal" });
    await run({ tools, context: [{ description: "Page", value: "doors" }] });"""
    )
    replies = Call("pick", id="c"), "Done."
    _, messages, stored = await drive(node, node_modules, tmp_path, script, *replies)
    assert essence(messages) == essence(stored)
    assert [each.get("content") for each in stored] == ["Hi", "Teal or red?", None, "teal", "Done."]


async def test_tanstack_tool_turn(node, node_modules, tmp_path):
    """TanStack's client completes a tool turn, and then another turn."""
    replies = Call("search", {"query": "a"}), "Done.", "Still here."
    _, messages, stored = await drive(node, node_modules, tmp_path, TANSTACK, *replies)
    parts = [part for message in messages for part in message["parts"]]
    shown = [part["content"] for part in parts if part["type"] in ("text", "tool-result")]
    assert shown == ["Hi", "found a", "Done.", "Again", "Still here."]
    assert [message["content"] for message in stored if "content" in message] == shown


async def test_searches_and_sources(node, node_modules, tmp_path):
    """The events name the client's own message, and say what the stored one does."""
    call = {"name": "web_search", "arguments": {"query": "a"}}
    source = {"url": "https://a.example", "title": "A", "start": 0, "end": 2}
    reply = [HostedToolCalled(**call), TextPart("So.", citations=[Citation(**source)])]
    script = AG_UI % "await run();"
    events, messages, stored = await drive(node, node_modules, tmp_path, script, reply)
    assert essence(messages) == essence(stored)
    named = {"messageId": messages[-1]["id"]}
    assert [(x["name"], x["value"]) for x in events if x["type"] == "CUSTOM"] == [
        ("agentloop.hosted_tool_called", named | call),
        ("agentloop.citations", named | {"citations": [source]}),
    ]
    assert stored[-1]["metadata"] == {"hostedCalls": [call], "citations": [source]}


async def test_shared_state(node, node_modules, tmp_path):
    """It goes round twice, and a new client that joins after the snapshot gets it too."""
    script = (
        AG_UI
        % """const { deepStrictEqual } = await import("node:assert");
    agent.setState({ cart: ["tea"] });
    await run();
    agent.addMessage({ id: "m2", role: "user", content: "More" });
    await run();
    deepStrictEqual(agent.state, { cart: ["tea", "jam", "figs"] });
    const route = new URL("/threads/t/events", url);
    const ids = (await (await fetch(route)).text()).match(/(?<=^id: ).*/gm);
    const headers = { "Last-Event-ID": ids.at(-3) };
    const late = new HttpAgent({ url, threadId: "t", fetch: () => fetch(route, { headers }) });
    await late.runAgent();
    deepStrictEqual(late.state, agent.state);"""
    )
    replies = Call("add", {"item": "jam"}), "Added.", Call("add", {"item": "figs"}), "Done."
    await drive(node, node_modules, tmp_path, script, *replies)


async def test_a_compressing_proxy_holds_nothing_back(node, node_modules, tmp_path):
    """The reply ends only once the client has seen its first word, through Express."""
    script = (
        AG_UI
        % """const { default: express } = await import("express");
    const { default: compression } = await import("compression");
    const { request } = await import("node:http");
    const forward = (req, res) =>
      req.pipe(request(url, { method: "POST", headers: req.headers }, got => {
        got.pipe(res.writeHead(got.statusCode, got.headers));
      }));
    const proxy = express().use(compression(), forward).listen(0, "127.0.0.1");
    await new Promise((resolve) => proxy.on("listening", resolve));
    agent.url = `http://127.0.0.1:${proxy.address().port}/`;
    await run({}, { onTextMessageContentEvent: async () => {
      await fetch(new URL("/threads/t/stop", url), { method: "POST" });
    } });
    proxy.close().closeAllConnections();"""
    )
    _, messages, _ = await drive(node, node_modules, tmp_path, script, ["Half", Wait(math.inf)])
    assert messages[-1]["content"] == "Half"
