"""Who runs, who waits and who is refused. All of it is synchronous, so no slot is ever in transit.

Invariants: at most `max_turns` seats run, and none waits while fewer do.
"""

from collections import OrderedDict

import trio

from .._turn.driver import Driver
from .._values.errors import ConfigError, SchedulerBusyError, SchedulerClosedError
from .requests import require_turn_id


class Seat:
    """A turn's place with the scheduler. Its journal sees the turn through this.

    Attributes:
        ready: Set once the turn has a slot, or has been stopped or refused and needs none.
    """

    def __init__(self, driver: Driver, admission: "Admission") -> None:
        self.id = driver.id
        self.driver = driver
        self.snapshot = driver.snapshot
        self.fail = driver.fail
        self.ready = trio.Event()
        self._admission = admission

    @trio.lowlevel.enable_ki_protection
    def stop(self, reason: str, after_step: bool = False) -> None:
        """Stop the turn. One that waits for a slot has no step to finish, and leaves the line."""
        self.driver.stop(reason, after_step and self in self._admission.running)
        self._admission.waiting.pop(self, None)
        self.ready.set()


class Admission:
    def __init__(self, max_turns: int, max_waiting: int) -> None:
        self.max_turns = max_turns
        self.max_waiting = max_waiting
        self.closed_for: str | None = None
        self.refused = 0
        self.running: set[Seat] = set()
        self.waiting: OrderedDict[Seat, None] = OrderedDict()
        self.seats: dict[str, Seat] = {}
        self._emptied = trio.lowlevel.ParkingLot()

    def enter(self, driver: Driver) -> Seat:
        """Give the turn a slot or a place in line, or raise. The caller must `leave`."""
        if self.closed_for is not None:
            raise self._refuse_closed()
        if driver.id in self.seats:
            raise ConfigError(
                f"A turn with the id {driver.id!r} has not ended yet.",
                code="duplicate_turn_id",
                next_action="Pass another turn_id=, or leave it out.",
            )
        seat = Seat(driver, self)
        if len(self.running) < self.max_turns:
            self._admit(seat)
        elif len(self.waiting) < self.max_waiting:
            self.waiting[seat] = None
        else:
            self.refused += 1
            raise SchedulerBusyError(
                f"{len(self.running):,} turns are running and {len(self.waiting):,} are waiting.",
                details={"max_turns": self.max_turns, "max_waiting": self.max_waiting},
                next_action="Try again later, or raise open_scheduler(max_turns=...) "
                "or open_scheduler(max_waiting=...).",
            )
        self.seats[driver.id] = seat
        return seat

    def leave(self, seat: Seat) -> None:
        del self.seats[seat.id]
        self.waiting.pop(seat, None)
        self.running.discard(seat)
        if self.waiting and len(self.running) < self.max_turns:
            self._admit(self.waiting.popitem(last=False)[0])
        if not self.seats:
            self._emptied.unpark_all()

    def find(self, turn_id: str) -> Seat | None:
        require_turn_id(turn_id)
        return self.seats.get(turn_id)

    def close(self, reason: str) -> None:
        """Refuse those who wait, and all who come later."""
        if self.closed_for is None:
            self.closed_for = reason
        while self.waiting:
            seat, _ = self.waiting.popitem(last=False)
            seat.driver.fail(self._refuse_closed())
            seat.ready.set()

    def stop_all(self, reason: str) -> None:
        for seat in list(self.seats.values()):
            seat.stop(reason)

    def hand_over_all(self) -> None:
        for seat in self.seats.values():
            seat.driver.hand_over()
        self.stop_all("handover")

    async def wait_empty(self) -> None:
        if self.seats:
            await self._emptied.park()
        else:
            await trio.lowlevel.checkpoint()

    def _admit(self, seat: Seat) -> None:
        self.running.add(seat)
        seat.ready.set()

    def _refuse_closed(self) -> SchedulerClosedError:
        self.refused += 1
        return SchedulerClosedError(
            f"The scheduler has been shut down ({self.closed_for}).",
            details={"reason": self.closed_for},
            next_action="Send the turn to another instance, or use a new open_scheduler().",
        )
