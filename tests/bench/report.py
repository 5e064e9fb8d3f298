"""The figures as Markdown, ready for docs/performance.md."""

import math
import os
import platform
import re
import textwrap
from importlib.metadata import version
from pathlib import Path

import pytest

FIGURES = re.compile(r"(?<=<!-- figures -->\n\n).*(?=\n\n<!-- end of figures -->)", re.DOTALL)
# Besides targets, the page leaves out these columns. Most repeat a figure from another table.
ONLY_PRINTED = {
    "From asyncio": ("From Trio", "Best peer"),
    "agentloop against itself": ("Measured", "Baseline"),
    "Features": ("Slower peers",),
}


def describe_machine():
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return (
        f"{platform.python_implementation()} {platform.python_version()} on {platform.system()}, "
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{memory:.0f} GiB"
    )


def cell(value):
    if value == math.inf:
        return "not run"
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return str(value)


class Report:
    def __init__(self, repeat, shrink):
        self.repeat, self.shrink = repeat, shrink
        self.peer_versions = []
        self.tables = {}

    def add(self, title, row):
        """Adds a row, a dict by column heading, to the table of that title."""
        self.tables.setdefault(title, []).append(row)

    def judge(self, is_met, miss):
        """Fails the test if its target is missed. A trial's figures can neither meet nor miss."""
        if self.shrink > 1:
            pytest.skip("The counts were right. A trial has no targets.")
        assert is_met, miss

    def write(self, page):
        figures = "\n".join(self.lines(for_page=True))
        page.write_text(FIGURES.sub(lambda _: figures, page.read_text("utf-8")), "utf-8")

    def lines(self, for_page=False):
        if self.shrink > 1:
            yield f"**A trial at 1/{self.shrink} of each size: these figures mean nothing.**\n"
        own = [f"{name} {version(name)}" for name in ("trio", "httpx", "msgspec")]
        versions = ", ".join(dict.fromkeys(own + self.peer_versions))
        setting = f"Samples: up to {self.repeat}. {describe_machine()}. Versions: {versions}."
        yield textwrap.fill(setting, 100, break_on_hyphens=False)
        for title in sorted(self.tables, key=lambda title: not title.startswith("CPU")):
            rows = self.tables[title]
            if for_page:
                left_out = ("Target", *ONLY_PRINTED.get(title.partition(":")[0], ()))
                rows = [{name: row[name] for name in row if name not in left_out} for row in rows]
            yield f"\n### {title}\n"
            yield f"| {' | '.join(rows[0])} |"
            yield "| --- |" + " --: |" * (len(rows[0]) - 1)
            for row in rows:
                yield f"| {' | '.join(map(cell, row.values()))} |"
