"""Runs drivers in turns, each in a fresh process, against one model server."""

import json
import os
import platform
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

DRIVERS = Path(__file__).parent / "drivers"
# Either would make some library compile its source at every import.
CLEARED = ("PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX")


class Command(NamedTuple):
    driver: str
    arguments: tuple[str, ...]
    python: str | Path = sys.executable


def ours(*arguments):
    return Command("with_agentloop", arguments)


class Runner:
    def __init__(self, port, repeat, shrink):
        self.repeat = repeat
        self.options = [f"--port={port}", f"--shrink={shrink}"]

    def run(self, command):
        script = DRIVERS / f"{command.driver}.py"
        output = subprocess.check_output(
            [command.python, "-W", "ignore", script, *command.arguments, *self.options],
            env={name: value for name, value in os.environ.items() if name not in CLEARED},
            timeout=600,
        )
        figures = json.loads(output.splitlines()[-1])
        assert figures["python"] == platform.python_version(), (
            f"{command.python} is another version of Python. Delete its environment."
        )
        return figures

    def interleave(self, commands):
        """Every command once, then again, so that a slow spell falls on all alike."""
        runs = {label: [] for label in commands}
        for _ in range(self.repeat):
            for label, command in commands.items():
                runs[label].append(self.run(command))
            print(end="+", flush=True)
        return runs


def medians(runs, figure):
    return {label: statistics.median(run[figure] for run in each) for label, each in runs.items()}
