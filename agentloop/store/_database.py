"""Blocking SQL, kept off the event loop. Whatever waits at the same time shares one thread hop.

A job is a function of a `Connection`. It may be run again, so it must be idempotent, and it raises
any `AgentloopError` before it writes, so that the other jobs of its transaction can go on.
"""

import copy
import functools
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from typing import Any, Protocol, TypeVar

import trio

from .._hosts.threads import in_own_thread
from .._values.errors import AgentloopError, StoreError, store_closed

T = TypeVar("T")

_ERASE_AGAIN_SECONDS = 0.2


class Connection(Protocol):
    """SQL with `?` placeholders, in the dialect that SQLite and PostgreSQL share.

    Attributes:
        dialect: For the few statements that the two do not share.
        size_of_body: The expression for how many bytes a row's `body` has.
        row_id: The column that finds a row again within a transaction.
        for_update: What makes a SELECT lock its rows until the transaction ends.
        live_owners: Those whose turns run through this store.
    """

    dialect: str
    size_of_body: str
    row_id: str
    for_update: str
    live_owners: Collection[str]

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]: ...

    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None: ...

    def now(self) -> float:
        """Unix seconds, on a clock that every owner shares."""

    def announce(self, turn_id: str, *, is_stop: bool = False) -> None:
        """Tell other processes, on commit, of new events or a stop request, if there is a way."""

    def erase(self, table: str, where: str, parameters: Sequence[object]) -> None:
        """These rows are about to go or lose content. Clear it from the files too, if possible."""


def delete(db: Connection, table: str, where: str, *parameters: object) -> None:
    db.erase(table, where, parameters)
    db.execute(f"DELETE FROM {table} WHERE {where}", parameters)


class Backend(Protocol):
    """One kind of database. Its blocking methods give up by themselves in bounded time.

    Attributes:
        poll_seconds: How often to look for another process's writes; `None` if `listen` tells.
        has_remains: Deleted data is still in its files. Each write tries again to erase it.
    """

    poll_seconds: float | None
    has_remains: bool

    def read(self, work: Callable[[Connection], T]) -> T:
        """Run `work` on one snapshot, or raise `StoreError`. Reads never overlap each other."""

    def write(self, work: Callable[[Connection], T]) -> T:
        """Run `work` in a transaction, or raise `StoreError`. Writes never overlap each other."""

    async def listen(self, changed: Callable[[str | None, bool], None]) -> None:
        """Until cancelled, pass on what is announced; `(None, True)` if some may be lost."""

    def close(self) -> None: ...


async def in_thread(function: Callable[[], T]) -> T:
    return await in_own_thread(function, name="agentloop store")


def is_outage(error: Exception) -> bool:
    """Whether the whole database is out of reach, so that no smaller write would do better."""
    return isinstance(error, StoreError) and error.code == "store_unavailable"


class Rounds:
    """Runs a function once for all who ask while it is busy. The first to ask runs it."""

    def __init__(self, run: Callable[[], Awaitable[None]]) -> None:
        self._run = run
        self._busy = trio.Lock()
        self._next: trio.Event | None = None

    @trio.lowlevel.enable_ki_protection
    async def join(self) -> None:
        """Return after a run that began after this call. Never raises `Cancelled`.

        Callers must know whether their write happened. The backend's timeouts bound the shield.
        """
        with trio.CancelScope(shield=True):
            if self._next is not None:
                await self._next.wait()
                return
            self._next = done = trio.Event()
            try:
                async with self._busy:
                    self._next = None
                    await self._run()
            finally:
                if self._next is done:
                    self._next = None
                done.set()


class _Job:
    __slots__ = ("error", "is_done", "value", "work")

    def __init__(self, work: Callable[[Connection], Any]) -> None:
        self.work = work
        self.value: Any = None
        self.error: Exception | None = None
        self.is_done = False

    def take_outcome(self) -> Any:
        if not self.is_done:
            return StoreError("The store's work was interrupted.", next_action="Try again.")
        error, self.error = self.error, None  # its traceback refers back to this job
        return error or self.value


def _unwrap(outcomes: list[T | Exception]) -> T:
    if isinstance(outcomes[0], Exception):
        raise outcomes.pop()  # type: ignore[misc]
    return outcomes[0]


def _run_jobs(jobs: list[_Job], live_owners: Collection[str], connection: Connection) -> None:
    connection.live_owners = live_owners
    for job in jobs:
        try:
            job.value, job.error = job.work(connection), None
        except AgentloopError as error:
            job.error = error


class _Lane:
    def __init__(
        self, transact: Callable[[Callable[[Connection], None]], None], live_owners: Collection[str]
    ) -> None:
        self._live_owners = live_owners
        self.is_closed = False
        self._transact = transact
        self._jobs: list[_Job] = []
        self.rounds = Rounds(self._run)

    async def submit(self, works: Sequence[Callable[[Connection], T]]) -> list[T | Exception]:
        if self.is_closed:
            return [store_closed() for _ in works]
        jobs = [_Job(work) for work in works]
        self._jobs += jobs
        await self.rounds.join()
        return [job.take_outcome() for job in jobs]

    async def _run(self) -> None:
        jobs, self._jobs = self._jobs, []
        if jobs:
            await in_thread(functools.partial(self._run_together, jobs))

    def _run_together(self, jobs: list[_Job]) -> None:
        try:
            self._transact(functools.partial(_run_jobs, jobs, self._live_owners))
        except Exception as error:
            for job in jobs:
                if len(jobs) > 1 and not is_outage(error):
                    self._run_together([job])  # so that one job's fault fails no other
                else:
                    job.error = copy.copy(error) if len(jobs) > 1 else error
        for job in jobs:
            job.is_done = True


class Database:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.live_owners: set[str] = set()
        self._reads = _Lane(backend.read, self.live_owners)
        self._writes = _Lane(backend.write, self.live_owners)
        self._has_remains = trio.Event()

    async def read(self, work: Callable[[Connection], T]) -> T:
        """A checkpoint, though a read that has begun is waited for."""
        await trio.lowlevel.checkpoint_if_cancelled()
        return _unwrap(await self._reads.submit([work]))

    async def write(self, work: Callable[[Connection], T]) -> T:
        """Returns once committed. Never raises `Cancelled`."""
        return _unwrap(await self.write_each([work]))

    async def write_each(self, works: Sequence[Callable[[Connection], T]]) -> list[T | Exception]:
        """`write` for several jobs, giving each one's value or error."""
        outcomes = await self._writes.submit(works)
        if self.backend.has_remains:
            self._has_remains.set()
        return outcomes

    async def keep_erasing(self) -> None:
        """Finish an erasure that another program's read held up. Nothing tells when that ends."""
        while True:
            if not self.backend.has_remains:
                self._has_remains = trio.Event()
                await self._has_remains.wait()
            await trio.sleep(_ERASE_AGAIN_SECONDS)
            await self.write_each([lambda _: None])

    async def aclose(self) -> None:
        for lane in (self._reads, self._writes):
            lane.is_closed = True
            await lane.rounds.join()
        with trio.CancelScope(shield=True):
            await in_thread(self.backend.close)
