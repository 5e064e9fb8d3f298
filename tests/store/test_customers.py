"""Billing, deleting, importing and guarded edits on SQLite."""

import shutil
import sqlite3

import pytest

from agentloop.store import _sqlite
from tests.store.customers import *  # noqa: F403
from tests.store.customers import costs_of_each_call, crowd
from tests.store.released import FIXTURES
from tests.store.test_conversations import sql, url  # noqa: F401


@pytest.fixture
def released(url):  # noqa: F811
    return lambda version: shutil.copy(FIXTURES / f"store-v{version}.db", url)


async def test_each_call_takes_as_many_steps_among_many_others(url, sql, monkeypatch):  # noqa: F811
    """Steps of SQLite's virtual machine. Apart from those, erasing rewrites a few pages' rows."""
    steps, rewritten, connect, rewrite = [], [], sqlite3.connect, _sqlite.rewrite_around

    def rewrite_and_count(db, dropped):
        before = db.total_changes
        db.set_progress_handler(None, 1)
        rewrite(db, dropped)
        db.set_progress_handler(lambda: steps.append(1), 1)
        rewritten.append((db.total_changes - before) / 2)

    def connect_and_count(*arguments, **options):
        connection = connect(*arguments, **options)
        if options:  # the store's own
            connection.set_progress_handler(lambda: steps.append(1), 1)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_and_count)
    monkeypatch.setattr(_sqlite, "_MAX_REBUILT_BYTES", 0)
    monkeypatch.setattr(_sqlite, "rewrite_around", rewrite_and_count)
    alone = await costs_of_each_call(url, steps.__len__)
    for statement in crowd(3000):  # enough for any scan to show
        sql(url, statement)
    crowded = await costs_of_each_call(url, steps.__len__, f"{101000:016}")
    assert min(alone) > 0 and crowded == pytest.approx(alone, rel=0.2)
    assert max(rewritten) < 2500  # of 18,000 rows, which are as small as can be
