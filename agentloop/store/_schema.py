"""The tables, as a list of migrations. A released migration is never edited: add another."""

from .._values.errors import StoreError
from ._database import Connection

MIGRATIONS: list[list[str]] = [
    [
        # `revision` changes with each new turn, so that a history read earlier can be checked.
        """CREATE TABLE agentloop_conversations (
            id TEXT PRIMARY KEY,
            revision TEXT NOT NULL
        )""",
        # `owner` is random for each claim, and only its holder may write. `progress` is the JSON
        # that a resumed turn needs besides its history. Until `queued_until`, a task queue answers
        # for finding the turn an owner.
        """CREATE TABLE agentloop_turns (
            id TEXT PRIMARY KEY,
            conversation_id TEXT NOT NULL,
            number BIGINT NOT NULL,
            metadata TEXT NOT NULL,
            owner TEXT NOT NULL,
            lease_until DOUBLE PRECISION NOT NULL,
            queued_until DOUBLE PRECISION NOT NULL DEFAULT 0,
            client_tools TEXT NOT NULL DEFAULT '[]',
            stop_request TEXT,
            stops_now INTEGER NOT NULL DEFAULT 0,
            last_seq BIGINT NOT NULL,
            progress TEXT NOT NULL,
            started_at DOUBLE PRECISION NOT NULL,
            finished_at DOUBLE PRECISION,
            outcome TEXT,
            pruned INTEGER NOT NULL DEFAULT 0,
            UNIQUE (conversation_id, number)
        )""",
        "CREATE INDEX agentloop_live ON agentloop_turns (started_at) WHERE finished_at IS NULL",
        """CREATE INDEX agentloop_prunable ON agentloop_turns (finished_at)
            WHERE finished_at IS NOT NULL AND pruned = 0""",
        # A call's result has its place from the start, so a pending call leaves a gap.
        """CREATE TABLE agentloop_messages (
            conversation_id TEXT NOT NULL,
            position BIGINT NOT NULL,
            turn_id TEXT NOT NULL,
            body TEXT NOT NULL,
            PRIMARY KEY (conversation_id, position)
        )""",
        # A row is a run of events, one to a line, each after its time and a space.
        """CREATE TABLE agentloop_events (
            turn_id TEXT NOT NULL,
            last_seq BIGINT NOT NULL,
            body TEXT NOT NULL,
            PRIMARY KEY (turn_id, last_seq)
        )""",
    ],
]


def refuse_newer(version: int, where: str) -> None:
    if version > len(MIGRATIONS):
        raise StoreError(
            f"{where} has schema version {version}; this release knows {len(MIGRATIONS)}.",
            code="newer_store",
            details={"version": version},
            next_action="Upgrade agentloop. The store was left untouched.",
        )


def migrate(connection: Connection, version: int, where: str) -> int:
    """Bring the tables up to date, in the caller's transaction, and return the new version."""
    refuse_newer(version, where)
    for statements in MIGRATIONS[version:]:
        for statement in statements:
            connection.execute(statement)
    return len(MIGRATIONS)
