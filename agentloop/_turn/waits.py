"""What a turn is waiting for. Its work leaves a few notes, and whoever asks works out the rest."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator
from typing import Literal, TypeAlias

WaitingFor: TypeAlias = Literal[
    "slot", "model", "rate_limit", "tools", "limiter", "answer", "reader", "store"
]
"""What holds a live turn up, as `TurnInfo.waiting_for` gives it."""

Wait: TypeAlias = tuple[WaitingFor, float]  # with the Unix time at which it began

# Of waits side by side, the lowest is told. What is only in line gives way to what is at work.
_RANKS = {"answer": 0, "store": 1, "slot": 2, "model": 2, "tools": 2, "rate_limit": 3, "limiter": 3}
_SHOWN_TO_PARENT = ("answer", "rate_limit", "limiter")  # for the rest, a child is a tool at work


class Waits:
    """One turn's.

    Attributes:
        stage: What its loop is doing.
        children: For each turn that runs inside it, what finds that one's wait, and its call's id.
    """

    __slots__ = ("_holds", "children", "stage")

    def __init__(self) -> None:
        self.stage: Wait = "slot", time.time()
        self.children: dict[Callable[[], Wait], str | None] = {}
        self._holds: dict[object, Wait] = {}

    def begin(self, stage: WaitingFor) -> None:
        self.stage = stage, time.time()

    @contextlib.contextmanager
    def held(self, kind: WaitingFor) -> Iterator[None]:
        """For a wait that keeps a call from beginning."""
        self._holds[key := object()] = kind, time.time()
        try:
            yield
        finally:
            del self._holds[key]
            self.begin(self.stage[0])

    def find(self, running: Collection[str], since: float, awaited: Collection[str]) -> Wait:
        """From the step's `running` calls, and those `awaited` in the background.

        A child may be on another thread, so each dict is copied before it is read.
        """
        found = list(self._holds.copy().values())
        at_work: Wait = ("tools", since) if running else self.stage
        calls: Collection[str | None] = running
        if not (running or found):
            calls = awaited if awaited and at_work[0] == "tools" else [None]
        inside: dict[str | None, list[Wait]] = {}
        for find, call_id in self.children.copy().items():
            wait = find()
            inside.setdefault(call_id, []).append(wait if wait[0] in _SHOWN_TO_PARENT else at_work)
        found += [wait for call_id in calls for wait in inside.get(call_id, [at_work])]
        return min(found, key=lambda wait: (_RANKS[wait[0]], wait[1]))
