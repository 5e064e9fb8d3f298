"""Recovery from any commit, on PostgreSQL. A crash is a copy of the rows in a new schema."""

import itertools

import psycopg
import pytest

from agentloop.store._postgres import Postgres
from tests.store.test_agent_recovery import *  # noqa: F403
from tests.store.test_background_recovery import *  # noqa: F403
from tests.store.test_recovery import *  # noqa: F403

del url  # noqa: F821 (SQLite's, which would hide this folder's)


class Schemas:
    backend = Postgres

    def __init__(self):
        self._names = (f"copy{number}" for number in itertools.count())

    def expire_leases(self, url):
        with psycopg.connect(url) as connection:
            connection.execute("UPDATE agentloop_turns SET lease_until = 0")

    def crash(self, url):
        schema = next(self._names)
        with psycopg.connect(url) as connection:
            connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            connection.execute(f"CREATE SCHEMA {schema}")
            tables = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
            for (table,) in connection.execute(tables).fetchall():
                connection.execute(f"CREATE TABLE {schema}.{table} (LIKE {table} INCLUDING ALL)")
                connection.execute(f"INSERT INTO {schema}.{table} TABLE {table}")
        copy = f"{url.partition('?')[0]}?options=-csearch_path%3D{schema}"
        self.expire_leases(copy)
        return copy


@pytest.fixture
def database():
    return Schemas()
