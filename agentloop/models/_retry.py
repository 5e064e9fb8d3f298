"""Trying a failed model call again."""

import random
import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import attrs
import trio

from .._values.checks import require_count, require_seconds
from .._values.errors import ModelError
from ._protocol import Model
from ._rate_limits import Held, NotesOwnRequests, QueuedCall, current_call, is_overload

T = TypeVar("T")

# Another model may answer, even where this one must not be asked again.
_PROVIDERS_OWN = ("quota", "rate_limit", "server")
# Our own, so that a program which seeds `random` does not make its workers retry in step.
_jitter = random.SystemRandom()
# Refusals by a busy server that use no attempt, for each attempt. Without an end to them, a
# request that is never accepted would be sent for as long as others are.
_FREE_REFUSALS = 20


@attrs.frozen(kw_only=True)
class Retry:
    """How often, and how patiently, a retryable `ModelError` is tried again.

    Attributes:
        attempts: Tries in all, the first included. `1` turns retries off. A refusal for load
            uses none while the model is serving other turns, nor does the one resend after a
            kept connection turns out to be closed.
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


_ONCE = Retry(attempts=1)


def _delay_after(number: int, error: ModelError, retry: Retry) -> float | None:
    """Seconds to wait after this failed attempt, or `None` to give up."""
    if not error.retryable:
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
    on_retry: Callable[[float, ModelError], Awaitable[None]],
    held: Held,
) -> T:
    """Call `attempt(model)` until it succeeds: as each model's `retry` allows, then the next.

    `on_retry` gets the delay and the error. A wait that would outlast the caller's deadline is not
    begun: the error is raised while it can still be seen. Each wait is inside `held`.
    """
    given_up: list[dict[str, object]] = []
    for number, model in enumerate(models, 1):
        retry = getattr(model, "retry", None) or _ONCE
        is_last = number == len(models)
        # A call that has another model to go to, or must not be retried, does not queue.
        queues = is_last and retry.attempts > 1
        failures = excused = 0
        delay: float | None = 0.0
        is_witness = not isinstance(model, NotesOwnRequests)
        with QueuedCall(model, is_witness=is_witness, queues=queues, held=held) as call:
            while delay is not None:
                await call.wait()
                token = current_call.set(weakref.ref(call))
                try:
                    answer = await attempt(model)
                except ModelError as error:
                    call.note_failure()
                    if given_up:
                        error.details["earlier_models"] = list(given_up)
                    if not (error.retryable or error.kind in _PROVIDERS_OWN):
                        raise
                    failures += 1
                    # A stop is not a deadline that leaves too little time: it ends as a stop.
                    await trio.lowlevel.checkpoint_if_cancelled()
                    if call.is_singled_out(failures):
                        excused = 0  # the server was not busy after all
                    if queues and _is_excused(error, call, retry):
                        excused = min(excused + 1, _FREE_REFUSALS * retry.attempts)
                    has_attempts = failures - excused < retry.attempts
                    delay = _delay_after(failures, error, retry) if has_attempts else None
                    if delay is None:
                        if is_last:
                            raise
                        given_up.append({"model": model.name, "kind": error.kind})
                    await on_retry(delay or 0.0, error)
                else:
                    call.note_success()
                    return answer
                finally:
                    current_call.reset(token)
                # Outside the handler, so that the error and its frames are already freed.
                with held("rate_limit"):
                    await trio.sleep(delay or 0.0)
    raise AssertionError("There is always a last model.")


def _is_excused(error: ModelError, call: QueuedCall, retry: Retry) -> bool:
    """Tell the model's other calls of a refusal for load, and say whether it uses no attempt."""
    if not is_overload(error):
        return False
    asked = error.retry_after or 0.0
    # Nobody is made to wait longer than `retry` allows: each gets the refusal for itself.
    pause = asked if asked <= retry.max_retry_after else 0.0
    return call.note_refusal(pause, patience=retry.max_retry_after)
