"""A long history must neither make each turn much dearer nor hold up the loop."""

import json
import subprocess
import sys

import pytest

from tests.bench.running import DRIVERS

MODELS = {"a scripted model": (), "a model over HTTP": ("--http",)}
MAX_GROWTH = 2
MAX_STEP_MS = 20


def measure(config, name, size, options=()):
    size = max(size // config.option.shrink, 20)
    command = [sys.executable, DRIVERS / "growing.py", name, str(size), *options]
    return json.loads(subprocess.check_output(command, timeout=300))


def judge_growth(report, what, figures):
    ratio = figures["large"] / figures["small"]
    row = {"CPU time, in ms": what, "Long": figures["large"], "Short": figures["small"]}
    report.add("Growth", row | {"Ratio": f"{ratio:.2f}x", "Target": f"≤ {MAX_GROWTH}x"})
    report.judge(ratio <= MAX_GROWTH, f"{ratio:.2f}x, over the target of {MAX_GROWTH}x")


@pytest.mark.parametrize("model", MODELS)
def test_stored_turns(pytestconfig, report, model):
    figures = measure(pytestconfig, "turns", 1000, MODELS[model])
    judge_growth(report, f"The 1,000th stored turn against the 10th, with {model}", figures)


def test_cassette(pytestconfig, report):
    figures = measure(pytestconfig, "cassette", 1000)
    judge_growth(report, "An exchange in a cassette of 1,000 against one of 100", figures)


@pytest.mark.parametrize("model", MODELS)
def test_longest_step(pytestconfig, report, model):
    figures = measure(pytestconfig, "steps", 10_000, MODELS[model])
    row = {"With": model, "Passed in": figures["passed"], "Stored": figures["stored"]}
    title = "The longest task step with 10,000 messages, in ms of CPU time"
    report.add(title, row | {"Target": f"≤ {MAX_STEP_MS}"})
    report.judge(max(figures.values()) <= MAX_STEP_MS, f"{figures}, over {MAX_STEP_MS} ms")
