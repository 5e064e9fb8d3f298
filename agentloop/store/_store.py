"""The store as its users see it: checks of their arguments, around the other modules' SQL."""

import contextlib
import functools
import math
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import TypeVar

import trio

from .._hosts.blocks import opens_block
from .._hosts.crossings import either_loop
from .._values.checks import needs_extra, require, require_count, require_seconds
from .._values.errors import ConfigError, StoreError
from .._values.events import Event
from .._values.groups import bare_errors
from .._values.history import require_messages
from .._values.messages import Message
from .._values.progress import StopRequest
from . import _deleting, _listing, _ownership, _reads, _usage
from ._claims import require_id
from ._database import Backend, Connection, Database, in_thread
from ._following import Follower
from ._importing import prepare_import
from ._paging import Messages, Pages
from ._reads import ConversationRecord, StoredEvent, StoredMessage, TurnRecord
from ._recent import Recent
from ._recorder import Recorder
from ._sqlite import SQLite
from ._usage import UsageRecord

T = TypeVar("T")

_EVENT_PAGE_BYTES = 4 * 2**20


class Store:
    """A database of conversations, their turns and their events. Only `open_store` makes one.

    Give it to `open_scheduler`, which does the writing. Ids have 1 to 512 printable characters.
    """

    def __init__(self, recorder: Recorder, recent: Recent) -> None:
        self._recent = recent
        self._recorder = recorder
        self._database = recorder.database
        self._signals = recorder.signals

    def iter_messages(
        self, conversation_id: str, *, page_size: int = 100
    ) -> AsyncIterator[Message]:
        """A conversation's messages, oldest first, with about 1 MiB in memory at a time.

        Raises `StoreError` if what it has given is changed or deleted before it has read the rest.
        """
        require_id("conversation_id", conversation_id)
        require_count("page_size", page_size)
        return Messages(Pages(self._database, conversation_id), page_size)

    @either_loop
    async def read_messages(
        self,
        conversation_id: str,
        *,
        after: int = 0,
        limit: int = 100,
        max_bytes: int | None = None,
    ) -> list[StoredMessage]:
        """The messages whose `position` follows `after`. An empty page is the end.

        With `max_bytes`, a page has only as many as fit in that much JSON, but at least one. So a
        short page may then have more after it. Each page is read afresh, so an edit may come
        between two; `iter_messages` notices that.
        """
        _check_page("conversation_id", conversation_id, after, limit)
        if max_bytes is None:
            return await self._database.read(
                lambda db: _reads.messages_after(db, conversation_id, after, limit)
            )
        require_count("max_bytes", max_bytes)
        size = min(max_bytes, 2**62)
        return await self._database.read(
            lambda db: _reads.messages_within(db, conversation_id, after, limit, size)
        )

    @either_loop
    async def read_events(self, turn_id: str, *, after: int = 0) -> list[StoredEvent]:
        """A page of the events whose `seq` follows `after`. An empty page is the end so far."""
        _check_page("turn_id", turn_id, after)
        page, _ = await self._database.read(
            lambda db: _reads.events_after(db, turn_id, after, _EVENT_PAGE_BYTES)
        )
        return page

    @opens_block
    async def follow(self, turn_id: str, *, after: int = 0) -> AsyncIterator[AsyncIterator[Event]]:
        """Give a turn's events after the `seq` `after`, stored and then live, to `TurnFinished`.

        The turn may be any process's. If it is interrupted, this waits until it is resumed or
        stopped. Raises `StoreError` if there is no such turn, or its journal was pruned.
        """
        _check_page("turn_id", turn_id, after)
        follower = Follower(self._database, self._signals, self._recorder.journals, turn_id, after)
        await follower.fetch()
        yield follower

    @either_loop
    async def get_turn(self, turn_id: str) -> TurnRecord | None:
        """The turn with this id, if there is one."""
        require_id("turn_id", turn_id)
        row = await self._database.read(lambda db: _reads.find_turn(db, turn_id))
        return row.record if row else None

    @either_loop
    async def latest_turn(self, conversation_id: str) -> TurnRecord | None:
        """The conversation's newest turn, if it has any."""
        require_id("conversation_id", conversation_id)
        row = await self._database.read(lambda db: _reads.latest_turn(db, conversation_id))
        return row.record if row else None

    @either_loop
    async def read_turns(
        self, conversation_id: str, *, after: int = 0, limit: int = 100
    ) -> list[TurnRecord]:
        """The conversation's turns whose `number` follows `after`."""
        _check_page("conversation_id", conversation_id, after, limit)
        return await self._database.read(
            lambda db: _reads.turns_after(db, conversation_id, after, limit)
        )

    @either_loop
    async def read_conversations(self, *, after: str = "", limit: int = 100) -> list[str]:
        """The ids of the conversations that follow `after`, in the database's order."""
        _check_page("after", after or "first", 0, limit)
        return await self._database.read(lambda db: _reads.conversation_ids(db, after, limit))

    @either_loop
    async def list_conversations(
        self, prefix: str = "", before: str | None = None, limit: int = 50
    ) -> list[ConversationRecord]:
        """A page of conversations, newest first by the start of their latest turn.

        One that gets a new turn while you page moves to the top, so later pages miss it.

        Args:
            prefix: What their ids begin with, taken literally.
            before: The `cursor` of the last record of the page before.
            limit: The most records to give. A shorter page is the last.
        """
        _check_page("prefix", "any" if prefix == "" else prefix, 0, limit)
        place = None if before is None else _listing.parse_cursor(before)
        page, unsaved = await self._database.read(
            lambda db: _listing.read_page(db, prefix, place, limit)
        )
        if unsaved:
            with contextlib.suppress(StoreError):  # the page is right, and the next one tries again
                await self._database.write(lambda db: _listing.save_titles(db, unsaved))
        return page

    @either_loop
    async def interrupted_turns(self, *, limit: int = 1000) -> list[TurnRecord]:
        """The oldest turns that have not ended, and whose owner has gone silent."""
        require_count("limit", limit)
        return await self._database.read(lambda db: _reads.interrupted_turns(db, limit))

    @either_loop
    async def count_live_turns(self, *, prefix: str = "") -> int:
        """How many turns are running or queued in conversations whose ids begin with `prefix`."""
        require_id("prefix", "any" if prefix == "" else prefix)
        return await self._database.read(lambda db: _reads.count_live_turns(db, prefix))

    @either_loop
    async def request_stop(
        self, turn_id: str, reason: str = "stopped", *, after_step: bool = False
    ) -> bool:
        """Stop a turn, whichever process runs it. False if there is none, or it has ended.

        A queued or interrupted turn ends at once. A running one stops when its owner hears of it,
        as by `Turn.stop`. True means that the stop is stored, so a recovery honours it too.

        Raises:
            StoreError: It could not be stored. This process's own turn stops all the same.
        """
        require_id("turn_id", turn_id)
        await trio.lowlevel.checkpoint()
        stop, journal = StopRequest(str(reason), after_step), self._recorder.journals.get(turn_id)
        if journal is not None and await journal.request_stop(stop):
            return True
        found = await self._database.write(lambda db: _ownership.request_stop(db, turn_id, stop))
        self._signals.fire(turn_id)
        return found

    @either_loop
    async def import_conversation(
        self, id: str, messages: Iterable[Message], *, updated_at: float | None = None
    ) -> None:
        """Store a history as a new conversation, whole or not at all, without running a turn.

        Calls that have no result are closed. Each prompt gets a completed turn, with no journal
        and no usage record. `updated_at` is in Unix seconds, and is now by default.

        Raises:
            HistoryError: The history is ill-formed.
            StoreError: The id is taken, with the code `conversation_exists`.
        """
        require_id("id", id)
        require_messages("messages", messages)
        if updated_at is not None:
            require_seconds("updated_at", updated_at, allow_zero=True)
            is_past = updated_at < time.time() + 86400
            require(is_past, "updated_at", updated_at, "a past time, in Unix seconds")
        prepare = functools.partial(prepare_import, id, list(messages), updated_at)
        await self._write(await in_thread(prepare))

    @either_loop
    async def read_usage(self, after: str | None = None, limit: int = 100) -> list[UsageRecord]:
        """A record for each ended turn, from after that `cursor`. An empty page is the end so far.

        They come in order of ending, except that one whose commit was slow comes later, and never
        behind a cursor. This call fixes that order, so it needs to write.
        """
        number = 0 if after is None else _usage.parse_cursor(after)
        _check_page("after", "any", number, limit)
        for done in range(0, limit, _usage.BATCH):
            size = min(_usage.BATCH, limit - done)
            work = functools.partial(_usage.number_some, after=number, limit=size)
            if await self._write(work) < size:
                break
        return await self._database.read(lambda db: _usage.read_page(db, number, limit))

    @either_loop
    async def prune(
        self, *, older_than: float | None = None, usage_through: str | None = None
    ) -> int:
        """Delete old events or usage records, in short transactions, so that turns run on.

        Args:
            older_than: The events go of turns that ended this many seconds ago, and those turns
                are counted. Their messages and records stay.
            usage_through: The usage records go up to and including the one with this `cursor`.
        """
        if older_than is not None or usage_through is None:
            require_seconds("older_than", older_than, allow_zero=True)
        if usage_through is not None:
            work = functools.partial(_usage.prune_some, through=_usage.parse_cursor(usage_through))
            while await self._write(work):
                pass
        total, count = 0, _deleting.BATCH
        while older_than is not None and count == _deleting.BATCH:
            count = await self._write(
                functools.partial(_deleting.prune_some, older_than=older_than)
            )
            total += count
        return total

    @either_loop
    async def delete_conversation(self, conversation_id: str) -> bool:
        """Delete a conversation with its turns and their events. False if there is none.

        Its usage records stay. Raises `ConversationBusyError` while a turn is running or queued.
        """
        require_id("conversation_id", conversation_id)
        last = await self._write(lambda db: _deleting.delete_conversation(db, conversation_id))
        self._note_deleted(conversation_id, last)
        return last is not None

    @either_loop
    async def delete_conversations(
        self, *, prefix: str | None = None, older_than: float | None = None
    ) -> int:
        """Delete the conversations that meet both conditions, a few at a time, and count them.

        One with a running or queued turn is skipped. At least one condition is needed.

        Args:
            prefix: What their ids begin with, taken literally. `""` is no condition.
            older_than: The least age of their `updated_at`, in seconds.
        """
        if prefix not in (None, ""):
            require_id("prefix", prefix)
        elif older_than is None:
            raise ConfigError(
                "delete_conversations has no condition, and would delete everything.",
                next_action="Pass older_than=, or a prefix= that is not empty.",
            )
        until = math.inf
        if older_than is not None:
            require_seconds("older_than", older_than, allow_zero=True)
            until = await self._database.read(lambda db: db.now()) - older_than
        find = functools.partial(_deleting.find_some, prefix=prefix or "", until=until)
        total, last = 0, None
        while found := await self._database.read(functools.partial(find, after=last)):
            last, ids = found[-1], [id for updated_at, id in found if updated_at <= until]
            work = functools.partial(_deleting.delete_idle, ids=ids, until=until)
            for deleted in (await self._write(work) if ids else {}).items():
                self._note_deleted(*deleted)
                total += 1
        return total

    async def _write(self, work: Callable[[Connection], T]) -> T:
        await trio.lowlevel.checkpoint()  # since a write cannot be cancelled
        return await self._database.write(work)

    def _note_deleted(self, conversation_id: str, last_turn: str | None) -> None:
        self._recent.forget(conversation_id)
        if last_turn is not None:
            self._signals.fire(last_turn)

    @either_loop
    async def was_deleted(self, conversation_id: str) -> bool:
        """Whether a conversation with this id was ever deleted. Only the id's SHA-256 is kept."""
        require_id("conversation_id", conversation_id)
        return await self._database.read(lambda db: _deleting.was_deleted(db, conversation_id))


def recorder_of(store: Store) -> Recorder:
    """The store's writing side, for those who run turns."""
    return store._recorder  # noqa: SLF001


def recent_of(store: Store) -> Recent:
    return store._recent  # noqa: SLF001


def _check_page(setting: str, id: str, after: int, limit: int = 1) -> None:
    require_id(setting, id)
    require_count("after", after, minimum=0)
    require_count("limit", limit)
    require(after < 2**63, "after", after, "less than 2**63")
    require(limit < 2**63, "limit", limit, "less than 2**63")


@opens_block
async def open_store(
    url: str | os.PathLike[str], *, create: bool = True, lease: float = 10
) -> AsyncIterator[Store]:
    """Open a store for the length of the block, migrating an older one.

    Args:
        url: `sqlite:///relative.db`, `sqlite:////absolute.db`, a file's path, or, with the
            `postgres` extra, `postgresql://user:password@host/database`.
        create: Whether to make the store if there is none. A PostgreSQL database must exist.
        lease: Seconds of silence after which this process's turns count as interrupted. On
            SQLite, a jump of the wall clock can look the same. An ending turn, even a cancelled
            one, waits this long for its outcome to be stored, or 10 s if that is less.

    Raises:
        StoreError: It cannot be opened, or is a newer release's or another program's.
    """
    require_seconds("lease", lease)
    recorder = Recorder(Database(await in_thread(lambda: _connect(url, create))), lease)
    try:
        with bare_errors():
            async with trio.open_nursery() as nursery:
                recorder.start(nursery)
                nursery.start_soon((recent := Recent()).forget_idle)
                yield Store(recorder, recent)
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
