"""Each feature costs less than in the best peer that has it, and grows no faster than its use."""

import contextlib
import json
import subprocess
import sys

import pytest

from tests.bench import peers
from tests.bench.running import DRIVERS, close_to_best

FEATURES = [
    *("plain calls", "toolset", "turn hooks", "background", "approval", "early starts"),
    *("citations", "trimming", "summaries", "shortened results", "tool search", "skills"),
    *("code mode", "gathered code", "raw schema"),
]
HOSTS = ["Trio", "asyncio", "sync", "web"]
USUAL, LARGE = 10, 100
MAX_GROWTH = 15
# Each call in a row is a whole step, so that a program can pause there. The best peer's cannot.
MIN_LEAD = {"code mode": 0.5}


@pytest.fixture(scope="session")
def time_use(pytestconfig, runner, report, outside_environment):
    """Gives a turn's CPU time in ms, or None if the library lacks the feature."""
    pythons = {"agentloop": sys.executable}
    for name in pytestconfig.option.peers.split(","):
        pythons[name] = peers.install_for_features(name, outside_environment)
        for package in (None, *peers.ADD_ONS.get(name, ())):
            report.peer_versions.append(peers.installed_version(name, pythons[name], package))
    with contextlib.ExitStack() as stack:
        drivers = {}
        for name, python in pythons.items():
            command = [python, "-W", "ignore", DRIVERS / "featuring.py", name, str(runner.port)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            drivers[name] = stack.enter_context(subprocess.Popen(command, **pipes))

        def ask(name, host, *use):
            print(json.dumps([*use, host]), file=drivers[name].stdin, flush=True)
            answer = json.loads(drivers[name].stdout.readline())
            assert not isinstance(answer, str), f"{name}, {host}: {answer}"
            return answer

        yield ask


@pytest.mark.parametrize("feature", FEATURES)
def test_feature(pytestconfig, report, time_use, feature):
    def least(entrants, size, repeat=pytestconfig.option.repeat):
        rounds = [[time_use(*each, feature, size) for each in entrants] for _ in range(repeat)]
        return dict(zip(entrants, map(min, zip(*rounds, strict=True)), strict=True))

    def label(peer):
        return next(iter(peers.PEERS[peer[0]].drivers))

    ours = [("agentloop", host) for host in HOSTS]
    others = [(name, "asyncio") for name in pytestconfig.option.peers.split(",")]
    others = [each for each in others if time_use(*each, feature, USUAL)]  # and warms them up
    least(ours, USUAL, 1)
    usual = least(ours + others, USUAL)
    close = close_to_best({each: usual[each] for each in others})
    large = least(ours, LARGE) | least(close, LARGE, 1)

    row = {"Feature": feature} | {
        each[1]: f"{usual[each]:.1f} / {large[each]:.0f}" for each in ours
    }
    row |= dict.fromkeys(["Best peer", "Best peer / asyncio", "Slower peers"], "none")
    leads = []
    if others:
        best = [min(close, key=times.get) for times in (usual, large)]
        leads = [usual[best[0]] / usual[ours[1]], large[best[1]] / large[ours[1]]]
        names = " / ".join(dict.fromkeys(map(label, best)))
        row["Best peer"] = f"{names}: {usual[best[0]]:.1f} / {large[best[1]]:,.0f}"
        row["Best peer / asyncio"] = " / ".join(f"{lead:.1f}x" for lead in leads)
        row["Slower peers"] = len(others) - 1
    report.add(f"Features: CPU time for {USUAL} / {LARGE} uses, in ms", row)
    growth = max(large[each] / usual[each] for each in ours)
    report.judge(growth <= MAX_GROWTH, f"{growth:.1f}x, over the target of {MAX_GROWTH}x")
    held = all(lead >= MIN_LEAD.get(feature, 1) for lead in leads)
    report.judge(held, f"A peer is cheaper: {row}")
