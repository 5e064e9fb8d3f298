"""Code mode's pauses and crashes, on PostgreSQL."""

from tests.code.test_pauses import (  # noqa: F401
    test_a_stored_program_goes_on,
    test_after_a_crash_it_is_interrupted_and_never_run_afresh,
)
