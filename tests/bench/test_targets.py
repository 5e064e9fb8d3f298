"""One test for each target. Every run also checks its own counts, in its driver."""

import statistics

import pytest

from tests.bench.running import Command, medians, ours

# What each is, and the least that the best peer's CPU time divided by ours may be.
WORKLOADS = {
    "burst": ("20,000 deltas", 3.5),
    "steps50": ("50 steps", 5),
    "steps200": ("200 steps", 7),
    "wide200": ("200 parallel tools", 3.5),
    "many500": ("500 turns at once", 3.5),
    "cold": ("import and first turn", 3),
    "paced": ("one slow stream", None),
}
FLOODS = {
    "quiet": "None: a slow stream",
    "deltas": "A burst of 20,000 deltas",
    "emits": "A tool that emits 20,000 times",
}


def compare(report, title, label, figures, target):
    """Reports the best peer's figure divided by ours, and holds it to `target`."""
    best = min(value for name, value in figures.items() if name not in ("agentloop", "Floor"))
    ratio = best / figures["agentloop"]
    verdict = {"Best peer / ours": f"{ratio:.2f}x", "Target": f"≥ {target}x" if target else "none"}
    report.add(title, {"Workload": label, **figures, **verdict})
    if target:
        assert ratio >= target, f"{label}: {ratio:.2f}x, under the target of {target}x"


def hold_to_baseline(runner, report, label, figure, command, baseline, target):
    """Reports one of our figures divided by another, and holds it to `target`."""
    cost, base = medians(runner.interleave({"it": command, "base": baseline}), figure).values()
    ratio = cost / base
    row = {"CPU time": label, "Measured": cost, "Baseline": base, "Ratio": f"{ratio:.2f}x"}
    report.add("agentloop against itself", row | {"Target": f"≤ {target}x"})
    assert ratio <= target, f"{label}: {ratio:.2f}x, over the target of {target}x"


@pytest.mark.parametrize("workload", WORKLOADS)
def test_cpu(workload, side_by_side, report):
    """A workload takes several times less CPU than in the best peer."""
    description, target = WORKLOADS[workload]
    figures = {name: cpu * 1e3 for name, cpu in medians(side_by_side(workload), "cpu_s").items()}
    compare(report, "CPU time, in ms", f"`{workload}`: {description}", figures, target)


def test_memory(side_by_side, report):
    """A live turn takes no more memory than in the best peer."""
    figures = medians(side_by_side("many500"), "kib_per_turn")
    compare(report, "Memory for each live turn, in KiB", "`many500`", figures, 1)


def test_scaling(runner, report):
    """A turn among 2,000 costs little more than one among 200."""
    label = "A turn among 2,000 against one among 200, ms"
    many, few = ours("many2000"), ours("many200")
    hold_to_baseline(runner, report, label, "cpu_ms_per_turn", many, few, 1.3)


@pytest.mark.parametrize("model", ["OpenAIResponses", "Anthropic", "Gemini"])
def test_format(model, runner, report):
    """A delta costs about the same in each wire format."""
    label = f"A delta in `{model}` against `OpenAIChat`, µs"
    other = ours("burst", f"--format={model}")
    hold_to_baseline(runner, report, label, "cpu_us_per_delta", other, ours("burst"), 1.5)


def test_store(runner, report):
    """The SQLite store at most doubles a turn's cost."""
    label = "A turn of `many500` with SQLite against without, ms"
    stored = ours("many500", "--store")
    hold_to_baseline(runner, report, label, "cpu_ms_per_turn", stored, ours("many500"), 2)


@pytest.mark.parametrize("workload", ["burst", "steps50", "many500"])
def test_asyncio_host(workload, runner, report):
    """A caller on asyncio, whose tools run there too, pays at most 1.7 times what Trio's does."""
    label = f"A turn of `{workload}` from asyncio against from Trio, ms"
    hosted = ours(workload, "--host=asyncio")
    hold_to_baseline(runner, report, label, "cpu_ms_per_turn", hosted, ours(workload), 1.7)


def test_stopping(runner, report):
    """Every stopped turn is reaped. The time that it takes has no target."""
    runs = runner.interleave({"stops": Command("stopping", ("stop500",))})["stops"]
    for label, figure in {"One at a time": "singly_ms", "All at once": "together_ms"}.items():
        times = [time for run in runs for time in run[figure]]
        row = {"Stopped": label, "Stops": len(times), "Median": statistics.median(times)}
        row["99th percentile"] = statistics.quantiles(times, n=100, method="inclusive")[98]
        report.add("From stop to reaped with 500 turns streaming, in ms", row)


def test_flooding(runner, report):
    """A flood loses no event. How long it holds up a sibling has no target."""
    runs = runner.interleave({flood: Command("flooding", (flood,)) for flood in FLOODS})
    wall, cpu = medians(runs, "wall_ms"), medians(runs, "cpu_ms")
    for flood, label in FLOODS.items():
        row = {"Flood": label, "Wall time": wall[flood], "CPU time": cpu[flood]}
        row["Wall time, worst run"] = max(run["wall_ms"] for run in runs[flood])
        report.add("The longest that a sibling is held up, in ms", row)
