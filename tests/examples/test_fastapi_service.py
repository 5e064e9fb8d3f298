"""The FastAPI example, under uvicorn."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import httpx

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_an_answer_a_stop_and_a_disconnect():
    """The stop route and a client that goes away each end the turn, and its tool cleans up."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, url = listener.fileno(), f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [sys.executable, "-m", "uvicorn", "fastapi_service:app", f"--fd={fd}"]
        server = subprocess.Popen(
            [*command, "--log-level=warning"],
            cwd=EXAMPLES,
            pass_fds=[fd],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    with server, httpx.Client(base_url=url, timeout=30) as client:
        try:
            assert "Ask for an export." in client.post("/turns", json={"prompt": "Hi"}).text
            assert client.post("/turns", json={"prompt": " "}).status_code == 422

            with client.stream("POST", "/turns", json={"prompt": "Export it."}) as response:
                lines, stop = response.iter_lines(), f"/turns/{response.headers['Turn-Id']}/stop"
                assert any("progress" in line for line in lines)
                assert client.post(stop).json() == {"stopped": True}
                assert json.loads(list(lines)[-1])["status"] == "stopped"
            assert server.stdout.readline() == "Export undone: the user pressed stop\n"
            assert client.post(stop).json() == {"stopped": False}

            with client.stream("POST", "/turns", json={"prompt": "Export it."}) as response:
                assert any("progress" in line for line in response.iter_lines())
            assert server.stdout.readline().startswith("Export undone")
        finally:
            server.terminate()
        assert server.stdout.read() == ""
