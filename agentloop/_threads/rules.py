"""What the server's owner lets a caller do: edit, answer pending calls, and run turns at once."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import TypeAlias
from weakref import WeakValueDictionary

import attrs
import trio

from .._hosts.crossings import resolve
from .._scheduler.scheduler import Scheduler
from .._values.checks import require, require_count
from .._values.pausing import Answer, Approve, PendingCall
from ..store import Store
from .callers import ANONYMOUS, Caller, prefix_of
from .errors import Forbidden, TooMany

MayAnswer: TypeAlias = Callable[[Caller, PendingCall, Answer], Awaitable[bool] | bool]
"""`create_app`'s `may_answer`: whether this caller may give this answer to this call."""

_MAX_TURNS_ON_WORKERS = 100  # a fifth of what one scheduler runs by default


@attrs.frozen(eq=False)
class Rules:
    allow_edits: bool
    may_answer: MayAnswer | None
    max_turns_per_caller: int | None
    _locks: WeakValueDictionary[object, trio.Lock] = attrs.field(factory=WeakValueDictionary)

    def __attrs_post_init__(self) -> None:
        if self.max_turns_per_caller is not None:
            require_count("max_turns_per_caller", self.max_turns_per_caller)
        is_right = self.may_answer is None or callable(self.may_answer)
        require(is_right, "may_answer", self.may_answer, "a function of (caller, call, answer)")

    def lock_for(self, *key: str) -> trio.Lock:
        return self._locks.setdefault(key, trio.Lock())

    async def check_answers(
        self, caller: Caller, pending: Sequence[PendingCall], answers: Mapping[str, Answer]
    ) -> None:
        for call in pending:
            if (answer := answers.get(call.id)) is None:
                continue
            if self.may_answer is None:
                if isinstance(answer, Approve) and answer.arguments is not None:
                    remedy = "Approve or deny it as it stands, or set create_app(may_answer=...)."
                    raise _forbidden(f"change the arguments of {call.name}", remedy)
            elif not await resolve(self.may_answer(caller, call, answer)):
                remedy = "Give another answer, or ask someone who may."
                raise _forbidden(f"give that answer to {call.name}", remedy)

    @contextlib.asynccontextmanager
    async def room_for(
        self, caller: Caller, scheduler: object, store: Store
    ) -> AsyncIterator[None]:
        """Refuse a caller who has too many turns. The block is to store one more."""
        if (most := self.max_turns_per_caller or _default_max_turns(caller, scheduler)) is None:
            yield
            return
        # One at a time, or a burst of requests would all count the same turns.
        async with self.lock_for("caller", caller.id):
            if await store.count_live_turns(prefix=prefix_of(caller)) >= most:
                raise TooMany(
                    "too_many_turns",
                    f"You are at the limit of {most:,} live turns (max_turns_per_caller).",
                    "Wait for one to end, or stop one, and then send this again.",
                )
            yield


def _forbidden(what: str, remedy: str) -> Forbidden:
    problem = f"You may not {what}. Nothing was run."
    return Forbidden("answer_forbidden", problem, f"{remedy} The calls are still pending.")


def _default_max_turns(caller: Caller, scheduler: object) -> int | None:
    if caller.id == ANONYMOUS.id:  # without `authenticate`, every user is this caller
        return None
    if isinstance(scheduler, Scheduler):
        return max(2, scheduler.statistics().max_turns // 5)
    return _MAX_TURNS_ON_WORKERS
