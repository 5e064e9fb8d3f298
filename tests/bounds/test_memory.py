"""A quick part of what `nox -s soak` measures."""

import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentloop import Agent
from agentloop._wire.density import ValueCounter
from agentloop.models import OpenAIChat
from tests.bounds.checks import check_crowd, check_flood, check_many_turns, needs_proc
from tests.bounds.floods import serve_floods


@needs_proc
@pytest.mark.parametrize("case", ["endless-line", "gzip-json", "packed-event", "packed-arguments"])
def test_a_flood_ends_in_a_typed_error(case):
    """The process grows by less than the cap plus 10 MiB."""
    check_flood(case)


@needs_proc
def test_a_scheduler_forgets_its_turns():
    """Memory is flat and weak references die, however turns end."""
    check_many_turns(180, http=True)


@needs_proc
def test_stopping_half_a_crowd_leaves_nothing():
    """The others get their own answers, and no task or descriptor is left."""
    check_crowd(60, drain=False)


@pytest.mark.parametrize("shape", ["deltas", "event", "json"])
async def test_allocation_is_linear_in_a_reply_that_fits(shape):
    """At either size, the peak is a few times the text."""
    with serve_floods() as url:
        await Agent(OpenAIChat("m", base_url=f"{url}/hello")).run("go")
        for size in (256, 1024):
            tracemalloc.start()
            try:
                result = await Agent(OpenAIChat("m", base_url=f"{url}/{shape}-{size}")).run("go")
                _, peak = tracemalloc.get_traced_memory()
            finally:
                tracemalloc.stop()
            assert len(result.text) == size * 1024
            assert peak < 8 * size * 1024  # the server's copies count too


def marks_in(value):
    if isinstance(value, dict):
        return max(1, 2 * len(value)) + sum(map(marks_in, value.values()))
    if isinstance(value, list):
        return max(1, len(value)) + sum(map(marks_in, value))
    return 0


TEXTS = st.text('"\\{[,:é\n', max_size=6)
VALUES = st.recursive(TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(VALUES, st.integers(1, 9))
def test_punctuation_in_strings_is_not_counted_as_values(value, step):
    """Code or JSON inside a string costs only its bytes, however the stream is split."""
    data, counter = json.dumps(value).encode(), ValueCounter()
    counts = [counter.feed(data[start : start + step]) for start in range(0, len(data), step)]
    assert sum(counts) == marks_in(value)
