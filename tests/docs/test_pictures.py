"""The committed pictures agree with the manual, and show on a git host's page."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.docs.pictures.cpu_table import label_id, read_cpu_table

IMAGES = Path(__file__).parents[2] / "docs" / "images"


def test_the_chart_shows_the_tables_times():
    """Every time in the table labels a bar, and no other does."""
    shown = {
        element.get("id"): "".join(element.itertext()).strip()
        for element in ElementTree.parse(IMAGES / "benchmark.svg").iter()
        if element.get("id", "").startswith("time-")
    }
    measured = {
        label_id(workload, library): time
        for workload, times in read_cpu_table().items()
        for library, time in times.items()
    }
    assert "time-burst-agentloop" in measured
    assert shown == measured, "The chart is stale. Run: nox -s pictures -- benchmark"


@pytest.mark.parametrize("path", sorted(IMAGES.glob("*.svg")), ids=lambda path: path.name)
def test_a_drawing_needs_nothing_outside_its_file(path):
    """A git host runs no script in an image, and fetches nothing for it."""
    outside = r"<script|<foreignObject|@import|url\((?!#)|href=\"(?!#)"
    assert not re.findall(outside, path.read_text(encoding="utf-8"))
