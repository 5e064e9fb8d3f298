"""Reads the table of CPU times in docs/performance.md, which is the only source of the chart."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs" / "performance.md"
TABLE = re.compile(r"^#+ CPU time, in ms\n(?:(?!\|).*\n)*((?:\|.*\n)+)", re.MULTILINE)
NOT_LIBRARIES = ("Floor", "Best peer / ours", "Target")


def read_cpu_table():
    """For each workload, each library's time as it is written."""
    lines = TABLE.search(PAGE.read_text(encoding="utf-8"))[1].replace("`", "").splitlines()
    headings, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    table = {}
    for row in rows:
        cells = dict(zip(headings, row, strict=True))
        workload = cells.pop("Workload")
        table[workload] = {name: time for name, time in cells.items() if name not in NOT_LIBRARIES}
    # The charts share their labels, so a library needs a time in each.
    gaps = {name for times in table.values() for name, time in times.items() if time == "not run"}
    return {
        workload: {name: time for name, time in times.items() if name not in gaps}
        for workload, times in table.items()
    }


def label_id(workload, library):
    """The id of the SVG element that shows this time."""
    return re.sub(r"\W+", "-", f"time {workload.partition(':')[0]} {library}")
