"""The benchmark's options, its server and its closing report."""

import functools
import subprocess
import sys

import pytest

from tests.bench import peers
from tests.bench.report import Report
from tests.bench.running import DRIVERS, Command, Runner

REPORT = pytest.StashKey[Report]()


def pytest_addoption(parser):
    group = parser.getgroup("bench")
    group.addoption("--peers", default=",".join(peers.PEERS), help="default: %(default)s")
    group.addoption("--repeat", type=int, default=5, help="runs behind each median (default: 5)")
    group.addoption("--shrink", type=int, default=1, help="divide every size by this, for a trial")


def pytest_configure(config):
    if not set(config.option.peers.split(",")) <= peers.PEERS.keys():
        raise pytest.UsageError(f"--peers takes one or more of {','.join(peers.PEERS)}.")
    if min(config.option.repeat, config.option.shrink) < 1:
        raise pytest.UsageError("--repeat and --shrink must be at least 1.")
    config.stash[REPORT] = Report(config.option.repeat, config.option.shrink)


def pytest_terminal_summary(terminalreporter, config):
    if config.stash[REPORT].tables:
        terminalreporter.section("figures")
        for line in config.stash[REPORT].lines():
            terminalreporter.write_line(line)
        terminalreporter.write_line("")


@pytest.fixture(scope="session")
def report(pytestconfig):
    return pytestconfig.stash[REPORT]


@pytest.fixture(scope="session")
def runner(pytestconfig):
    with subprocess.Popen(
        [sys.executable, DRIVERS / "server.py"], stdout=subprocess.PIPE
    ) as server:
        try:
            port = int(server.stdout.readline())
            yield Runner(port, pytestconfig.option.repeat, pytestconfig.option.shrink)
        finally:
            server.terminate()


@pytest.fixture(scope="session")
def side_by_side(pytestconfig, runner, report, outside_environment, tmp_path_factory):
    """Gives a workload's runs by library. Two tests of one workload share them."""
    # Like each peer, agentloop is installed alone: httpx imports click and h2 if it finds them.
    project = ["--reinstall-package", "trio-agentloop", pytestconfig.rootpath]
    own = peers.make_environment(tmp_path_factory.mktemp("own"), project, outside_environment)
    libraries = {"agentloop": ("with_agentloop", own), "Floor": ("with_floor", own)}
    for name in pytestconfig.option.peers.split(","):
        python = peers.install(name, outside_environment)
        report.peer_versions.append(peers.installed_version(name, python))
        for label, driver in peers.PEERS[name].drivers.items():
            libraries[label] = driver, python

    @functools.cache
    def measure(workload):
        commands = {
            label: Command(driver, (workload,), python)
            for label, (driver, python) in libraries.items()
        }
        if workload == "cold":
            # This run is not counted. It writes the bytecode of all that the later ones import.
            for label, command in commands.items():
                uncompiled = runner.run(command)["uncompiled"]
                assert not uncompiled, f"{label} cannot save its bytecode. Make it writable."
        return runner.interleave(commands)

    return measure
