"""Runs drivers in turns, each in a fresh process, against one model server."""

import json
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
