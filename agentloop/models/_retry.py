"""Trying a failed model call again."""

import random
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import attrs
import trio

from .._values.errors import ModelError
from .._values.limits import require_count, require_seconds
from ._protocol import Model

T = TypeVar("T")

# Another model may answer, even where this one must not be asked again.
_PROVIDERS_OWN = ("quota", "rate_limit", "server")
# Our own, so that a program which seeds `random` does not make its workers retry in step.
_jitter = random.SystemRandom()


@attrs.frozen(kw_only=True)
class Retry:
    """How often, and how patiently, a retryable `ModelError` is tried again.

    Attributes:
        attempts: Tries in all, the first included. `1` turns retries off.
        initial_delay: Seconds before the second try. It doubles each time, and a random part of
            up to half is taken off.
        max_delay: The doubling stops here.
        max_retry_after: If the provider asks for a longer wait, the error is raised at once.
    """

    attempts: int = 3
    initial_delay: float = 1.0
    max_delay: float = 30.0
    max_retry_after: float = 60.0

    def __attrs_post_init__(self) -> None:
        require_count("attempts", self.attempts)
        for setting in ("initial_delay", "max_delay", "max_retry_after"):
            require_seconds(setting, getattr(self, setting), allow_zero=True)


def _delay_after(number: int, error: ModelError, retry: Retry | None) -> float | None:
    """Seconds to wait after this failed attempt, or `None` to give up."""
    if retry is None or not error.retryable or number >= retry.attempts:
        return None
    asked = error.retry_after or 0.0
    if asked > retry.max_retry_after:
        return None
    backoff = min(retry.initial_delay * 2.0 ** min(number - 1, 64), retry.max_delay)
    # Turns that were all told the same wait should not all come back at once.
    delay = max(backoff * _jitter.uniform(0.5, 1), asked + min(asked / 10, 1) * _jitter.random())
    time_left = trio.current_effective_deadline() - trio.current_time()
    return delay if delay < time_left else None


async def with_retries(
    models: Sequence[Model],
    attempt: Callable[[Model], Awaitable[T]],
    on_retry: Callable[[int, float, ModelError], Awaitable[None]],
) -> T:
    """Call `attempt(model)` until it succeeds: as each model's `retry` allows, then the next.

    `on_retry` gets the failed attempt's number, the delay and the error. A wait that would
    outlast the caller's deadline is not begun: the error is raised while it can still be seen.
    """
    place = failures = own_failures = 0
    given_up: list[dict[str, object]] = []
    while True:
        try:
            return await attempt(models[place])
        except ModelError as error:
            if given_up:
                error.details["earlier_models"] = list(given_up)
            if not (error.retryable or error.kind in _PROVIDERS_OWN):
                raise
            failures, own_failures = failures + 1, own_failures + 1
            # A stop is not a deadline that leaves too little time: it ends the turn as a stop.
            await trio.lowlevel.checkpoint_if_cancelled()
            delay = _delay_after(own_failures, error, getattr(models[place], "retry", None))
            if delay is None:
                given_up.append({"model": models[place].name, "kind": error.kind})
                place, own_failures, delay = place + 1, 0, 0.0
                if place == len(models):
                    raise
            await on_retry(failures, delay, error)
        # Outside the handler, so that the error and its frames are already freed.
        await trio.sleep(delay)
