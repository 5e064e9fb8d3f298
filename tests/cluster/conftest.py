"""The servers, each started when a test first needs it and ended with the run."""

import pytest

from tests.cluster.servers import run_postgres, run_temporal


@pytest.fixture(scope="session")
def postgres(outside_environment):
    with run_postgres(outside_environment) as server:
        yield server


@pytest.fixture
def url(postgres):
    """An empty database."""
    postgres.start()  # an earlier test may have failed while it was down
    return postgres.new_database()


@pytest.fixture(scope="session")
def temporal(outside_environment):
    """The dev server's "host:port"."""
    with run_temporal(outside_environment) as address:
        yield address
