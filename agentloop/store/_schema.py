"""The tables, as a list of migrations. A released migration is never edited: add another."""

from .._values.errors import StoreError
from ._database import Connection

_LIST_NEW_TURN = """INSERT INTO agentloop_listing VALUES (NEW.conversation_id, NEW.started_at, NULL)
    ON CONFLICT (id) DO UPDATE SET updated_at = excluded.updated_at, title = NULL"""
_UNLIST = "DELETE FROM agentloop_listing WHERE id = OLD.id"
_DROP_UNDO = "DELETE FROM agentloop_undo WHERE conversation_id = OLD.id"


def _trigger(name: str, event: str, statement: str, when: str = "") -> dict[str, str]:
    head = f"CREATE TRIGGER {name} AFTER {event} FOR EACH ROW{when and f' WHEN ({when})'}"
    return {
        "sqlite": f"{head} BEGIN {statement}; END",
        "postgresql": f"CREATE OR REPLACE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql"
        f" AS $$ BEGIN {statement}; RETURN NULL; END $$; {head} EXECUTE FUNCTION {name}()",
    }


# A dict holds a statement for each dialect.
MIGRATIONS: list[list[str | dict[str, str]]] = [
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
    # Processes that opened the store at version 1 go on writing to it. They insert conversations
    # without naming the columns, so the list has a table of its own, and triggers keep it whole.
    [
        # The lowest position after which the turn has deleted messages. This comes first because
        # its lock makes PostgreSQL's writers wait, so that none slips past the triggers.
        "ALTER TABLE agentloop_turns ADD COLUMN cut_after BIGINT",
        # Ids sort by their bytes, so that those with one prefix are one range of the index.
        {
            dialect: f"""CREATE TABLE agentloop_listing (
                id TEXT COLLATE {bytewise} PRIMARY KEY,
                updated_at DOUBLE PRECISION NOT NULL,
                title TEXT
            )"""
            for dialect, bytewise in (("sqlite", "BINARY"), ("postgresql", '"C"'))
        },
        # Titles are left to `_listing`: parsing every first prompt here would stall the writers.
        """INSERT INTO agentloop_listing (id, updated_at)
            SELECT conversation_id, started_at FROM agentloop_turns AS turn WHERE NOT EXISTS (
                SELECT 1 FROM agentloop_turns
                WHERE conversation_id = turn.conversation_id AND number = turn.number + 1
            )""",
        "CREATE INDEX agentloop_newest ON agentloop_listing (updated_at, id)",
        _trigger("agentloop_list", "INSERT ON agentloop_turns", _LIST_NEW_TURN),
        _trigger("agentloop_unlist", "DELETE ON agentloop_conversations", _UNLIST),
        # Digests, since an id may itself be something that its user wanted deleted.
        "CREATE TABLE agentloop_deleted (digest TEXT PRIMARY KEY)",
    ],
    # See `_usage` and `_edits`. No row is rewritten, and older processes need know nothing of it.
    [
        "ALTER TABLE agentloop_turns ADD COLUMN has_usage_record INTEGER NOT NULL DEFAULT 0",
        """CREATE INDEX agentloop_unrecorded ON agentloop_turns (finished_at)
            WHERE finished_at IS NOT NULL AND has_usage_record = 0""",
        # `body` is the JSON of the turn's metadata, status and usage.
        """CREATE TABLE agentloop_usage (
            turn_id TEXT NOT NULL,
            body TEXT NOT NULL,
            ended_at DOUBLE PRECISION NOT NULL,
            number BIGINT
        )""",
        "CREATE INDEX agentloop_numbered ON agentloop_usage (number) WHERE number IS NOT NULL",
        "CREATE INDEX agentloop_unnumbered ON agentloop_usage (ended_at) WHERE number IS NULL",
        "CREATE TABLE agentloop_usage_counter (number BIGINT NOT NULL)",
        "INSERT INTO agentloop_usage_counter VALUES (0)",
        """CREATE TABLE agentloop_undo (
            conversation_id TEXT NOT NULL,
            position BIGINT NOT NULL,
            turn_id TEXT NOT NULL,
            body TEXT NOT NULL,
            PRIMARY KEY (conversation_id, position)
        )""",
        _trigger("agentloop_drop_undo", "DELETE ON agentloop_conversations", _DROP_UNDO),
        # An import lists itself, since PostgreSQL slows with each update of one row.
        {
            "sqlite": "DROP TRIGGER agentloop_list",
            "postgresql": "DROP TRIGGER agentloop_list ON agentloop_turns",
        },
        _trigger("agentloop_list", "INSERT ON agentloop_turns", _LIST_NEW_TURN, "NEW.pruned = 0"),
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
        for sql in statements:
            connection.execute(sql if isinstance(sql, str) else sql[connection.dialect])
    return len(MIGRATIONS)
