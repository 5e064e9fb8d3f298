"""The store in PostgreSQL, which processes on many machines may share. Every wait has an end.

Values are bound here, and statements go as plain text, many to a round trip. A pipeline would save
as many trips, but inside one the server never times out an idle transaction, so a frozen process
would keep its locks.
"""

import contextlib
import functools
import math
import re
import secrets
import socket
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import psycopg
import trio
from psycopg import errors
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict

from .._values.errors import ConfigError, StoreError
from ._database import Connection, in_thread
from ._schema import MIGRATIONS, migrate

T = TypeVar("T")

STOP_MARK, EVENTS_MARK = "!", "+"

_CLIENT_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
    "fallback_application_name": "agentloop",
}
_SERVER_DEFAULTS = {
    "idle_in_transaction_session_timeout": "5s",
    "lock_timeout": "10s",  # outlasts a frozen process's locks
    "statement_timeout": "15s",
    "tcp_user_timeout": "10s",  # for a process that froze while the server was sending to it
    "extra_float_digits": "3",  # leases are compared exactly
}
_ANSWER_MARGIN_SECONDS = 2
_RETRY_SECONDS = 10
_MAX_UNSENT = (
    2000  # statements, so that a long job outlasts neither the idle nor the answer timeout
)
# Two writers met. The second time round, the loser sees what the winner wrote.
_CONFLICTS = (errors.DeadlockDetected, errors.SerializationFailure, errors.UniqueViolation)
_MAX_CONFLICTS = 5
# A reader locks no row, and may take long to parse a history.
_READER_SETTINGS = {"idle_in_transaction_session_timeout": "60s"}
_LOCK_CLASS = int.from_bytes(b"AgLp")
_GIVES_NO_ROWS = re.compile(r"\s*(INSERT|UPDATE|DELETE)\b(?!.*\bRETURNING\b)", re.I | re.S)


def parse_url(url: str) -> dict[str, Any]:
    # After a bare @ or / in a password, libpq takes the rest for a host or database, and quotes it.
    if url.isprintable() and not re.match(r"\w+://[^@/]*[@/][^?]*@", url):
        with contextlib.suppress(psycopg.Error, UnicodeError):  # its message quotes the URL
            return _CLIENT_DEFAULTS | conninfo_to_dict(url) | {"client_encoding": "UTF8"}
    raise ConfigError(
        "The store's PostgreSQL URL is malformed, or has an option that libpq does not know.",
        next_action="Use postgresql://user:password@host:5432/database, "
        "and percent-encode any @, /, % or space in its parts.",
    )


class _Impatient(psycopg.Connection[Any]):
    """Cuts its own socket when a round trip takes longer than `answer_seconds`.

    A server that hangs keeps none of its own timeouts, while its kernel answers keepalives.
    """

    answer_seconds = 10.0

    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        return super().wait(self._within_deadline(gen), *args, **kwargs)

    def _within_deadline(self, exchange: PQGen[T]) -> PQGen[T]:
        # psycopg resumes this ten times a second even if the server is silent, to allow Ctrl-C.
        deadline = time.monotonic() + self.answer_seconds
        try:
            awaited = next(exchange)
            while True:
                awaited = exchange.send((yield awaited))
                if time.monotonic() >= deadline:
                    self._cut()
        except StopIteration as end:
            return cast(T, end.value)

    def _cut(self) -> None:
        """libpq then reports a lost connection, as it does for any other cut."""
        with contextlib.suppress(OSError), socket.socket(fileno=socket.dup(self.fileno())) as sock:
            sock.shutdown(socket.SHUT_RDWR)


class PostgresConnection:
    """Holds writes back until the next read or the commit.

    Attributes:
        socket: A duplicate, whose number stays its own even after libpq has dropped the original.
        channel: Where `announce` sends.
    """

    dialect = "postgresql"
    size_of_body = "octet_length(body)"
    row_id = "ctid"
    for_update = " FOR UPDATE"
    live_owners: Collection[str] = ()

    def __init__(self, parameters: Mapping[str, Any], settings: Mapping[str, str]) -> None:
        self.channel = ""
        self._unsent: list[str] = []
        self._clock = "clock_timestamp()"
        self._now: float | None = None
        with contextlib.ExitStack() as opened:
            self._raw = _Impatient.connect(autocommit=True, prepare_threshold=None, **parameters)
            opened.callback(self._raw.close)
            self.socket = opened.enter_context(socket.socket(fileno=socket.dup(self._raw.fileno())))
            self._require_utf8()
            self._configure(_SERVER_DEFAULTS | dict(settings))
            opened.pop_all()

    @property
    def is_lost(self) -> bool:
        return self._raw.closed

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        self.execute_many(sql, [parameters])
        return [] if _GIVES_NO_ROWS.match(sql) else self._read()

    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        template = sql.replace("%", "%%").replace("?", "%s")
        with psycopg.ClientCursor(self._raw) as cursor:
            for row in rows:
                if len(self._unsent) >= _MAX_UNSENT:
                    self._send("")
                self._unsent.append(cursor.mogrify(template, row))

    def now(self) -> float:
        """The server's time, which comes with every read."""
        if self._now is None:
            self.execute("SELECT 1")
        assert self._now is not None
        return self._now

    def erase(self, table: str, where: str, parameters: Sequence[object]) -> None:
        pass  # the server's own vacuum and log retention decide

    def announce(self, turn_id: str, *, is_stop: bool = False) -> None:
        mark = STOP_MARK if is_stop else EVENTS_MARK
        self.execute_many(f"NOTIFY {self.channel}, ?", [[mark + turn_id]])

    def read(self, work: Callable[[Connection], T]) -> T:
        # A lease is judged at the time of the snapshot that shows it.
        self._clock = "transaction_timestamp()"
        return self._transact("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", work)

    def write(self, work: Callable[[Connection], T], lock: int) -> T:
        """Run `work` once every other transaction with this `lock` has ended."""
        self._clock = "clock_timestamp()"
        begin = f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock({lock})"
        return self._transact(begin, work)

    def take_notifications(self) -> list[str]:
        """What has arrived, without blocking."""
        self._raw.pgconn.consume_input()
        return [
            each.extra.decode(errors="replace") for each in iter(self._raw.pgconn.notifies, None)
        ]

    def close(self) -> None:
        self._raw.close()
        self.socket.close()

    def _transact(self, begin: str, work: Callable[[Connection], T]) -> T:
        self._unsent, self._now = [begin], None
        try:
            value = work(self)
            self._send("COMMIT")
        except BaseException:
            self._unsent = []
            try:
                self._send("ROLLBACK")
            except psycopg.Error:
                self.close()
            raise
        return value

    def _read(self) -> list[Any]:
        *_, rows, [(self._now,)] = self._send(f"SELECT extract(epoch FROM {self._clock})::float8")
        return rows

    def _send(self, last: str) -> list[list[Any]]:
        """Make one round trip, and give the rows of each statement."""
        script, self._unsent = ";\n".join([*self._unsent, last]), []
        with psycopg.ClientCursor(self._raw) as cursor:
            cursor.execute(script.encode())
            results = []
            while True:
                results.append(cursor.fetchall() if cursor.description else [])
                if not cursor.nextset():
                    return results

    def _require_utf8(self) -> None:
        if (encoding := self._raw.info.parameter_status("server_encoding")) != "UTF8":
            raise StoreError(
                f"The database's encoding is {encoding}, which cannot hold every text.",
                next_action="Use one made with CREATE DATABASE ... ENCODING 'UTF8'.",
            )

    def _configure(self, settings: Mapping[str, str]) -> None:
        # The source of whatever the URL's options= or PGOPTIONS has set is "client".
        self.execute_many(
            "SELECT set_config(name, ?, false) FROM pg_settings"
            " WHERE name = ? AND source <> 'client'",
            [(value, name) for name, value in settings.items()],
        )
        [(milliseconds,)] = self.execute(
            "SELECT setting::int FROM pg_settings WHERE name = 'statement_timeout'"
        )
        self._raw.answer_seconds = (
            milliseconds / 1000 + _ANSWER_MARGIN_SECONDS if milliseconds else math.inf
        )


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
