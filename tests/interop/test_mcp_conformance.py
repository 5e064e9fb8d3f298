"""The protocol's official client suite. One Node process serves every scenario."""

import json
import re
import sys
from functools import partial
from pathlib import Path

import pytest
import trio
from trio_util import AsyncValue

from agentloop import McpError
from tests.interop.conformance.clients import with_agentloop, with_the_sdk

HERE = Path(__file__).with_name("conformance")
SCENARIOS = 48
TIMED = "sse-retry"  # it measures a delay, so it waits for the others to end
# The SDK has no DPoP, and no client for the skills extension.
BEYOND_THE_SDK = {
    "auth/dpop",
    "auth/dpop-nonce",
    "sep-2640-client-no-prefetch",
    "sep-2640-client-verify-digest",
    "sep-2640-client-verify-size",
    "sep-2640-client-verify-frontmatter",
}
# In these the server misbehaves, and the client must give up.
REFUSED = {
    "auth/iss-normalized",
    "auth/iss-supported-missing",
    "auth/iss-unexpected",
    "auth/iss-wrong-issuer",
    "auth/metadata-issuer-mismatch",
    "auth/resource-mismatch",
    "auth/scope-retry-limit",
}

pytestmark = pytest.mark.filterwarnings("ignore:Async generator 'http(x|core)2:ResourceWarning")


async def test_open_mcp_passes_all_that_the_sdk_passes(node, node_modules):
    """`open_mcp` plays every scenario but those that the SDK's own client is shown to fail."""
    ended, errors = AsyncValue(0), {}
    at_once = trio.CapacityLimiter(8)

    async def play(stream):
        scenario, url, given = json.loads(b"".join([chunk async for chunk in stream]))
        client = with_the_sdk if scenario in BEYOND_THE_SDK else with_agentloop
        if scenario == TIMED:
            await ended.wait_value(SCENARIOS - 1)
        try:
            async with at_once:
                await client(scenario, url, given)
        except Exception as error:
            errors[scenario] = error
        ended.value += 1

    async with trio.open_nursery() as nursery:
        (listener,) = await nursery.start(partial(trio.serve_tcp, play, 0, host="127.0.0.1"))
        relay = f'"{sys.executable}" -IS "{HERE / "relay.py"}" {listener.socket.getsockname()[1]}'
        suite = node_modules / "@modelcontextprotocol/conformance/dist/index.js"
        options = ["--suite", "all", "--verbose", "--timeout", "120000", "--command", relay]
        command = [node, "--require", HERE / "loopback.cjs", suite, "client", *options]
        done = await trio.run_process(
            command, capture_stdout=True, capture_stderr=True, check=False
        )
        nursery.cancel_scope.cancel()
    report = done.stdout.decode()
    assert ended.value == SCENARIOS, done.stderr.decode()
    assert set(re.findall(r"^bound to (.*)", report, re.M)) == {"127.0.0.1"}
    # The suite also ticks a scenario in which it saw nothing to check.
    passed = set(re.findall(r"^✓ (\S+): [1-9]\d* passed", report, re.M))
    summary = f"{report.partition('SUITE SUMMARY')[2]}{errors}"
    assert not passed & BEYOND_THE_SDK, "The SDK has learnt one of these: give it to open_mcp."
    assert len(passed) == SCENARIOS - len(BEYOND_THE_SDK), summary
    assert {name for name, error in errors.items() if isinstance(error, McpError)} == REFUSED
    assert errors.keys() <= REFUSED | BEYOND_THE_SDK, summary
