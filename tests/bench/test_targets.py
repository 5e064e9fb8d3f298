"""One test for each target. Every run also checks its own counts, in its driver."""

import statistics

import pytest

from tests.bench.running import VARIANTS, Command, Need, medians

# What each is, and the least that the best peer's CPU time divided by ours may be. Each is what
# holds from run to run, so it lies under the usual figure.
WORKLOADS = {
    "burst": ("20,000 deltas", 14),
    "steps50": ("50 steps", 6.5),
    "steps200": ("200 steps", 10),
    "wide200": ("200 parallel tools", 4.5),
    "many500": ("500 turns at once", 3.8),
    "cold": ("import and first turn", 4),
    "paced": ("one slow stream", 2),
    "long100": ("100 steps, 30 tools, 8 KB results", 5),
    "tls500": ("500 turns at once over TLS", 3.4),
}
FROM_ASYNCIO = ["burst", "steps50", "steps200", "wide200", "many500", "cold"]
ASYNCIO_SHARE_OF_TARGET = 0.6
MAX_KIB_PER_TURN = 47
MAX_EARLY_SECONDS = 1.7
FLOODS = {
    "quiet": "None: a slow stream",
    "deltas": "A burst of 20,000 deltas",
    "emits": "A tool that emits 20,000 times",
}


def needing(*needs):
    """The fixture `side_by_side` reads this parameter of every selected test, to plan the runs."""
    ids = [f"{need.workload}-{need.variant}".removesuffix("-agentloop") for need in needs]
    return pytest.mark.parametrize("need", needs, ids=ids)


def best_peer(figures):
    return min(value for label, value in figures.items() if label not in (*VARIANTS, "Floor"))


def cpu_ms(runs):
    return {label: seconds * 1e3 for label, seconds in medians(runs, "cpu_s").items()}


def hold_to_peers(report, title, row, ratio, target):
    report.add(title, row | {"Best peer / ours": f"{ratio:.2f}x", "Target": f"≥ {target:g}x"})
    report.judge(ratio >= target, f"{ratio:.2f}x, under the target of {target:g}x")


def hold_to_baseline(report, label, cost, base, target):
    """Reports one of our figures divided by another, and holds it to `target`."""
    ratio = cost / base
    row = {"CPU time": label, "Measured": cost, "Baseline": base, "Ratio": f"{ratio:.2f}x"}
    report.add("agentloop against itself", row | {"Target": f"≤ {target}x"})
    report.judge(ratio <= target, f"{ratio:.2f}x, over the target of {target}x")


@needing(*(Need(workload, peers=True) for workload in WORKLOADS))
def test_cpu(need, side_by_side, report):
    """A workload takes several times less CPU than in the best peer."""
    description, target = WORKLOADS[need.workload]
    figures = cpu_ms(side_by_side(need))
    row = {"Workload": f"`{need.workload}`: {description}", **figures}
    hold_to_peers(report, "CPU time, in ms", row, best_peer(figures) / figures["agentloop"], target)


@needing(*(Need(workload, "asyncio", peers=True) for workload in FROM_ASYNCIO))
def test_asyncio_host(need, side_by_side, report):
    """A caller on asyncio, whose tools run there too, keeps most of the lead over the best peer."""
    target = WORKLOADS[need.workload][1] * ASYNCIO_SHARE_OF_TARGET
    figures = cpu_ms(side_by_side(need))
    best, hosted = best_peer(figures), figures["asyncio"]
    row = {"CPU time, in ms": f"`{need.workload}`", "From Trio": figures["agentloop"]}
    row |= {"From asyncio": hosted, "Best peer": best}
    hold_to_peers(report, "From asyncio", row, best / hosted, target)


@needing(*(Need(workload, "asyncio") for workload in ("burst", "steps50", "many500")))
def test_asyncio_bridge(need, side_by_side, report):
    """Crossing from asyncio adds less than the work itself."""
    label = f"`{need.workload}` from asyncio against from Trio"
    figures = cpu_ms(side_by_side(need))
    hold_to_baseline(report, label, figures["asyncio"], figures["agentloop"], 1.7)


@needing(Need("many500", peers=True))
def test_memory(need, side_by_side, report):
    """A live turn keeps to its budget, and takes no more memory than in the best peer."""
    figures = medians(side_by_side(need), "kib_per_turn")
    row = {"Workload": f"`{need.workload}`", **figures, "Target": f"≤ {MAX_KIB_PER_TURN}"}
    report.add("Memory for each live turn, in KiB", row)
    used, limit = figures["agentloop"], min(MAX_KIB_PER_TURN, best_peer(figures))
    report.judge(used <= limit, f"{used:.1f} KiB, over the target of {limit:.1f}")


@needing(Need("early", "asyncio", peers=True))
def test_starting_early(need, side_by_side, report):
    """Calls that change nothing run while their reply streams, from either host."""
    figures = medians(side_by_side(need), "wall_s")
    row = {"Workload": f"`{need.workload}`", **figures, "Target": f"≤ {MAX_EARLY_SECONDS}"}
    report.add("Wall time, in s", row)
    took = max(figures["agentloop"], figures["asyncio"])
    report.judge(took <= MAX_EARLY_SECONDS, f"{took:.2f} s, over the target of {MAX_EARLY_SECONDS}")


@needing(*(Need("burst", model) for model in ("OpenAIResponses", "Anthropic", "Gemini")))
def test_delta_format(need, side_by_side, report):
    """A delta costs about the same in each wire format."""
    label = f"A delta in `{need.variant}` against `OpenAIChat`"
    figures = medians(side_by_side(need), "cpu_us_per_delta")
    hold_to_baseline(report, label, figures[need.variant], figures["agentloop"], 1.5)


@needing(Need("long100", "Anthropic"), Need("long100", "Gemini"))
def test_history_format(need, side_by_side, report):
    """A long history costs about the same in each wire format."""
    label = f"`long100` in `{need.variant}` against `OpenAIChat`"
    figures = cpu_ms(side_by_side(need))
    hold_to_baseline(report, label, figures[need.variant], figures["agentloop"], 1.5)


@needing(Need("many500", "SQLite"))
def test_store(need, side_by_side, report):
    """The SQLite store at most doubles a turn's cost."""
    label = "A turn of `many500` with SQLite against without"
    figures = medians(side_by_side(need), "cpu_ms_per_turn")
    hold_to_baseline(report, label, figures["SQLite"], figures["agentloop"], 2)


def test_scaling(runner, own_python, report):
    """A turn among 2,000 costs little more than one among 200."""
    label = "A turn among 2,000 against one among 200"
    crowds = {
        name: Command("with_agentloop", (name,), own_python) for name in ("many2000", "many200")
    }
    many, few = medians(runner.interleave(crowds), "cpu_ms_per_turn").values()
    hold_to_baseline(report, label, many, few, 1.3)


def test_stopping(runner, own_python, report):
    """Every stopped turn is reaped. The time that it takes has no target."""
    runs = runner.interleave({"stops": Command("stopping", ("stop500",), own_python)})["stops"]
    for label, figure in {"One at a time": "singly_ms", "All at once": "together_ms"}.items():
        times = [time for run in runs for time in run[figure]]
        row = {"Stopped": label, "Stops": len(times), "Median": statistics.median(times)}
        row["99th percentile"] = statistics.quantiles(times, n=100, method="inclusive")[98]
        report.add("From stop to reaped with 500 turns streaming, in ms", row)


def test_flooding(runner, own_python, report):
    """A flood loses no event. How long it holds up a sibling has no target."""
    runs = runner.interleave({flood: Command("flooding", (flood,), own_python) for flood in FLOODS})
    wall, cpu = medians(runs, "wall_ms"), medians(runs, "cpu_ms")
    for flood, label in FLOODS.items():
        row = {"Flood": label, "Wall time": wall[flood], "CPU time": cpu[flood]}
        row["Worst wall time"] = max(run["wall_ms"] for run in runs[flood])
        report.add("The longest that a sibling is held up, in ms", row)
