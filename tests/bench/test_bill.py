"""What a long turn's prompts would cost with Claude, worked out from the bytes that are sent."""

import json
import os
import subprocess
import sys

import trio

from agentloop.testing import Call, _server, open_model_server
from tests.bench import peers
from tests.bench.running import DRIVERS

STEPS = 40
TARGET = 5
# Anthropic's prices for the five-minute cache, as shares of the price of input.
READ, WRITE = 0.1, 1.25


def unmarked(value):
    if isinstance(value, dict):
        return {key: unmarked(each) for key, each in value.items() if key != "cache_control"}
    return [unmarked(each) for each in value] if isinstance(value, list) else value


def billed_kb(bodies):
    """A mark caches the prompt up to itself, and reads the longest start that was cached before."""
    cached, total = [[]], 0
    for body in bodies:
        parts = [*body["tools"], body["system"], *body["messages"]]
        prompt = [json.dumps(unmarked(part)) for part in parts]
        ends = [end for end, part in enumerate(parts, 1) if part != unmarked(part)]
        ends += [len(parts)] * ("cache_control" in body)
        marked = prompt[: max(ends, default=0)]
        hit = max((old for old in cached if old == marked[: len(old)]), key=len)
        read, written, whole = (sum(map(len, each)) for each in (hit, marked, prompt))
        total += read * READ + (written - read) * WRITE + whole - written
        cached += [prompt[:end] for end in ends]
    return total / 1000


async def requests_of(library, python, bodies):
    bodies.clear()
    script = [Call("read", {"page": page}) for page in range(STEPS)]
    async with open_model_server(*script, "Done.") as server:
        url = server.base_url.removesuffix("/v1")
        command = [python, "-W", "ignore", DRIVERS / "billing.py", library, url]
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        with trio.fail_after(300):
            await trio.run_process(command, env=environment, stdin=subprocess.DEVNULL)
    assert len(bodies) == STEPS + 1
    for page, body in enumerate(bodies[1:]):
        assert f"Line of page {page}. " * 199 in json.dumps(body["messages"][-1])
    return bodies


def test_bill(pytestconfig, report, outside_environment, monkeypatch):
    """With default settings, the prompts cost several times less than in the cheapest peer."""
    bodies, answer = [], _server.ModelServer._answer

    async def record(server, connection, head, body):  # `server.requests` has no cache marks
        bodies.append(json.loads(body))
        await answer(server, connection, head, body)

    monkeypatch.setattr(_server.ModelServer, "_answer", record)
    figures = {}
    for name in pytestconfig.option.peers.split(","):
        python = peers.install_for_claude(name, outside_environment)
        report.peer_versions.append(peers.installed_version(name, python))
        label = next(iter(peers.PEERS[name].drivers))
        figures[label] = billed_kb(trio.run(requests_of, name, python, bodies))
    ours = billed_kb(trio.run(requests_of, "agentloop", sys.executable, bodies))
    ratio = min(figures.values()) / ours
    row = {"KB of prompt at the full price": f"{STEPS} steps", "agentloop": ours, **figures}
    row |= {"Best peer / ours": f"{ratio:.2f}x", "Target": f"≥ {TARGET}x"}
    report.add("The bill with Claude", row)
    report.judge(ratio >= TARGET, f"{ratio:.2f}x, under the target of {TARGET}x")
