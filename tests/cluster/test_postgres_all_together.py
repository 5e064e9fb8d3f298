"""Every feature for long work at once, on PostgreSQL."""

from tests.hooks.test_all_together import (  # noqa: F401
    test_every_feature_in_every_format_outlives_a_kill_and_a_pause,
)
