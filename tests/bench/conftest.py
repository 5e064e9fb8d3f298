"""The benchmark's options, its server and its closing report."""

import functools
import subprocess
import sys

import pytest

from tests.bench import peers
from tests.bench.report import Report
from tests.bench.running import DRIVERS, VARIANTS, Command, Runner

REPORT = pytest.StashKey[Report]()
# The drivers' arguments for a part of each workload on which the slower peers take minutes.
SHORT_FORMS = {
    "steps200": ("steps200", "--shrink=4"),
    "long100": ("long100", "--shrink=4"),
    "many500": ("many500", "--shrink=5"),
    "tls500": ("many500", "--shrink=5"),
}


def pytest_addoption(parser):
    group = parser.getgroup("bench")
    group.addoption("--peers", default=",".join(peers.PEERS), help="default: %(default)s")
    group.addoption("--thorough", action="store_true", help="run every peer on every workload")
    group.addoption("--write", action="store_true", help="put the tables in docs/performance.md")
    group.addoption("--no-floor", action="store_true", help="leave out the featureless loop")
    group.addoption("--repeat", type=int, default=3, help="runs behind each median (default: 3)")
    group.addoption("--shrink", type=int, default=1, help="divide every size by this, for a trial")


def pytest_configure(config):
    if not set(config.option.peers.split(",")) <= peers.PEERS.keys():
        raise pytest.UsageError(f"--peers takes one or more of {','.join(peers.PEERS)}.")
    if min(config.option.repeat, config.option.shrink) < 1:
        raise pytest.UsageError("--repeat and --shrink must be at least 1.")
    config.stash[REPORT] = Report(config.option.repeat, config.option.shrink)


def need_of(item):
    return item.callspec.params.get("need") if hasattr(item, "callspec") else None


def pytest_collection_modifyitems(items):
    """A workload's tests run together, so that an interrupted run reports all that it measured."""
    groups = {}
    for item in items:
        need = need_of(item)
        groups.setdefault(need.workload if need else item, []).append(item)
    items[:] = [item for group in groups.values() for item in group]


def pytest_terminal_summary(terminalreporter, config):
    if config.stash[REPORT].tables:
        terminalreporter.section("figures")
        for line in config.stash[REPORT].lines():
            terminalreporter.write_line(line)
        terminalreporter.write_line("")
        if config.option.write:
            config.stash[REPORT].write(config.rootpath / "docs/performance.md")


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
def own_python(pytestconfig, outside_environment):
    return peers.install_agentloop(pytestconfig.rootpath, outside_environment)


@pytest.fixture(scope="session")
def side_by_side(request, runner, report, own_python, outside_environment):
    """Gives the runs that a `Need` asks for, by label.

    All that the selected tests need of one workload is run once, in turns, and shared among them.
    """
    option = request.config.option
    selected = [need for need in map(need_of, request.session.items) if need]
    others = {}
    if any(need.peers for need in selected):
        if not option.no_floor:
            others["Floor"] = "with_floor", own_python
        for name in option.peers.split(","):
            python = peers.install(name, outside_environment)
            report.peer_versions.append(peers.installed_version(name, python))
            for label, driver in peers.PEERS[name].drivers.items():
                others[label] = driver, python

    rivals = others.keys() - {"Floor"}

    def entrants(workload):
        """A long workload takes only the two peers that did best on its short form."""
        if option.thorough or workload not in SHORT_FORMS:
            return others
        beaten = ranking(SHORT_FORMS[workload])[2:]
        return {label: each for label, each in others.items() if label not in beaten}

    @functools.cache
    def ranking(arguments):
        times = {
            label: runner.run(Command(driver, arguments, python))["cpu_s"]
            for label, (driver, python) in others.items()
            if label != "Floor"
        }
        return sorted(times, key=times.get)

    @functools.cache
    def measure(workload):
        needs = [need for need in selected if need.workload == workload]
        commands = {
            variant: Command("with_agentloop", (workload, *VARIANTS[variant]), own_python)
            for variant in ("agentloop", *(need.variant for need in needs))
        }
        if any(need.peers for need in needs):
            for label, (driver, python) in entrants(workload).items():
                commands[label] = Command(driver, (workload,), python)
        if workload == "cold":
            # This run is not counted. It writes the bytecode of all that the later ones import.
            for label, command in commands.items():
                uncompiled = runner.run(command)["uncompiled"]
                assert not uncompiled, f"{label} cannot save its bytecode. Make it writable."
        return runner.interleave(commands, () if option.thorough else commands.keys() & rivals)

    def runs_for(need):
        labels = ("agentloop", need.variant, *(others if need.peers else ()))
        return {label: measure(need.workload).get(label, []) for label in labels}

    return runs_for
