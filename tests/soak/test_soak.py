"""The measurements behind docs/memory.md. Each prints its figures."""

import pytest

from tests.bounds.checks import (
    CAP_MIB,
    check_crowd,
    check_flood,
    check_many_turns,
    measure_reply,
    needs_proc,
)
from tests.bounds.floods import FITTING, FLOODS

pytestmark = needs_proc


@pytest.mark.parametrize("case", FLOODS)
def test_a_flood_ends_in_a_typed_error(case):
    """The process grows by less than the cap plus 10 MiB."""
    check_flood(case)


@pytest.mark.parametrize(("case", "decoded_mib"), [("huge-4", 4), ("huge-15", 15), ("wide-1", 4)])
def test_huge_deltas_cost_a_few_copies_of_one(case, decoded_mib):
    """An event is decoded whole, on top of what is kept."""
    seen = measure_reply(case)
    assert seen["code"] == "payload_too_large"
    assert seen["growth"] < CAP_MIB + 5 * decoded_mib


def test_deep_arguments_get_an_error_result():
    """Arguments that fit but cannot be decoded do not end the turn."""
    seen = measure_reply("deep-arguments")
    assert (seen["code"], seen["results"]) == (None, ["error"])
    assert seen["growth"] < CAP_MIB + 10


@pytest.mark.parametrize("shape", FITTING)
def test_cost_is_linear_up_to_the_cap(shape):
    """Memory is a fixed multiple of the size. Time is noisy, so it is only printed."""
    for size in (4000, 16_000):
        seen = measure_reply(f"{shape}-{size}")
        assert (seen["code"], seen["length"]) == (None, size * 1024)
        assert seen["growth"] < 5 * size / 1024


@pytest.mark.parametrize(("turns", "http"), [(10_000, False), (3000, True)])
def test_thousands_of_turns_are_forgotten(turns, http):
    """Memory is flat and weak references die, however turns end."""
    check_many_turns(turns, http=http)


def test_stopping_half_of_a_thousand_turns_leaves_nothing():
    """The others get their own answers, and no task, thread or descriptor is left."""
    check_crowd(1000, drain=True)
