"""One connection to PostgreSQL, on which every wait has an end.

Values are bound here, and statements go as plain text, many to a round trip. A pipeline would save
as many trips, but inside one the server never times out an idle transaction, so a frozen process
would keep its locks.
"""

import contextlib
import math
import re
import socket
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict

from .._values.errors import ConfigError, StoreError
from ._database import Connection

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
            self._unsent += [cursor.mogrify(template, row) for row in rows]

    def now(self) -> float:
        """The server's time, which comes with every read."""
        if self._now is None:
            self.execute("SELECT 1")
        assert self._now is not None
        return self._now

    def erase(self) -> None:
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
