"""Runs drivers in turns, each in a fresh process, against one model server."""

import json
import math
import os
import platform
import statistics
import subprocess
from pathlib import Path
from typing import NamedTuple

DRIVERS = Path(__file__).parent / "drivers"
# The first two would make some library compile its source at every import. The last would put
# other code before what an environment has installed.
CLEARED = ("PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX", "PYTHONPATH")
# The ways to run agentloop, with the driver's options for each.
VARIANTS = {
    "agentloop": (),
    "asyncio": ("--host=asyncio",),
    "SQLite": ("--store",),
    **{name: (f"--format={name}",) for name in ("OpenAIResponses", "Anthropic", "Gemini")},
}
# A peer that takes this many times the best peer's time is not run again.
FAR_BEHIND = 1.25
LONG_SECONDS = 8  # nor is one whose run is this long, which evens out its own noise


class Command(NamedTuple):
    driver: str
    arguments: tuple[str, ...]
    python: Path


class Need(NamedTuple):
    """The runs that one test reads: of plain agentloop, of `variant`, and perhaps of the peers."""

    workload: str
    variant: str = "agentloop"
    peers: bool = False


class Runner:
    def __init__(self, port, repeat, shrink):
        self.port, self.repeat = port, repeat
        self.options = [f"--port={port}", f"--shrink={shrink}"]

    def run(self, command):
        script = DRIVERS / f"{command.driver}.py"
        output = subprocess.check_output(
            [command.python, "-W", "ignore", script, *self.options, *command.arguments],
            env={name: value for name, value in os.environ.items() if name not in CLEARED},
            timeout=600,
        )
        figures = json.loads(output.splitlines()[-1])
        assert figures["python"] == platform.python_version(), (
            f"{command.python} is another version of Python. Delete its environment."
        )
        return figures

    def interleave(self, commands, peers=()):
        """Every command once, then again, so that a slow spell falls on all alike.

        Of `peers`, only the best so far and those close to it are run again.
        """
        runs = {label: [] for label in commands}
        behind = set()
        for _ in range(self.repeat):
            for label, command in commands.items():
                if label not in behind:
                    runs[label].append(self.run(command))
            so_far = medians({label: runs[label] for label in peers}, "cpu_s")
            behind = {*peers} - {x for x in close_to_best(so_far) if so_far[x] < LONG_SECONDS}
            print(end="+", flush=True)
        return runs


def close_to_best(times):
    return [label for label, time in times.items() if time < min(times.values()) * FAR_BEHIND]


def medians(runs, figure):
    """By label. What was not run is infinite, so that it is never the best."""
    return {
        label: statistics.median([run[figure] for run in each] or [math.inf])
        for label, each in runs.items()
    }
