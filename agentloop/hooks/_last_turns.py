"""A hook's work on each conversation's history, for its next turn to start from."""

import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

from .._values.messages import AssistantMessage, Message, UserMessage

T = TypeVar("T")
_Messages = tuple[Message, ...]


class LastTurns(Generic[T]):
    """Only a short cut, which keeps no history alive.

    An entry covers the messages before an earlier prompt, and goes when that or the first message
    does. The first alone would not do, since many conversations may open with the same one.
    """

    def __init__(self) -> None:
        self._kept: dict[int, tuple[object, _Messages, T]] = {}  # by the first message's id

    def recall(self, messages: _Messages) -> tuple[_Messages, T] | None:
        """The messages that were worked on, of which only the first is sure to be among these."""
        found = self._kept.get(id(messages[0])) if messages else None
        return None if found is None else ((messages[0], *found[1]), found[2])

    def keep(self, messages: _Messages, work_before: Callable[[int], T]) -> None:
        """The work must not refer to the first message."""
        if not (end := _last_answered_prompt(messages)):
            return
        key, kept = id(messages[0]), self._kept
        ends, between = (messages[0], messages[end]), messages[1:end]
        if set(map(id, ends)).isdisjoint(map(id, between)):  # or it could never be dropped
            watch = [weakref.ref(each, lambda _: kept.pop(key, None)) for each in ends]
            kept[key] = watch, between, work_before(end)


def _last_answered_prompt(messages: _Messages) -> int:
    """A store decodes afresh from the last reply on, so later messages may not see a next turn."""
    is_answered = False
    for index in reversed(range(len(messages))):
        message = messages[index]
        if is_answered and isinstance(message, UserMessage) and message.source == "prompt":
            return index
        is_answered |= isinstance(message, AssistantMessage)
    return 0
