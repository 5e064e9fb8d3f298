"""The store in PostgreSQL, which processes on many machines may share."""

import contextlib
import functools
import secrets
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import psycopg
import trio
from psycopg import errors

from .._values.errors import StoreError
from ._database import Connection, in_thread
from ._postgres_connection import STOP_MARK, PostgresConnection, parse_url
from ._schema import MIGRATIONS, migrate

T = TypeVar("T")

_RETRY_SECONDS = 10
# Two writers met. The second time round, the loser sees what the winner wrote.
_CONFLICTS = (errors.DeadlockDetected, errors.SerializationFailure, errors.UniqueViolation)
_MAX_CONFLICTS = 5
# A reader locks no row, and may take long to parse a history.
_READER_SETTINGS = {"idle_in_transaction_session_timeout": "60s"}


def _pauses() -> Iterator[float]:
    yield from (0, 0.05, 0.1, 0.2, 0.4)
    while True:
        yield 0.5


class _Link:
    """A connection that is opened again when it is lost."""

    def __init__(self, connect: Callable[[], PostgresConnection]) -> None:
        self._connect = connect
        self._connection: PostgresConnection | None = None

    def open(self) -> PostgresConnection:
        if self._connection is None:
            self._connection = self._connect()
        return self._connection

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def run(self, transact: Callable[[PostgresConnection], T]) -> T:
        pauses, conflicts, deadline = _pauses(), 0, None
        while True:
            try:
                return transact(self.open())
            except (psycopg.Error, OSError) as error:
                is_lost = self._connection is None or self._connection.is_lost
                if is_lost:
                    self.close()
                conflicts += isinstance(error, _CONFLICTS)
                may_pass = is_lost or (isinstance(error, _CONFLICTS) and conflicts < _MAX_CONFLICTS)
                deadline = deadline or time.monotonic() + _RETRY_SECONDS
                if not may_pass or time.monotonic() >= deadline:
                    raise _explain(error, is_lost=is_lost) from error
            time.sleep(next(pauses))


class Postgres:
    poll_seconds: float | None = None
    has_remains = False

    def __init__(self, url: str, *, create: bool) -> None:
        self._parameters = parse_url(url)
        self._channel = ""
        # Each write holds this lock, so that a repeat waits for the attempt whose answer was lost.
        self._lock = secrets.randbits(63)
        self._writer = _Link(functools.partial(self._connect, {}))
        self._reader = _Link(functools.partial(self._connect, _READER_SETTINGS))
        self._listener = _Link(self._connect_and_listen)
        with contextlib.ExitStack() as opened:
            opened.callback(self.close)
            try:
                self._writer.open()  # with no second try, so that a wrong URL fails at once
                self._channel = self.write(functools.partial(prepare, create=create))
                self._writer.open().channel = self._channel
                self._reader.open()
                self._listener.open()
            except (psycopg.Error, OSError) as error:
                raise _explain_refusal(error) from error
            opened.pop_all()

    def read(self, work: Callable[[Connection], T]) -> T:
        return self._reader.run(lambda connection: connection.read(work))

    def write(self, work: Callable[[Connection], T]) -> T:
        return self._writer.run(lambda connection: connection.write(work, self._lock))

    async def listen(self, changed: Callable[[str | None, bool], None]) -> None:
        pauses = _pauses()
        while True:
            try:
                connection = await in_thread(self._listener.open)
                changed(None, True)
                while True:
                    for payload in connection.take_notifications():
                        changed(payload[1:], payload.startswith(STOP_MARK))
                    pauses = _pauses()
                    await trio.lowlevel.wait_readable(connection.socket)
            except (psycopg.Error, OSError, StoreError):  # reads and writes report an outage
                self._listener.close()
            await trio.sleep(next(pauses))

    def close(self) -> None:
        for link in (self._listener, self._reader, self._writer):
            link.close()

    def _connect(self, settings: dict[str, str]) -> PostgresConnection:
        connection = PostgresConnection(self._parameters, settings)
        connection.channel = self._channel
        return connection

    def _connect_and_listen(self) -> PostgresConnection:
        with contextlib.ExitStack() as opened:
            connection = self._connect({})
            opened.callback(connection.close)
            connection.execute(f"LISTEN {self._channel}")
            opened.pop_all()
        return connection


def _cause(error: Exception) -> str:
    # Only the first line of a server's error, as the rest may quote a conversation.
    primary = error.diag.message_primary if isinstance(error, psycopg.Error) else None
    return " ".join((primary or str(error)).split()).rstrip(".")


def _explain(error: Exception, *, is_lost: bool) -> StoreError:
    code, remedy = None, "See PostgreSQL's log, and check that its disk has room."
    if is_lost:
        code = "store_unavailable"
        remedy = "Check that PostgreSQL is running, and takes connections at the URL's address."
    elif isinstance(error, errors.LockNotAvailable | errors.QueryCanceled):
        code = "store_unavailable"
        remedy = "Look in pg_stat_activity for what locks the store's tables or loads the server."
    elif isinstance(error, errors.InsufficientPrivilege):
        remedy = (
            "Grant the role SELECT, INSERT, UPDATE and DELETE on the agentloop_ tables. "
            "To make or migrate them it needs CREATE on the schema, and to own them."
        )
    return StoreError(f"The store failed: {_cause(error)}.", code=code, next_action=remedy)


def _explain_refusal(error: Exception) -> StoreError:
    # libpq gives no SQLSTATE for a failure to connect.
    cause = _cause(error)
    if any(word in cause for word in ("password", "pg_hba.conf", 'role "', "permission denied")):
        code, remedy = None, "Check the URL's user and password, and that the role may connect."
    elif 'database "' in cause and "does not exist" in cause:
        code, remedy = "no_store", "Check the database's name, or make it with CREATE DATABASE."
    elif isinstance(error, psycopg.ProgrammingError) or "parameter" in cause or "invalid" in cause:
        code, remedy = None, "Check the URL's options."
    else:
        return _explain(error, is_lost=True)
    return StoreError(f"The store cannot be opened: {cause}.", code=code, next_action=remedy)


_LOCK_CLASS = int.from_bytes(b"AgLp")


def prepare(db: Connection, *, create: bool) -> str:
    """Bring the tables up to date, in the caller's transaction. Returns the store's channel."""
    found = db.execute(
        "SELECT oid, nspname, current_database() FROM pg_namespace WHERE nspname = current_schema()"
    )
    if not found:
        raise StoreError(
            "No schema on the search path exists and is open to this role.",
            code="no_store",
            next_action="Run CREATE SCHEMA, or GRANT USAGE, CREATE ON SCHEMA to the role.",
        )
    [(schema, name, database)] = found
    where = f"Schema {name!r} of database {database!r}"
    if _version(db, schema, where) != len(MIGRATIONS):
        db.execute("SELECT pg_advisory_xact_lock(?, ?::oid::int)", [_LOCK_CLASS, schema])
        _migrate(db, _version(db, schema, where), where, create)  # another may have come first
    return f"agentloop_{schema}"


def _version(db: Connection, schema: int, where: str) -> int:
    columns = db.execute(
        "SELECT attname FROM pg_attribute JOIN pg_class ON pg_class.oid = attrelid"
        " WHERE relnamespace = ? AND relname = 'agentloop_schema'",
        [schema],
    )
    if not columns:
        return 0
    if ("agentloop_version",) in columns:
        match db.execute("SELECT agentloop_version FROM agentloop_schema"):
            case [(int(version),)] if version > 0:
                return version
    raise _foreign(where)


def _migrate(db: Connection, version: int, where: str, create: bool) -> None:
    if not (version or create):
        raise StoreError(
            f"{where} has no store.",
            code="no_store",
            next_action="Check the URL's database and search_path.",
        )
    try:
        if not version:
            db.execute("CREATE TABLE agentloop_schema (agentloop_version INTEGER NOT NULL)")
            db.execute("INSERT INTO agentloop_schema VALUES (0)")
        version = migrate(db, version, where)
    except psycopg.errors.DuplicateTable:
        raise _foreign(where) from None
    db.execute("UPDATE agentloop_schema SET agentloop_version = ?", [version])


def _foreign(where: str) -> StoreError:
    return StoreError(
        f"{where} has a table with a name that the store needs, but which is not the store's.",
        code="foreign_store",
        next_action="Give open_store another database or schema. This one was left untouched.",
    )
