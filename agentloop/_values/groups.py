"""Undoing the exception group that a hidden nursery puts around its caller's error."""

from types import TracebackType

import trio


def without_cancelled(error: BaseException) -> BaseException | None:
    """What is left of `error` once every `trio.Cancelled` is taken out."""
    if isinstance(error, BaseExceptionGroup):
        return error.split(trio.Cancelled)[1]
    return None if isinstance(error, trio.Cancelled) else error


def lone_leaf(error: BaseException) -> BaseException:
    """The single exception inside nested groups, or the group that holds several."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


class bare_errors:
    """Put this directly around a nursery: a lone error then leaves it as it was raised.

    Exactly one layer is peeled, so a group that the caller raised stays a group. An error wins
    over a cancellation that raced it; the cancelled scope raises again at the next checkpoint.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, group: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if not isinstance(group, BaseExceptionGroup):
            return
        errors = [error for error in group.exceptions if without_cancelled(error) is not None]
        if len(errors) > 1:
            return
        lone = self._choose(errors[0] if errors else group.exceptions[0])
        context = lone.__context__
        try:
            raise lone
        finally:
            lone.__context__ = context  # raising here made the group its context
            del lone, errors, group, context, traceback  # or they form a cycle with this frame

    def _choose(self, error: BaseException) -> BaseException:
        return error


class lone_errors(bare_errors):
    """Put this around a user's code whose errors we read: it peels any number of nurseries."""

    def _choose(self, error: BaseException) -> BaseException:
        return lone_leaf(without_cancelled(error) or error)
