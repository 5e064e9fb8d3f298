"""Finding, making and migrating the store's tables, in the first schema of the search path."""

import psycopg

from .._values.errors import StoreError
from ._database import Connection
from ._schema import MIGRATIONS, migrate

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
