"""The queue in which calls wait for a model that has refused some of them for load.

A queue is for one model and key. It belongs to one Trio run and lasts only while a call is in it.
So the model holds nothing, and other runs and threads can use it at the same time.
"""

import contextvars
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, Self, TypeAlias

import trio

from .._values.errors import ModelError
from ._protocol import Model

_OVERLOAD_STATUSES = (498, 503, 529)
_OVERLOAD_CODES = ("overloaded_error", "serviceUnavailableException")  # those inside a stream
# Rates are in requests a second. The pace rises by a step with each request and falls by three
# with each refusal, so a server that fails now and then at any load does not bring it to a halt.
_FIRST_RATE = 20.0
_LOWEST_RATE = 1 / 30
_STEP_SHARE, _LARGEST_STEP = 0.1, 2.0
_STEPS_BACK = 3
# A late timer may be made up for by this many seconds' worth of requests.
_CATCH_UP = 0.1
# A request still open, though sent this many seconds before one that was refused, was accepted.
_HEAD_START = 0.5
# Fewer later calls than this may get past one that was refused by luck alone.
_OVERTAKERS = 4

Held: TypeAlias = Callable[[Literal["rate_limit"]], AbstractContextManager[object]]

_by_model = trio.lowlevel.RunVar[dict[object, "RateLimitQueue"]]("agentloop queues")
# Weak, or a context that was copied during a call would keep the model and its key.
current_call = contextvars.ContextVar[Callable[[], "QueuedCall | None"]](
    "agentloop call", default=lambda: None
)


def is_overload(error: ModelError) -> bool:
    """Whether the server may have refused only because of how much it is being asked."""
    return error.retryable and (
        error.kind == "rate_limit"
        or error.status in _OVERLOAD_STATUSES
        or error.retry_after is not None
        or error.details.get("provider_code") in _OVERLOAD_CODES
    )


class NotesOwnRequests:
    """A model that tells its queue when a request is open and when it is served.

    An attempt includes its hooks, whose waiting or answering says nothing about the server.
    """

    __slots__ = ()


class RateLimitQueue:
    """What the calls to one model know of its limit. Only the first in queue has a timer."""

    def __init__(self) -> None:
        self.members = 0
        self.refused_members = 0
        self.in_flight: dict[QueuedCall, float] = {}  # when each was sent, oldest first
        self.served_at = -math.inf
        self.served_were_sent_at = [-math.inf] * _OVERTAKERS  # the latest, in order
        self.relieved_at = -math.inf  # when a call that had been refused was last served
        self.paused_until = -math.inf
        self.rate = math.inf
        self._released_at = -math.inf
        self._released_since_pause = 0
        self._dismissals = 0
        self._front: trio.StrictFIFOLock | None = None
        self._timer: trio.CancelScope | None = None

    @property
    def is_limited(self) -> bool:
        """Whether calls must wait. The limit is forgotten once nobody is held up by it."""
        if self._front is None:
            return False
        is_paused = self.paused_until > trio.current_time()
        if not (is_paused or self.refused_members or self._front.locked()):
            self._front, self.rate = None, math.inf
        return self._front is not None

    @property
    def _due(self) -> float:
        return max(self.paused_until, self._released_at + 1 / self.rate)

    @property
    def _step(self) -> float:
        return min(self.rate * _STEP_SHARE, _LARGEST_STEP)

    async def wait(self) -> None:
        assert self._front is not None
        dismissals = self._dismissals
        async with self._front:
            while dismissals == self._dismissals:
                if (due := self._due) <= (now := trio.current_time()):
                    self._released_at = max(due, now - _CATCH_UP)
                    self._released_since_pause += 1
                    self.rate += self._step
                    return
                with trio.CancelScope(deadline=due) as self._timer:
                    await trio.sleep_forever()

    def note_success(self, sent_at: float) -> None:
        self.served_at = trio.current_time()
        self.served_were_sent_at = sorted([*self.served_were_sent_at, sent_at])[1:]
        if self.rate < 1:  # steps alone would take minutes to get back from here
            self.rate *= 2
            self._wake()

    def slow_down(self, pause: float, *, was_paced: bool) -> None:
        self._front = self._front or trio.StrictFIFOLock()
        if self.rate == math.inf:
            if self.refused_members > 1:
                self.rate = _FIRST_RATE
        elif was_paced and not pause:
            self.rate = max(self.rate - _STEPS_BACK * self._step, _LOWEST_RATE)
        elif was_paced and self._released_since_pause > 1:
            # Every such refusal stops the whole queue, so the next had better be far off.
            self.rate = max(self.rate / 2, _LOWEST_RATE)
        if pause:
            self.paused_until = max(self.paused_until, trio.current_time() + pause)
            self._released_since_pause = 0

    def dismiss(self) -> None:
        """Let all go to use up their own attempts. One by one, they would take hours to fail."""
        self._dismissals += 1
        self.rate = math.inf
        self._wake()

    def _wake(self) -> None:
        if self._timer is not None:
            self._timer.cancel()


class QueuedCall:
    """One call's membership of its model's queue, for all its attempts. Use it with `with`.

    Only the sending and success of a call that `is_witness` show that the server is working.
    """

    def __init__(
        self,
        model: Model,
        key: str = "",
        *,
        is_witness: bool = True,
        queues: bool = False,
        held: Held = nullcontext,
    ) -> None:
        self._is_witness, self._queues, self._held = is_witness, queues, held
        try:  # so that equal models, as made from one string, share a queue
            hash(model)
            self._key: tuple[object, int] = model, hash(key)
        except TypeError:
            self._key = id(model), hash(key)
        self._sent_at = math.inf
        self._refused_at: list[float] = []
        self._was_paced = self._has_passed_queue = self._was_in_crowd = False

    def __enter__(self) -> Self:
        try:
            self._by_model = _by_model.get()
        except LookupError:
            self._by_model = {}
            _by_model.set(self._by_model)
        self._queue = self._by_model.get(self._key) or self._by_model.setdefault(
            self._key, RateLimitQueue()
        )
        self._queue.members += 1
        self._queue.refused_members += bool(self._refused_at)
        return self

    def __exit__(self, *_: object) -> None:
        queue = self._queue
        queue.in_flight.pop(self, None)
        queue.members -= 1
        queue.refused_members -= bool(self._refused_at)
        if not queue.members:
            self._by_model.pop(self._key, None)

    async def move_to(self, key: str) -> bool:
        """Change to the queue of a key that is known only now. Says whether it had to queue."""
        if self._key[1] == hash(key):
            return False
        self.__exit__()
        self._key = self._key[0], hash(key)
        self.__enter__()
        await self.wait()
        return self._was_paced

    async def wait(self) -> None:
        """Wait until it is this call's turn. Not a checkpoint unless a limit has been met."""
        queue = self._queue
        # A pause that outlasts the deadline is not begun, so that the caller sees the refusal.
        is_limited = self._queues and queue.is_limited
        self._was_paced = is_limited and queue.paused_until < trio.current_effective_deadline()
        self._has_passed_queue = is_limited and not self._was_paced
        if self._was_paced:
            self._was_in_crowd |= queue.refused_members > 1
            with self._held("rate_limit"):
                await queue.wait()
        self.note_sent()

    def note_sent(self) -> None:
        self._sent_at = trio.current_time()
        if self._is_witness:
            self._queue.in_flight[self] = self._sent_at

    def note_success(self) -> None:
        if self._refused_at:
            self._queue.relieved_at = trio.current_time()
        if self._is_witness:
            self._queue.note_success(self._sent_at)

    def note_failure(self) -> None:
        self._queue.in_flight.pop(self, None)

    def is_singled_out(self, refusals: int) -> bool:
        """Whether, since so many refusals ago, only calls that were never refused were served.

        A server that is merely busy would take the others that it refused, if not yet this one.
        """
        queue, refused_at = self._queue, self._refused_at or [math.inf]
        is_overtaken = refused_at[0] < queue.served_were_sent_at[0]
        return is_overtaken and queue.relieved_at < min(refused_at[-refusals:]) < queue.served_at

    def note_refusal(self, pause: float, *, patience: float) -> bool:
        """Slow the queue, and say whether the server seems just to be busy with our other calls.

        Args:
            pause: Seconds for which the server asked to be left alone.
            patience: Seconds after its last reply for which the server counts as working.
        """
        queue = self._queue
        is_own_fault = self.is_singled_out(2)
        queue.refused_members += not self._refused_at
        self._refused_at.append(trio.current_time())
        if is_own_fault:
            return False  # and the others need not wait
        self._was_in_crowd |= queue.refused_members > 1
        is_busy = next(iter(queue.in_flight.values()), math.inf) <= self._sent_at - _HEAD_START
        is_working = is_busy or self._sent_at - queue.served_at <= patience
        # Or calls that pass the queue could renew its pause for ever, and starve those in it.
        queue.slow_down(0.0 if self._has_passed_queue else pause, was_paced=self._was_paced)
        if self._was_paced and not is_working:
            queue.dismiss()
        if self._was_in_crowd:
            return is_working
        # If later calls are served while this one alone is refused, the fault is its own.
        return is_busy and queue.served_were_sent_at[-1] < self._refused_at[0]
