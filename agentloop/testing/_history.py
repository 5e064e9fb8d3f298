"""The rule that providers hold a history to."""

from collections.abc import Iterable

from .._values.history import find_open_calls, ill_formed, unanswered_error
from .._values.messages import AssistantMessage, Message


def check_history(messages: Iterable[Message]) -> None:
    """Raise `HistoryError` unless each call has exactly one result, directly after, in order."""
    history = tuple(messages)
    open_calls = find_open_calls(history)
    last_reply = 0
    for index, message in enumerate(history):
        if isinstance(message, AssistantMessage):
            last_reply = index
            seen: set[str] = set()
            for call in message.calls:
                if call.id in seen:
                    problem = f"two calls have the id {call.id!r}"
                    raise ill_formed(index, problem, "Give each call of a reply its own id.")
                seen.add(call.id)
    if open_calls:
        raise unanswered_error(last_reply, open_calls[0])
