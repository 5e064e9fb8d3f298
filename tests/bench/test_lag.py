"""A delta must reach the web app's client about as soon as in a peer that stores nothing."""

import http.server
import json
import statistics
import subprocess
import sys
import threading
import time

import pytest

from tests.bench import peers
from tests.bench.running import DRIVERS

DELTAS, PACE = 60, 0.02
MAX_MS, TARGET = 2, 0.5


class Stamping(http.server.BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response_only(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for _ in range(DELTAS):
            time.sleep(PACE)
            self.send_chunk({"content": f"at {time.monotonic():.6f};"}, None)
        self.send_chunk({}, "stop")
        self.wfile.write(b"data: [DONE]\n\n")

    def send_chunk(self, delta, finish_reason):
        chunk = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m"}
        chunk["choices"] = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())


@pytest.fixture
def url():
    with http.server.HTTPServer(("127.0.0.1", 0), Stamping) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def test_lag(pytestconfig, report, outside_environment, url):
    folder = peers.ENVIRONMENTS / "pydantic_ai-web"
    peer = peers.prepare(folder, ["pydantic-ai-slim[openai,ag-ui]"], outside_environment)
    pythons = {"agentloop": sys.executable, "pydantic_ai": peer / "bin/python"}
    report.peer_versions.append(peers.installed_version("pydantic_ai", pythons["pydantic_ai"]))
    lags = {library: [] for library in pythons}
    for _ in range(pytestconfig.option.repeat):
        for library, python in pythons.items():
            command = [python, "-W", "ignore", DRIVERS / "lagging.py", library, url]
            seen = json.loads(subprocess.check_output(command, timeout=120))
            assert len(seen) == DELTAS
            lags[library] += seen
    ours, theirs = map(statistics.median, lags.values())
    row = {"Workload": "50 deltas a second", "agentloop": ours, "Pydantic AI": theirs}
    row |= {"Best peer / ours": f"{theirs / ours:.2f}x", "Target": f"≥ {TARGET}x, < {MAX_MS} ms"}
    report.add("Lag through the web app, in ms", row)
    report.judge(ours < MAX_MS and theirs / ours >= TARGET, f"{ours:.2f} ms against {theirs:.2f}")
