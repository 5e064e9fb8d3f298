"""Opening a PostgreSQL store: its schema, and each way in which a URL can be wrong."""

import logging
import sys
import traceback

import psycopg
import pytest
import trio

from agentloop import AgentloopError, ConfigError, StoreError
from agentloop.store import _schema, open_store
from tests.cluster.servers import PASSWORD, free_port
from tests.store.conformance import ECHO, HANGING, run, serving, stored
from tests.store.released import FIXTURES, check_released_store

TABLES = "SELECT relname FROM pg_class WHERE relnamespace = 'public'::regnamespace ORDER BY 1"


def execute(url, sql):
    with psycopg.connect(url) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else None


async def refusal(url, **options):
    with pytest.raises(AgentloopError) as caught:
        async with open_store(url, **options):
            pass
    assert "hunter2" not in "".join(traceback.format_exception(caught.value)) + repr(caught.value)
    return caught.value


async def test_many_may_open_an_empty_database_at_once(url):
    """Beside another program's tables, under either scheme, and leaving no connection behind."""

    async def use(url):
        async with serving(url) as scheduler:
            assert (await run(scheduler, ECHO)).status == "completed"

    execute(url, "CREATE TABLE notes (x TEXT)")
    async with trio.open_nursery() as nursery:
        for scheme in ("postgresql:", "postgres:") * 3:
            nursery.start_soon(use, url.replace("postgresql:", scheme))
    assert execute(url, "TABLE agentloop_schema") == [(len(_schema.MIGRATIONS),)]
    ours = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'agentloop'"
    with trio.fail_after(5):
        while execute(url, ours):  # noqa: ASYNC110
            await trio.sleep(0.05)


@pytest.mark.parametrize(
    ("sql", "code"),
    [
        ("CREATE TABLE agentloop_events (x TEXT)", "foreign_store"),
        ("CREATE TABLE agentloop_schema (x TEXT)", "foreign_store"),
        ("CREATE TABLE agentloop_schema AS SELECT 99 AS agentloop_version", "newer_store"),
    ],
)
async def test_a_foreign_or_newer_schema_is_refused_untouched(url, sql, code):
    """No table is added."""
    execute(url, sql)
    before = execute(url, TABLES)
    assert ((await refusal(url)).code, execute(url, TABLES)) == (code, before)


async def test_create_false_makes_nothing(url):
    """And opens a store that is there."""
    assert ((await refusal(url, create=False)).code, execute(url, TABLES)) == ("no_store", [])
    async with open_store(url), open_store(url, create=False) as store:
        assert await store.read_conversations() == []


async def test_a_migration_is_all_or_nothing(url):
    """A failed one leaves the old version; a good one keeps the data."""
    async with serving(url) as scheduler:
        result = await run(scheduler, ECHO, conversation_id="c")
    change = "ALTER TABLE agentloop_turns ADD COLUMN extra TEXT"
    _schema.MIGRATIONS.append([change, "not SQL"])
    try:
        assert "syntax" in str(await refusal(url))
        _schema.MIGRATIONS[-1] = [change]
        async with open_store(url) as store:
            assert await stored(store, "c") == result.messages
    finally:
        _schema.MIGRATIONS.pop()


async def test_each_wrong_url_names_its_cause_and_never_its_password(postgres, url, caplog):
    """Nor does a log."""
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "psycopg")
    execute(url, f"CREATE ROLE guest LOGIN PASSWORD '{PASSWORD}'")
    execute(url, "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    latin = postgres.new_database("ENCODING 'LATIN1' TEMPLATE template0")
    for wrong, code, words in [
        (url.replace(PASSWORD, "hunter2"), "store_failed", "user and password"),
        (postgres.url_of("missing"), "no_store", "CREATE DATABASE"),
        (url.replace("//postgres:", "//guest:"), "store_failed", "CREATE on the schema"),
        (url.replace(f":{postgres.port}/", f":{free_port()}/"), "store_unavailable", "is running"),
        (latin, "store_failed", "encoding is LATIN1"),
        (url + "?options=-csearch_path%3Dmissing", "no_store", "CREATE SCHEMA"),
        (url + "?options=-cnonsense%3D1", "store_failed", "URL's options"),
        (url + "?connect_timeout=soon", "store_failed", "URL's options"),
    ]:
        error = await refusal(wrong)
        assert (error.code, words in f"{error} {error.next_action}") == (code, True), error
    for malformed in (url + "?nonsense=1", url + "\0", url.replace(PASSWORD, "hunter2%zz")):
        assert isinstance(await refusal(malformed), ConfigError)
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("password", ["a@hunter2", "1/hunter2"])
def test_a_password_that_is_not_percent_encoded_is_not_taken_for_a_host(password, monkeypatch):
    """It is refused before any connection is tried."""
    monkeypatch.setattr(psycopg, "connect", lambda **_: pytest.fail("It tried to connect."))
    error = trio.run(refusal, f"postgresql://localhost:{password}@127.0.0.1/x")
    assert "percent-encode" in error.next_action


async def test_a_missing_extra_is_named(url):
    """In a process without psycopg."""
    script = (
        "import sys, trio; sys.modules['psycopg'] = None\n"
        "from agentloop.store import open_store\n"
        f"trio.run(open_store({url!r}).__aenter__)"
    )
    done = await trio.run_process([sys.executable, "-c", script], check=False, capture_stderr=True)
    assert b"agentloop[postgres]" in done.stderr


async def test_stores_in_two_schemas_share_nothing(url):
    """Not a turn's id, nor its stop, whose reason may hold a NUL."""
    execute(url, "CREATE SCHEMA other")
    options = "?options=-csearch_path%3Dother,public%20-cstatement_timeout%3D0"
    async with serving(url) as one, serving(url + options) as two, open_store(url) as afar:
        first = await one.start_turn(HANGING, "go", turn_id="t")
        await two.start_turn(HANGING, "go", turn_id="t")
        await afar.request_stop("t", "100%\0 'sure'? \\")
        with trio.fail_after(1):  # sooner than a lease is renewed, so it was told
            assert (await first.wait()).stop_reason == "100% 'sure'? \\"
        assert (await two.store.get_turn("t")).status == "running"


async def test_the_urls_own_timeouts_win(url):
    """A locked table then fails a read at once, and only while it is locked."""
    async with open_store(url + "?options=-clock_timeout%3D50ms") as store:
        with psycopg.connect(url) as locker, trio.fail_after(5):
            locker.execute("LOCK agentloop_turns")
            with pytest.raises(StoreError, match="lock timeout") as caught:
                await store.get_turn("t")
            await trio.lowlevel.checkpoint()
        assert (caught.value.code, await store.get_turn("t")) == ("store_unavailable", None)


@pytest.mark.parametrize("version", [1, 2])
async def test_a_released_store_still_opens_whole(url, version):
    """Its history and journal read, its pause is answered and its interrupted turn resumed."""
    execute(url, (FIXTURES / f"store-v{version}.sql").read_text(encoding="utf-8"))
    await check_released_store(url)
