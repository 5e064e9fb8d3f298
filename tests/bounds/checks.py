"""The memory checks, which the default tests run small and the soak suite runs in full."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from agentloop import Limits
from tests.bounds.floods import FLOODS, MIB, serve_floods

CAP_MIB = Limits().max_response_bytes / MIB
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def probe(workload, *arguments):
    script = Path(__file__).with_name("probe.py")
    command = [sys.executable, "-W", "error", script, workload, json.dumps(arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr[-4000:]
    return json.loads(done.stdout)


def measure_reply(case):
    with serve_floods() as url:
        seen = probe("one_reply", url, case)
    print(f"\n{case}: {seen['code']}, +{seen['growth']:.1f} MiB, {seen['seconds']:.2f} s of CPU")
    return seen


def check_flood(case):
    seen = measure_reply(case)
    assert seen["code"] == FLOODS[case][1]
    assert seen["growth"] < CAP_MIB + 10


def check_many_turns(turns, *, http):
    seen = probe("many_turns", turns, http)
    rss = seen["rss"]
    print(f"\n{turns} turns, {http=}: RSS in MiB", *[f"{sample:.1f}" for sample in rss])
    assert seen["watched"]["result"] == turns
    assert seen["watched"]["event"] >= turns // 2
    # A failed turn's error and result refer to each other, so only those wait for the collector.
    assert set(seen["uncollected"]) <= {"failed"}, seen
    assert seen["alive"] == {}, seen
    assert max(rss[2:]) - rss[1] < 4  # twenty tool results


def check_crowd(turns, *, drain):
    seen = probe("crowd", turns, drain)
    print(f"\n{turns} turns at once: {seen}")
    assert seen["outcomes"] == {"completed": turns // 2, "stopped": turns // 2}
    assert len(seen["history_lengths"]) > 1, "every stop came at the same point"
    assert seen["after"] == seen["before"], seen
    if drain:
        assert seen["threads"] == 0
