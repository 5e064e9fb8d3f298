"""Stored conversations on SQLite."""

import contextlib
import shutil
import sqlite3
import types

import pytest

from agentloop.store import _listing, open_store
from tests.store.conversations import *  # noqa: F403
from tests.store.conversations import MINE, OTHERS, PAGES
from tests.store.released import FIXTURES, check_released_store


@pytest.fixture
def url(tmp_path):
    return str(tmp_path / "chat.db")


@pytest.fixture
def released_url(url):
    return shutil.copy(FIXTURES / "store-v1.db", url)


@pytest.fixture
def sql():
    def execute(url, statement):
        with contextlib.closing(sqlite3.connect(url)) as connection, connection:
            return connection.execute(statement).fetchall()

    return execute


async def test_a_page_takes_as_many_steps_among_100_000_others(url, sql):
    """Steps of SQLite's virtual machine, with and without a prefix and a cursor."""

    def steps(prefix, before):
        taken = []
        with contextlib.closing(sqlite3.connect(url)) as connection:
            connection.execute("SELECT 1 FROM agentloop_listing LIMIT 0")  # loads the schema
            connection.set_progress_handler(lambda: taken.append(1), 1)
            db = types.SimpleNamespace(execute=connection.execute)
            assert len(_listing.read_page(db, prefix, before, 20)[0]) == 20
        return len(taken)

    async with open_store(url):
        sql(url, MINE)
    alone = [steps(*page) for page in PAGES]
    sql(url, OTHERS)
    assert [steps(*page) for page in PAGES] == pytest.approx(alone, abs=10)


async def test_a_released_store_of_version_2_goes_on(url):
    await check_released_store(shutil.copy(FIXTURES / "store-v2.db", url))
