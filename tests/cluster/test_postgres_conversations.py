"""Stored conversations on PostgreSQL, in a database that sorts text as a dictionary does."""

import types

import psycopg
import pytest

from agentloop import StoreError
from agentloop.store import _listing, open_store
from tests.cluster.in_process import Rig
from tests.cluster.test_postgres_opening import execute
from tests.store.conformance import ECHO
from tests.store.conversations import *  # noqa: F403
from tests.store.conversations import MINE, OTHERS, PAGES
from tests.store.released import FIXTURES


@pytest.fixture
def url(postgres):
    postgres.start()
    return postgres.new_database("TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en-US'")


@pytest.fixture
def released_url(url):
    execute(url, (FIXTURES / "store-v1.sql").read_text(encoding="utf-8"))
    return url


@pytest.fixture
def sql():
    return execute


async def test_a_page_reads_few_blocks_among_100_000_others(url):
    """With and without a prefix, a cursor and the planner's statistics."""
    blocks = []

    def explain(statement, parameters):
        with psycopg.connect(url, cursor_factory=psycopg.ClientCursor) as connection:
            statement = "EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) " + statement.replace("?", "%s")
            plan = connection.execute(statement, parameters).fetchone()[0][0]["Plan"]
        assert plan["Actual Rows"] == 20
        blocks.append(plan["Shared Hit Blocks"] + plan["Shared Read Blocks"])
        return []

    async with open_store(url):
        execute(url, MINE)
    for change in OTHERS, "ANALYZE agentloop_listing":
        execute(url, change)
        for prefix, before in PAGES:
            _listing.read_page(types.SimpleNamespace(execute=explain), prefix, before, 20)
    assert max(blocks) < 40, blocks  # the table alone has over 600


async def test_a_remote_result_is_never_made_of_an_edits_messages(temporal, url):
    """A turn before the cut still gives its result, and one after it says what happened."""
    rig = Rig(temporal, url)
    async with rig.client() as client, rig.worker(ECHO):
        handles, results = [], []
        for prompt, keep in ("one", None), ("two", None), ("TWO", 2):
            handles.append(await client.start_turn(ECHO, prompt, conversation_id="c", keep=keep))
            results.append(await handles[-1].wait())
        assert [each.text for each in results[2].messages] == ["one", "heard 1", "TWO", "heard 3"]
        assert (await handles[0].wait()).messages == results[0].messages
        with pytest.raises(StoreError) as caught:
            await handles[1].wait()
        assert caught.value.code == "messages_dropped"
