"""The store in one SQLite file, which several processes on one machine may share."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from .._values.errors import StoreError
from .._values.log import logger
from ._database import Connection
from ._erasing import rewrite_around
from ._schema import MIGRATIONS, migrate, refuse_newer

T = TypeVar("T")

_APPLICATION_ID = int.from_bytes(b"AgLp")
_BUSY_SECONDS = 5
_ERASE_SECONDS = 1  # every writer waits meanwhile
_MAX_REBUILT_BYTES = 2**20  # up to here, a VACUUM costs no more than rewriting
# Not a migration, which would shut out the older release.
_MARK_AS_ERASING = "CREATE VIEW IF NOT EXISTS agentloop_erasing AS SELECT 1"


class _Connection:
    dialect = "sqlite"
    size_of_body = "length(CAST(body AS BLOB))"
    row_id = "rowid"
    for_update = ""  # a write transaction already has the whole file
    live_owners: Collection[str] = ()

    def __init__(self, path: Path, mode: str = "mode=rw") -> None:
        self.dropped: dict[str, set[int]] = {}
        self.raw = sqlite3.connect(
            f"{path.as_uri()}?{mode}",
            uri=True,
            timeout=_BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        return self.raw.execute(sql, parameters).fetchall()

    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        self.raw.executemany(sql, rows)

    def now(self) -> float:
        return time.time()

    def announce(self, turn_id: str, *, is_stop: bool = False) -> None:
        pass

    def erase(self, table: str, where: str, parameters: Sequence[object]) -> None:
        for (rowid,) in self.execute(f"SELECT rowid FROM {table} WHERE {where}", parameters):
            self.dropped.setdefault(table, set()).add(rowid)

    def is_to_be_rebuilt(self) -> bool:
        """A small store is, and once one whose older release left deleted data anywhere in it."""
        is_marked = self.execute("SELECT 1 FROM sqlite_master WHERE name = 'agentloop_erasing'")
        return self._is_small() or not is_marked

    def rebuild(self) -> None:
        self.execute(f"PRAGMA temp_store = {'MEMORY' if self._is_small() else 'FILE'}")
        self.execute("VACUUM")
        self.execute(_MARK_AS_ERASING)

    def _is_small(self) -> bool:
        return bool(self.pragma("page_count") * self.pragma("page_size") <= _MAX_REBUILT_BYTES)

    def empty_log(self, patience: float) -> bool:
        """The log has old copies of pages. False if a reader still needs them, or on a fault."""
        self.execute("PRAGMA busy_timeout = 0")
        deadline = time.monotonic() + patience
        try:
            # Not SQLite's own wait, which does not cover another process's checkpoint.
            while self.pragma("wal_checkpoint(TRUNCATE)"):
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.002)
        except sqlite3.Error:  # what was committed must not be reported as failed
            return False
        finally:
            self.execute(f"PRAGMA busy_timeout = {_BUSY_SECONDS * 1000:.0f}")
        return True

    def pragma(self, name: str) -> Any:
        return self.execute(f"PRAGMA {name}")[0][0]

    @contextlib.contextmanager
    def transaction(self, kind: str) -> Iterator[None]:
        self.execute(f"BEGIN {kind}")
        with self.raw:  # commits, or rolls back
            yield


class SQLite:
    poll_seconds: float | None = 0.2
    has_remains = False

    def __init__(self, path: Path, *, create: bool) -> None:
        if sqlite3.sqlite_version_info < (3, 24):  # for ON CONFLICT DO UPDATE
            raise StoreError(
                "This Python's SQLite is older than 3.24, which the store needs.",
                next_action="Use a Python with a newer SQLite, or a PostgreSQL store.",
            )
        self._path = path = path.expanduser().absolute()
        with self._explaining(), contextlib.ExitStack() as opened:
            self._find_or_create(create)
            _mend_log_modes(path.resolve())
            self._writer = _Connection(path)
            opened.callback(self._writer.raw.close)
            self._prepare(self._writer)
            self._writer.empty_log(0)  # a process may have died just after a deletion
            self._reader = _Connection(path)
            opened.pop_all()

    def read(self, work: Callable[[Connection], T]) -> T:
        with self._explaining(), self._reader.transaction("DEFERRED"):
            return work(self._reader)

    def write(self, work: Callable[[Connection], T]) -> T:
        writer, rebuilds = self._writer, False
        writer.dropped.clear()
        with self._explaining(), writer.transaction("IMMEDIATE"):
            value = work(writer)
            if writer.dropped and not (rebuilds := writer.is_to_be_rebuilt()):
                rewrite_around(writer.raw, writer.dropped)
        if rebuilds:
            try:
                writer.rebuild()
            except sqlite3.Error as error:  # the deletion itself is committed
                logger.warning("Pieces of deleted data may be left in %s: %s", self._path, error)
        if writer.dropped or self.has_remains:
            self._erase()
        return value

    def _erase(self) -> None:
        was_held_up = self.has_remains
        is_erased = self._writer.empty_log(0 if was_held_up else _ERASE_SECONDS)
        self.has_remains = not is_erased
        if not (is_erased or was_held_up):
            logger.warning(
                "Deleted data is still in the files of %s, which another program may be reading. "
                "The store will erase it as soon as it can.",
                self._path,
            )

    async def listen(self, changed: Callable[[str | None, bool], None]) -> None:
        pass

    def close(self) -> None:
        self._reader.raw.close()
        if self.has_remains:
            self._erase()
        self._writer.raw.close()

    def _find_or_create(self, create: bool) -> None:
        if not create and not self._path.exists():
            raise StoreError(
                f"There is no store at {self._path}.",
                code="no_store",
                next_action="Check the path: sqlite:///relative.db or sqlite:////absolute.db.",
            )
        with contextlib.suppress(FileExistsError):  # conversations are private
            os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
        # A look that cannot write, not even a checkpoint. It misses what is still in a log, and
        # may catch another process creating the file, so `_prepare` looks again.
        with contextlib.closing((glance := _Connection(self._path, "immutable=1")).raw):
            try:
                self._version(glance)
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
                    raise self._foreign() from None

    def _version(self, connection: _Connection) -> int:
        version: int = connection.pragma("user_version")
        if (application := connection.pragma("application_id")) != _APPLICATION_ID:
            if application or version or connection.pragma("schema_version"):
                raise self._foreign()
        else:
            refuse_newer(version, str(self._path))
        return version

    def _prepare(self, connection: _Connection) -> None:
        with connection.transaction("DEFERRED"):
            is_current = self._version(connection) == len(MIGRATIONS)
        if not is_current:
            with connection.transaction("IMMEDIATE"):
                if not (version := self._version(connection)):
                    connection.execute(_MARK_AS_ERASING)
                version = migrate(connection, version, str(self._path))
                connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                connection.execute(f"PRAGMA user_version = {version}")
        _switch_to_wal(connection)
        # That a tool has begun must survive a power cut too.
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA secure_delete = ON")  # the default differs between builds

    def _foreign(self) -> StoreError:
        return StoreError(
            f"{self._path} is not an agentloop store.",
            code="foreign_store",
            next_action="Give open_store the path of a new file. This one was left untouched.",
        )

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            is_busy = getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")
            raise StoreError(
                f"The store failed: {getattr(error, 'strerror', None) or error}.",
                code="store_unavailable" if is_busy else None,
                next_action=f"Check that the folder of {self._path.name} exists, is writable and "
                "has room, and that no other program holds the file locked.",
            ) from error


def _mend_log_modes(path: Path) -> None:
    """Make SQLite's files beside the store writable again, if the store itself is.

    SQLite creates them with the store's mode, so opening a read-only store leaves read-only ones,
    which block every later write. Deleting them instead could lose commits.
    """
    if not _is_writable(path):
        return
    for log in (Path(f"{path}-{suffix}") for suffix in ("wal", "shm", "journal")):
        if _is_writable(log) or log.is_symlink():  # SQLite refuses a link here
            continue
        try:
            log.chmod(path.stat().st_mode & 0o777)
        except FileNotFoundError:  # they exist only while in use, or after a fault
            pass
        except OSError as error:
            raise StoreError(
                f"{log} is not writable, and its mode cannot be changed: {error.strerror}.",
                next_action=f"Give it the owner and mode of {path.name}. Do not delete it: "
                "it may hold committed turns.",
            ) from error


def _is_writable(path: Path) -> bool:
    # Not by opening it: closing any descriptor of a file drops this process's SQLite locks on it.
    return os.access(path, os.R_OK | os.W_OK)


def _switch_to_wal(connection: _Connection) -> None:
    # Alone among statements, this one may fail at once when another process is opening the file.
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
