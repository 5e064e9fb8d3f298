"""Notices, and what a history says of its background calls.

Such a call's result only stands in for it. Each later change is a notice with its `call_id`:
one with a `status` is its outcome, and one without marks that its sub-agent paused or went on.
"""

from collections.abc import Iterable, Sequence
from typing import TypeGuard

import attrs

from .messages import (
    Content,
    Message,
    ResultStatus,
    TextPart,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)

_FOR_MODEL = TextPart("[A notice from the system. It is not from the user.]")
_ENDINGS: dict[ResultStatus, str] = {
    "ok": "has finished, with this result:",
    "error": "has failed:",
    "interrupted": "was cut off.",
}


def is_notice(message: object) -> TypeGuard[UserMessage]:
    return isinstance(message, UserMessage) and message.source == "notice"


def is_mark(message: object) -> bool:
    """Whether it only records a sub-agent's pause, or its going on. No model is sent it."""
    return is_notice(message) and message.call_id is not None and message.status is None


def for_model(notice: UserMessage) -> UserMessage | None:
    if is_mark(notice):
        return None
    return attrs.evolve(notice, content=(_FOR_MODEL, *notice.content), subagent_calls=None)


def without_last_notices(messages: Sequence[Message]) -> Sequence[Message]:
    end = len(messages)
    while end and is_notice(messages[end - 1]):
        end -= 1
    return messages if end == len(messages) else messages[:end]


def stand_in(call: ToolCall, value: Sequence[Content], *, is_daemon: bool) -> ToolResultMessage:
    text = f"Call {call.id} goes on in the background" + (
        ", until you give your answer."
        if is_daemon
        else ". A notice will bring its result. To wait for that, reply with no call."
    )
    return ToolResultMessage(call.id, call.name, [text, *value], is_background=True)


def started_notice(call: ToolCall, value: Sequence[Content], *, is_daemon: bool) -> UserMessage:
    text = f"Background call {call.id} to {call.name} has started"
    text += ", and goes on until you give your answer." if is_daemon else "."
    return UserMessage([text, *value], source="notice")


def outcome_notice(result: ToolResultMessage) -> UserMessage:
    heading = f"Background call {result.call_id} to {result.name} {_ENDINGS[result.status]}"
    return UserMessage(
        [heading, *result.content],
        source="notice",
        call_id=result.call_id,
        status=result.status,
        subagent_calls=result.subagent_calls,
        pin=result.pin,
    )


def outcome_in(notice: UserMessage, name: str) -> ToolResultMessage:
    """The result that `outcome_notice` was made from."""
    assert notice.call_id is not None
    assert notice.status is not None
    return ToolResultMessage(
        notice.call_id,
        name,
        notice.content[1:],
        status=notice.status,
        subagent_calls=notice.subagent_calls,
        pin=notice.pin,
    )


def pause_mark(call: ToolCall) -> UserMessage:
    text = "A sub-agent in the background waits for an answer."
    history = call.subagent_history
    return UserMessage(text, source="notice", call_id=call.id, subagent_history=history)


def resume_mark(cut_off: ToolResultMessage) -> UserMessage:
    """It keeps what was approved, for the outcome that a crash would leave."""
    text, calls = "A sub-agent in the background goes on.", cut_off.subagent_calls
    return UserMessage(text, source="notice", call_id=cut_off.call_id, subagent_calls=calls)


def unended_calls(messages: Iterable[Message]) -> dict[str, UserMessage | ToolResultMessage]:
    """By id, the last word on each background call that has no outcome."""
    found: dict[str, UserMessage | ToolResultMessage] = {}
    for message in messages:
        if isinstance(message, ToolResultMessage):
            if message.is_background:
                found[message.call_id] = message
        elif isinstance(message, UserMessage) and message.call_id in found:
            assert message.call_id is not None
            found[message.call_id] = message
            if message.status is not None:
                del found[message.call_id]
    return found
