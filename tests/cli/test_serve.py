import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

import h2.connection
import h2.settings
import httpx
import pytest

from agentloop.cli import main

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals")

AGENT = """
from agentloop import Agent
from agentloop.testing import ScriptedModel, Wait

def reply(request):
    return ["Begun.", Wait(float(request.messages[-1].text)), "Ended."]

agent = Agent(ScriptedModel(reply))
agent_with_deps = Agent(ScriptedModel(reply), deps_type=dict)
"""
SITE = "http://localhost:5173"


@pytest.fixture
def target(tmp_path, monkeypatch):
    monkeypatch.delenv("AGENTLOOP_TOKEN", raising=False)
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "served.py").write_text(AGENT)
    return f"{tmp_path / 'served.py'}:agent"


@contextlib.contextmanager
def serving(target, *flags, **env):
    command = [sys.executable, "-W", "error", "-m", "agentloop", "serve", target, "--port", "0"]
    with subprocess.Popen(
        [*command, *flags],
        env=os.environ | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("Listening on http://127.0.0.1:"), line or process.stderr.read()
            with httpx.Client(base_url=line.split()[-1], trust_env=False, timeout=30) as client:
                yield process, client
        finally:
            process.kill()


def body(name, seconds=0):
    message = {"id": f"m-{name}", "role": "user", "content": str(seconds)}
    return {"threadId": name, "runId": f"r-{name}", "messages": [message]}


@contextlib.contextmanager
def begun(client, name, seconds):
    with client.stream("POST", "/", json=body(name, seconds)) as response:
        events = (json.loads(line[5:]) for line in response.iter_lines() if line[:5] == "data:")
        assert any(event.get("delta") == "Begun." for event in events)
        yield events


@pytest.mark.parametrize(("grace", "seconds"), [(3600, 0.5), (0.1, 3600)])
def test_sigterm_drains_and_removes_the_temporary_store(target, tmp_path, grace, seconds):
    """A turn that fits the grace ends, and a longer one is stopped."""
    (temporary := tmp_path / "tmp").mkdir()
    with (
        serving(target, "--grace", str(grace), TMPDIR=str(temporary)) as (process, client),
        begun(client, "t", seconds) as events,
    ):
        assert list(temporary.iterdir())
        process.terminate()
        assert any("Shutting down" in line for line in process.stderr)
        rest = list(events)
        assert any(event.get("delta") == "Ended." for event in rest) == (seconds < grace)
        assert rest[-1]["type"] == "RUN_FINISHED"
        assert (process.wait(30), process.stderr.read()) == (0, "")
    assert list(temporary.iterdir()) == []


FLOODING_AGENT = """
import agentloop.cli._serve_hypercorn
from agentloop import Agent
from agentloop.testing import ScriptedModel

agentloop.cli._serve_hypercorn._FLUSH_SECONDS = 0.5
agentloop.cli._serve_hypercorn._STALLED_CLIENT_SECONDS = 3600
agent = Agent(ScriptedModel("x" * 2**23))
"""


def test_a_stalled_http2_client_does_not_hold_up_the_exit(target, tmp_path):
    """Its window is wide open, so the server's write blocks in the socket."""
    (tmp_path / "served.py").write_text(FLOODING_AGENT)
    with serving(target) as (process, client), socket.socket() as stalled:
        assert client.post("/", json=body("t")).is_success
        peer = h2.connection.H2Connection()
        peer.initiate_connection()
        peer.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: 2**30})
        peer.increment_flow_control_window(2**30)
        request = {":method": "GET", ":scheme": "http", ":authority": "localhost"}
        peer.send_headers(1, [*request.items(), (":path", "/threads/t/events")], end_stream=True)
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.settimeout(30)
        stalled.connect(("127.0.0.1", client.base_url.port))
        stalled.sendall(peer.data_to_send())
        while b"xxxx" not in (chunk := stalled.recv(4096)):
            assert chunk
        process.terminate()
        assert process.wait(60) == 0
        assert "Traceback" not in process.stderr.read()


def test_foreign_pages_are_refused_and_allowed_ones_get_cors(target, tmp_path, capsys):
    """Refused requests run nothing. A drain refuses turns, and a second signal cuts it short."""
    store = str(tmp_path / "chat.db")
    flags = "--store", store, "--grace", "3600", "--allow-origin", SITE + "/", "--allow-edits"
    with serving(target, *flags) as (process, client):
        port = client.base_url.port
        for header, value in [
            ("Host", f"other.example:{port}"),
            ("Host", "127.0.0.1.other.example"),
            ("Origin", "http://other.example"),
            ("Origin", "http://localhost:1"),
            ("Origin", "null"),
        ]:
            response = client.post("/", json=body("foreign"), headers={header: value})
            assert (response.status_code, header in response.text) == (403, True)
        own = {"Host": f"localhost:{port}", "Origin": f"http://localhost:{port}"}
        assert "Ended." in client.post("/", json=body("own"), headers=own).text
        asking = {"Origin": SITE, "Access-Control-Request-Headers": "content-type"}
        preflight = client.options("/", headers=asking)
        assert preflight.headers["access-control-allow-headers"] == "content-type"
        assert "DELETE" in preflight.headers["access-control-allow-methods"]
        assert "Ended." in client.post("/", json={**body("own"), "runId": "again"}).text
        assert client.get("/threads/own/turn").json()["turn"]["runId"] == "again"
        for response in preflight, client.post("/", json=body("site"), headers={"Origin": SITE}):
            assert response.is_success
            assert response.headers["access-control-allow-origin"] == SITE
        with begun(client, "waiting", 3600) as events:
            process.send_signal(signal.SIGINT)
            assert "Shutting down" in process.stderr.readline()
            assert client.post("/", json=body("late")).status_code == 503
            process.send_signal(signal.SIGINT)
            assert list(events)[-1]["type"] == "RUN_FINISHED"
        assert process.wait(30) == 0
    assert main(["history", "--store", store]) == 0
    assert capsys.readouterr().out.split() == [f"anonymous/{n}" for n in ("own", "site", "waiting")]


def test_a_token_is_required_once_it_is_set(target):
    """On loopback too."""
    with serving(target, AGENTLOOP_TOKEN="s3cret\n") as (_, client):
        for value in b"", b"Bearer", b"Bearer s3cre", b"Basic s3cret", b"Bearer \xff":
            response = client.post("/", json=body("c"), headers={"Authorization": value})
            assert response.status_code == 401
        response = client.post("/", json=body("c"), headers={"Authorization": "bearer s3cret"})
        assert "Ended." in response.text


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--host", "0.0.0.0"], "AGENTLOOP_TOKEN"),
        (["--host", ""], "AGENTLOOP_TOKEN"),
        (["--token-env", "s3cret"], "--token-env"),
        (["--allow-origin", "*"], "--allow-origin"),
    ],
)
def test_unsafe_flags_are_refused_before_binding(target, flags, advice, monkeypatch, capsys):
    """Binding is disabled here, so a broken check exposes nothing."""
    monkeypatch.setattr(socket.socket, "bind", lambda *_: pytest.fail("It tried to bind."))
    assert main(["serve", target, *flags]) == 2
    error = capsys.readouterr().err
    assert (advice in error, "s3cret" in error) == (True, False)


def test_a_port_in_use_is_named(target, tmp_path, capsys):
    """And no store is created."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert main(["serve", target, "--port", port, "--store", str(tmp_path / "new.db")]) == 2
    assert f"Port {port} on 127.0.0.1 is in use" in capsys.readouterr().err
    assert not (tmp_path / "new.db").exists()


def test_an_agent_that_needs_deps_is_refused(target, capsys):
    """At the start, not by failing every request."""
    assert main(["serve", f"{target}_with_deps", "--port", "0"]) == 2
    assert "authenticate=" in capsys.readouterr().err


def test_missing_hypercorn_names_the_extra(target, monkeypatch, capsys):
    """Without a traceback."""
    monkeypatch.setitem(sys.modules, "hypercorn.trio", None)
    assert main(["serve", target, "--port", "0"]) == 2
    assert "agentloop[asgi]" in capsys.readouterr().err
