"""What every kind of store must do, on PostgreSQL."""

from tests.store.conformance import *  # noqa: F403
