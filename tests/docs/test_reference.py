"""docs/reference.md says what the code says."""

import re

from tests.docs.reference import COMMAND, PAGE, write_reference
from tests.test_public_api import PINNED


def test_the_reference_is_current():
    """It changes with every public signature and docstring."""
    written = PAGE.read_text(encoding="utf-8").splitlines()
    assert written == write_reference().splitlines(), f"It is stale. Run: {COMMAND}"


def test_the_reference_leaves_out_no_pinned_name():
    """The pinned API is found by another route, so it shows what the generator passes over."""
    shown = set(re.findall(r"\w+", PAGE.read_text(encoding="utf-8")))
    pinned = re.findall(r"(\w+)(?=[(=,)]| =| class| type|$)", PINNED.read_text("utf-8"), re.M)
    assert len(pinned) > 500
    assert not {name for name in pinned if name.isidentifier()} - shown
