"""From a URL to an open store."""

import os
from collections.abc import AsyncIterator
from pathlib import Path

import trio

from .._hosts.blocks import opens_block
from .._values.checks import require_seconds
from .._values.errors import ConfigError
from .._values.extras import needs_extra
from .._values.groups import bare_errors
from ._database import Backend, Database, in_thread
from ._recorder import Recorder
from ._sqlite import SQLite
from ._store import Store


@opens_block
async def open_store(
    url: str | os.PathLike[str], *, create: bool = True, lease: float = 10
) -> AsyncIterator[Store]:
    """Open a store for the length of the block, migrating an older one.

    Args:
        url: `sqlite:///relative.db`, `sqlite:////absolute.db`, a file's path, or, with the
            `postgres` extra, `postgresql://user:password@host/database`.
        create: Whether to make the store if there is none. A PostgreSQL database must exist.
        lease: Seconds of silence after which this process's turns count as interrupted.

    Raises:
        StoreError: It cannot be opened, or is a newer release's or another program's.
    """
    require_seconds("lease", lease)
    recorder = Recorder(Database(await in_thread(lambda: _connect(url, create))), lease)
    try:
        with bare_errors():
            async with trio.open_nursery() as nursery:
                recorder.start(nursery)
                yield Store(recorder)
                nursery.cancel_scope.cancel()
    finally:
        await recorder.aclose()


def _connect(url: str | os.PathLike[str], create: bool) -> Backend:
    text = os.fspath(url) if isinstance(url, str | os.PathLike) else ""
    if text.startswith(("postgresql://", "postgres://")):
        with needs_extra("postgres"):
            from ._postgres import Postgres
        return Postgres(text, create=create)
    path = text.removeprefix("sqlite:///")
    lacks_slashes = text.startswith(("sqlite:", "postgresql:", "postgres:")) and path == text
    if "://" in path or path in ("", ":memory:") or lacks_slashes:
        raise ConfigError(
            "The store's URL has no known form.",  # unquoted: it may hold a password
            next_action="Use sqlite:///relative.db, sqlite:////absolute.db "
            "or postgresql://user:password@host/database, with no +driver. "
            "In place of :memory:, use a temporary file.",
        )
    return SQLite(Path(path), create=create)
