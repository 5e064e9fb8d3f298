"""`agentloop acp` in a process of its own, driven by the official Python client."""

import asyncio
import base64
import json
import os
import subprocess
import sys
from pathlib import Path

import acp
import pytest
import trio
from acp import schema

from agentloop import Agent
from agentloop.mcp import open_mcp
from agentloop.store import open_store
from agentloop.testing import Call, ScriptedModel
from tests.cli.support import command

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it uses signals and cat")
APP = Path(__file__).with_name("acp_app.py")
COMMAND = [sys.executable, "-m", "agentloop", "acp"]
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n").decode()
MCP_SERVER = """
import json, os, sys
for line in sys.stdin:
    asked = json.loads(line)
    result = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                       "serverInfo": {"name": "s", "version": "1"}},
        "tools/list": {"tools": [{"name": "where", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [
            {"type": "text", "text": f"{os.getpid()} {os.environ['WORD']} {os.getcwd()}"}]},
    }.get(asked["method"])
    answer = {"result": result} if result else {"error": {"code": -32601, "message": "No."}}
    if "id" in asked:
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], **answer}), flush=True)
"""


def as_text(text):
    return {"type": "text", "text": text}


class Editor:
    """Keeps each update as it was sent, once the schema has passed it with no leniency."""

    def __init__(self, runner, home, target):
        self.run = lambda work: runner.run(asyncio.wait_for(work, 60))
        self.updates, self.questions, self.answers, self.invalid = [], [], [], []
        self.changed, self.home = asyncio.Event(), home
        self.run(self._start(home, target))

    async def _start(self, home, target):
        self.process = await asyncio.create_subprocess_exec(
            *COMMAND,
            f"{APP}:{target}",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"HOME": str(home), "XDG_DATA_HOME": str(home)},
        )
        pipes = self.process.stdin, self.process.stdout
        self.agent = acp.connect_to_agent(self, *pipes, observers=[self._observe])
        self.hello = await self.agent.initialize(protocol_version=acp.PROTOCOL_VERSION)

    def _observe(self, event):
        method, params = event.message.get("method"), event.message.get("params")
        try:
            if method == "session/update":
                schema.SessionNotification.model_validate(params)
                self.updates.append(params["update"])
            elif method == "session/request_permission":
                schema.RequestPermissionRequest.model_validate(params)
                self.questions.append(params)
        except ValueError as error:
            self.invalid.append(error)
        self.changed.set()

    async def session_update(self, **_):
        pass

    async def request_permission(self, **_):
        if not self.answers:
            await asyncio.Event().wait()
        if (answer := self.answers.pop(0)) == "error":
            raise acp.RequestError.internal_error()
        if answer == "cancelled":
            return {"outcome": {"outcome": answer}}
        return {"outcome": {"outcome": "selected", "optionId": answer}}

    def open(self, folder, servers=()):
        opened = self.agent.new_session(cwd=str(folder), mcp_servers=list(servers))
        self.id = self.run(opened).session_id

    def load(self, folder, id):
        self.id, self.updates = id, []
        self.run(self.agent.load_session(cwd=str(folder), session_id=id, mcp_servers=[]))

    def _prompt(self, text, *blocks, answers=()):
        self.updates, self.questions, self.answers = [], [], list(answers)
        return self.agent.prompt(session_id=self.id, prompt=[as_text(text), *blocks])

    def say(self, *prompt, answers=()):
        return self.run(self._prompt(*prompt, answers=answers)).stop_reason

    def begin(self, text):
        """Gives the prompt's task, once it hangs in a tool or on a question."""

        async def begin():
            task = asyncio.ensure_future(self._prompt(text))
            while not (self.questions or ("hang", "in_progress", "") in self.calls):
                self.changed.clear()
                await self.changed.wait()
            return task

        return self.run(begin())

    def text(self, kind="agent_message"):
        chunks = [x["content"] for x in self.updates if x["sessionUpdate"] == f"{kind}_chunk"]
        return "".join(x.get("text", "") for x in chunks)

    @property
    def calls(self):
        """Each call's title, status and text, as an editor would now show them."""
        shown = {}
        for each in self.updates:
            if each["sessionUpdate"] == "tool_call":
                assert each["toolCallId"] not in shown
                shown[each["toolCallId"]] = {"content": [], **each}
            elif each["sessionUpdate"] == "tool_call_update":
                shown[each["toolCallId"]] |= each
        return [
            (x["title"], x["status"], "".join(y["content"]["text"] for y in x["content"]))
            for x in shown.values()
        ]

    def end(self):
        self.process.stdin.close()
        code = self.run(self.process.wait())
        self.run(self.agent.close())
        assert not self.invalid
        return code


@pytest.fixture(scope="module")
def start():
    editors = []

    def start(home, target="agent"):
        editors.append(Editor(runner, home, target))
        return editors[-1]

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        yield start
        for each in editors:
            each.end()


@pytest.fixture(scope="module")
def shared(start, tmp_path_factory):
    """A process takes seconds to start, so this one's end is also the test of a hangup."""
    editor = start(home := tmp_path_factory.mktemp("home"), "in_folder")
    yield editor
    editor.open(home)
    task = editor.begin("ask")
    assert editor.end() == 0
    editor.run(asyncio.wait([task]))
    task.exception()  # the answer may have come after the client closed
    assert_reaped(home)
    assert (home / "closed").exists()


@pytest.fixture
def editor(shared, tmp_path):
    shared.open(tmp_path)
    yield shared
    assert not shared.invalid


def assert_reaped(folder):
    assert (folder / "reaped").exists()
    with pytest.raises(ProcessLookupError):
        os.kill(int((folder / "pid").read_text()), 0)


def test_a_turn_streams_and_no_tool_can_read_stdin(editor, tmp_path):
    assert editor.say("read") == "end_turn"
    assert (editor.text("agent_thought"), editor.text()) == ("Hmm.", "Looking.Done.")
    assert editor.calls == [("read_file a.py", "completed", "stdin: '' b'' 0")]
    (started,) = [x for x in editor.updates if x.get("status") == "in_progress"]
    assert (started["kind"], started["rawInput"]) == ("read", {"path": "a.py"})
    assert started["locations"] == [{"path": str(tmp_path / "a.py")}]


def test_images_and_resources_reach_the_model_and_come_back(editor, tmp_path):
    blocks = [
        {"type": "image", "data": PNG, "mimeType": "image/png"},
        {"type": "resource", "resource": {"uri": "file:///a.py", "text": "x = 1"}},
        {
            "type": "resource",
            "resource": {
                "uri": "file:///b",
                "blob": "JVBERg==",
                "mimeType": "application/pdf",
            },
        },
        {"type": "resource_link", "name": "c.py", "uri": "file:///c.py"},
    ]
    editor.say("echo", *blocks)
    for wanted in "ImagePart(data=<8 bytes>", "a.py]\\nx = 1", "application/pdf", "file:///c.py":
        assert wanted in editor.text()
    editor.load(tmp_path, editor.id)
    again = [x["content"] for x in editor.updates[1:4]]
    assert again == blocks[:3]


def test_permission_is_asked_inside_the_turn(editor, tmp_path):
    assert editor.say("deploy", answers=["allow_once", "reject_once", "allow_tool"]) == "end_turn"
    assert [x["toolCall"]["rawInput"]["target"] for x in editor.questions] == ["a", "b", "c"]
    assert [x[1] for x in editor.calls] == ["completed", "failed", "completed", "completed"]
    editor.say("deploy")
    assert not editor.questions
    editor.open(tmp_path)  # "always" was for the other session; and only a yes allows
    editor.say("deploy", answers=["error", "unknown", "reject_once", "reject_once"])
    assert [x[1] for x in editor.calls] == ["failed"] * 4


def test_always_covers_one_command_and_not_all(editor):
    editor.say("shell", answers=["allow_always", "reject_once"])
    assert [x["toolCall"]["title"] for x in editor.questions] == ["run_shell ls", "run_shell rm"]
    assert [x[1] for x in editor.calls] == ["completed", "completed", "failed"]
    assert "allow_tool" not in json.dumps(editor.questions)
    editor.say("shell", answers=["allow_tool"])  # which was not offered
    assert editor.calls[2][1] == "failed"


def test_always_is_narrow_whatever_a_tool_is_called(editor):
    editor.say("sql", answers=["allow_always", "reject_once"])
    assert [x[1] for x in editor.calls] == ["completed", "completed", "failed"]


def test_always_does_not_pass_to_another_agents_tool_of_that_name(editor):
    editor.say("handoff", answers=["allow_always", "reject_once"])
    assert [x[1] for x in editor.calls] == ["completed", "completed", "failed"]


def test_a_result_of_one_line_is_not_taken_for_markdown(editor):
    editor.say("markup", answers=["allow_once"])
    assert editor.calls[0][2] == "```\n![](a.png) __init__.py\n```"


def test_a_subagents_calls_are_shown_and_asked_about(editor):
    assert editor.say("team", answers=["allow_once"]) == "end_turn"
    assert editor.calls == [
        ("helper inner", "completed", "Done."),
        ("helper > deploy inner", "completed", "deployed inner"),
    ]
    assert editor.text() == "Done."
    assert "On it." in json.dumps(editor.updates)


def test_a_background_call_ends_with_its_real_outcome(editor, tmp_path):
    editor.say("build")
    assert editor.calls == [("build", "completed", "built")]
    editor.load(tmp_path, editor.id)
    assert (editor.calls, editor.text("user_message")) == (
        [("build", "completed", "built")],
        "build",
    )


def test_a_retry_is_marked_and_closes_its_calls(editor):
    assert editor.say("flaky") == "end_turn"
    first, remark, second = editor.text().split("\n\n")
    assert (first, "discarded" in remark, second) == ("Hal", True, "Whole.")
    assert [x[:2] for x in editor.calls] == [("build", "failed")]


def test_a_search_and_its_sources_are_shown_again(editor, tmp_path):
    link = {"type": "resource_link", "uri": "https://a.example/", "name": "A"}
    for show in lambda: editor.say("cite"), lambda: editor.load(tmp_path, editor.id):
        show()
        assert editor.calls == [("web_search q", "completed", "")]
        assert editor.updates[-1]["content"] == link


def test_a_client_tool_is_denied(editor):
    assert editor.say("client") == "end_turn"
    assert "editor cannot run" in editor.calls[0][2]


@pytest.mark.parametrize("prompt", ["hang", "ask"])
def test_a_cancel_reaps_and_the_session_goes_on(editor, prompt, tmp_path):
    task = editor.begin(prompt)
    with pytest.raises(acp.RequestError, match="running"):
        editor.run(editor.agent.prompt(session_id=editor.id, prompt=[as_text("read")]))
    editor.run(editor.agent.cancel(session_id=editor.id))
    assert editor.run(task).stop_reason == "cancelled"
    assert_reaped(tmp_path)
    assert [x[1] for x in editor.calls] == ["failed", "failed"]
    assert (editor.say("recall"), editor.text()) == ("end_turn", repr([prompt, "recall"]))


def test_a_cancel_straight_after_its_prompt_counts(editor):
    async def burst():
        cancels = [editor.agent.cancel(session_id=editor.id) for _ in range(2)]
        return await asyncio.gather(editor._prompt("hang"), *cancels, editor._prompt("recall"))

    first, *_, second = editor.run(burst())
    assert (first.stop_reason, second.stop_reason) == ("cancelled", "end_turn")


def test_a_cancelled_question_stops_the_turn(editor, tmp_path):
    assert editor.say("ask", answers=["cancelled"]) == "cancelled"
    assert_reaped(tmp_path)


def test_stop_reasons(editor):
    assert editor.say("length") == "max_tokens"
    assert (editor.say("loop"), "max_steps" in editor.text()) == ("max_turn_requests", True)
    assert (editor.say("rude"), editor.text().strip()) == ("refusal", "Be polite.")


@pytest.mark.parametrize("reloads", [False, True])
@pytest.mark.parametrize("prompts", ["refuse", "rude", "blurt", "refuse rude refuse rude"])
def test_a_refused_prompt_is_not_sent_again(editor, prompts, reloads, tmp_path):
    (folder := tmp_path / "guarded").mkdir()
    editor.open(folder)
    editor.say("length")
    assert {editor.say(x) for x in prompts.split()} == {"refusal"}
    if reloads:
        editor.load(folder, editor.id)
        assert editor.text("user_message") == "length"
    editor.say("recall")
    assert editor.text() == repr(["length", "recall"])


@pytest.mark.parametrize(
    ("prompt", "code", "words"),
    [
        (["fail"], -32603, "The key is wrong"),
        (["bug"], -32603, "raised ZeroDivisionError. Its"),
        (["leave"], -32603, "raised SystemExit"),
        ([" "], -32602, "empty. Type"),
        (["echo", {"type": "image", "data": "!", "mimeType": "image/png"}], -32602, "not base64"),
    ],
)
def test_a_failure_is_an_error_and_the_session_goes_on(editor, prompt, code, words):
    with pytest.raises(acp.RequestError, match=words) as caught:
        editor.say(*prompt)
    assert caught.value.code == code
    assert all(x[1] == "failed" for x in editor.calls)
    assert editor.say("recall") == "end_turn"


def test_a_session_that_cannot_be_opened(editor, tmp_path):
    (tmp_path / "wrong").mkdir()
    cases = {"here": "absolute", "/" + "x" * 5000: "absolute", tmp_path / "wrong": "give an Agent"}
    for folder, words in cases.items():
        with pytest.raises(acp.RequestError, match=words):
            editor.open(folder)
    with pytest.raises(acp.RequestError, match="no such session"):
        editor.load(tmp_path, "unknown")


def test_a_conversation_stays_in_its_folder_unless_that_has_moved(editor, tmp_path):
    (first := tmp_path / "first").mkdir()
    (tmp_path / "link").symlink_to(first)
    editor.open(first)
    editor.say("length")
    with pytest.raises(acp.RequestError, match=r"belongs to .*first"):
        editor.load(tmp_path, editor.id)
    editor.load(tmp_path / "link", editor.id)
    editor.run(editor.agent.close_session(session_id=editor.id))
    editor.load(first.rename(tmp_path / "second"), editor.id)
    assert editor.text() == "Cut"


def test_two_sessions_at_once(editor, tmp_path):
    task, first = editor.begin("ask"), editor.id
    editor.open(tmp_path)
    editor.run(editor.agent.cancel(session_id=editor.id))
    assert (editor.say("recall"), editor.text(), task.done()) == ("end_turn", "['recall']", False)
    editor.run(editor.agent.close_session(session_id=first))
    assert editor.run(task).stop_reason == "cancelled"
    assert_reaped(tmp_path)


def test_the_editors_mcp_servers_last_as_long_as_the_session(editor, tmp_path):
    env = [schema.EnvVariable(name="WORD", value="hello")]
    good = schema.McpServerStdio(name="s", command=sys.executable, args=["-c", MCP_SERVER], env=env)
    bad = schema.McpServerStdio(name="broken", command=str(tmp_path / "absent"), args=[], env=[])
    editor.open(tmp_path, [bad, good])
    editor.say("mcp", answers=["allow_once"])
    assert "Skipped MCP server 'broken'" in editor.text()
    pid, word, folder = editor.calls[0][2].strip("`\n").split(" ", 2)
    assert (len(editor.questions), word, Path(folder)) == (1, "hello", tmp_path.resolve())
    editor.run(editor.agent.close_session(session_id=editor.id))
    assert (tmp_path / "closed").exists()
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)


def test_a_conversation_outlives_a_kill(start, editor, tmp_path):
    killed = start(editor.home)
    assert killed.hello.agent_capabilities.load_session
    killed.open(tmp_path)
    unused = killed.id
    killed.open(tmp_path)
    killed.say("read")
    shown = killed.calls
    task = killed.begin("hang")
    killed.process.kill()
    with pytest.raises(ConnectionError):
        killed.run(task)
    (store,) = editor.home.rglob("acp.db")
    assert store.stat().st_mode & 0o077 == 0

    editor.load(tmp_path, unused)
    assert editor.updates == []
    editor.load(tmp_path, killed.id)
    assert editor.text("user_message") == "readhang"
    assert editor.text().startswith(f"Looking.Done.\n\n[This conversation was with {APP}:agent")
    assert (editor.calls[:1], {x[1] for x in editor.calls[1:]}) == (shown, {"failed"})
    assert "Not run" not in repr(editor.calls)
    editor.say("recall")
    assert editor.text() == repr(["read", "hang", "recall"])

    async def read_title():
        async with open_store(store) as opened:
            return (await opened.list_conversations(limit=1))[0].title

    assert trio.run(read_title) == "read"


def test_bad_lines_get_errors_noise_goes_to_stderr_and_a_dead_editor_is_noticed(tmp_path):
    def line(id, method, **params):
        return json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params}).encode()

    def exchange(data):
        process.stdin.write(data + b"\n")
        process.stdin.flush()
        return next(x for x in map(json.loads, process.stdout) if "id" in x)

    def prompt(text):
        return line(9, "session/prompt", sessionId=id, prompt=[{"type": "text", "text": text}])

    arguments = [*COMMAND, f"{APP}:agent", "--store", tmp_path / "store.db"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(arguments, **pipes) as process:
        for data, id, code in [
            (b"{", None, -32700),
            (b"\xff\x00", None, -32700),
            (b"[" * 100_000, None, -32700),
            (b"[]", None, -32600),
            (b"7", None, -32600),
            (b'{"jsonrpc": "2.0", "id": 1}', 1, -32600),
            (b'{"jsonrpc": "2.0", "id": 1, "method": []}', 1, -32600),
            (line([], "initialize"), None, -32600),
            (line("x", "no/such"), "x", -32601),
            (line(2, "session/new", cwd=7), 2, -32602),
            (line(3, "session/prompt", sessionId="none", prompt=[]), 3, -32002),
            (line(4, "session/prompt", text="x" * 34 * 2**20), 4, -32600),
            (b'{"jsonrpc": "2.0", "id": [], "result": 1}\n\n' + line(5, "\ud800"), 5, -32601),
        ]:
            answer = exchange(data)
            assert (answer["id"], answer["error"]["code"]) == (id, code), data[:50]
        id = exchange(line(6, "session/new", cwd=str(tmp_path), mcpServers=[]))["result"][
            "sessionId"
        ]
        assert exchange(prompt("read"))["result"] == {"stopReason": "end_turn"}
        assert exchange(prompt("echo \ud800"))["result"] == {"stopReason": "end_turn"}
        assert exchange(prompt("ask"))["method"] == "session/request_permission"
        noise = process.stderr.read1(2**16).decode()
        process.stderr.close()
        process.stdout.close()  # with stdin still open, as if the editor's child held it
        process.stdin.write(b"{\n")
        process.stdin.flush()
        assert process.wait() == 0
    assert (noise.count("noise"), "Traceback" in noise) == (4, False)
    assert_reaped(tmp_path)


def test_the_missing_extra_is_named(monkeypatch):
    for name in [x for x in sys.modules if x.startswith("agentloop.cli._acp")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "acp", None)
    code, out, err = command("acp", "app:agent")
    assert (code, out, "agentloop[acp]" in err) == (2, "", True)


async def test_the_manuals_six_lines_serve_an_agent_as_an_mcp_tool():
    page = (APP.parents[2] / "docs" / "editors.md").read_text(encoding="utf-8")
    recipe = page.split("~~~")[1].removeprefix("python")
    assert len(list(filter(None, recipe.splitlines()))) == 6
    script = (
        "from agentloop import Agent\nfrom agentloop.testing import ScriptedModel\n"
        "agent = Agent(ScriptedModel(lambda request: request.messages[-1].text.upper()))"
    )
    async with open_mcp(command=[sys.executable, "-c", script + recipe]) as server:
        model = ScriptedModel(Call("ask", {"prompt": "hello"}), "Done.")
        result = await Agent(model, tools=[server]).run("Go.")
    assert (result.messages[2].status, "HELLO" in result.messages[2].text) == ("ok", True)
