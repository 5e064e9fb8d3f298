"""What makes a history well-formed: each call has one result, next, in call order."""

from collections.abc import Callable, Iterable, Sequence

import attrs

from .errors import HistoryError
from .messages import (
    AssistantMessage,
    Content,
    Message,
    TextPart,
    ToolCall,
    ToolResultMessage,
    text_of,
)
from .notices import is_notice, outcome_in, unended_calls, without_last_notices
from .pausing import nested_id

DENIED = "This call was denied, so it was not run."

_REMEDY = (
    "Pass a turn's result.messages whole, or cut it only just before a UserMessage, "
    "so that each call keeps its result."
)


def ill_formed(index: int, problem: str, next_action: str = _REMEDY) -> HistoryError:
    return HistoryError(
        f"The history is ill-formed at message {index}: {problem}.",
        details={"index": index},
        next_action=next_action,
    )


def require_messages(what: str, messages: object) -> None:
    if isinstance(messages, str | bytes) or not isinstance(messages, Iterable):
        raise HistoryError(
            f"{what} is a {type(messages).__name__}, not a sequence of messages.",
            next_action="Pass result.messages, load_messages(text) for a dump, or () for none.",
        )


def unanswered_error(index: int, call: ToolCall) -> HistoryError:
    return ill_formed(index, f"call {call.id!r} to {call.name!r} has no result")


def find_open_calls(messages: Sequence[Message]) -> list[ToolCall]:
    """The last reply's calls that have no result yet. Any other flaw raises `HistoryError`.

    Notices may wait behind them.
    """
    expected: list[ToolCall] = []  # reversed, so the next is last
    skipped: list[ToolCall] = []
    for index, message in enumerate(without_last_notices(messages)):
        if isinstance(message, ToolResultMessage):
            while expected and expected[-1].id != message.call_id:
                skipped.append(expected.pop())
            if not expected:
                late = any(call.id == message.call_id for call in skipped)
                flaw = "is out of call order" if late else "answers no open call"
                raise ill_formed(index, f"the result for {message.call_id!r} {flaw}")
            expected.pop()
        elif not isinstance(message, Message):
            raise ill_formed(
                index,
                f"a {type(message).__name__} is not a message",
                "Pass a turn's result.messages, what load_messages returns, or UserMessage, "
                "AssistantMessage and ToolResultMessage values.",
            )
        elif skipped or expected:
            raise unanswered_error(index, skipped[0] if skipped else expected[-1])
        elif isinstance(message, AssistantMessage):
            for part in message.content:  # not `calls`, which builds a tuple for each message
                if isinstance(part, ToolCall):
                    expected.append(part)
            expected.reverse()
    return skipped + expected[::-1]


_INTERRUPTED = TextPart(
    "This call was interrupted and may have had effects. Check before repeating it."
)


def interrupted(call: ToolCall) -> ToolResultMessage:
    """The result of a call that has begun. So may those that its sub-agent was about to run."""
    record = approved_calls(call.id, call.subagent_history, interrupted)
    return ToolResultMessage(
        call.id, call.name, (_INTERRUPTED,), status="interrupted", subagent_calls=record
    )


def was_denied(status: str, content: Sequence[Content]) -> bool:
    """Whether this result is a `Deny`'s, which histories and journals hold as an error."""
    return status == "error" and text_of(content).startswith(DENIED)


def without_subagents(reply: AssistantMessage) -> AssistantMessage:
    """The reply once all its calls have results, and so carry no sub-agent's history."""
    parts = [
        attrs.evolve(part, subagent_history=None) if isinstance(part, ToolCall) else part
        for part in reply.content
    ]
    return attrs.evolve(reply, content=parts)


def unfinished(call: ToolCall, why: str = "the turn ended before it began") -> ToolResultMessage:
    """The result of a call that is still open. One whose sub-agent is paused has begun."""
    if call.subagent_history is not None:
        record = approved_calls(call.id, call.subagent_history, unfinished)
        return attrs.evolve(interrupted(call), subagent_calls=record)
    return ToolResultMessage(call.id, call.name, f"This call was not run: {why}.", status="not_run")


def _calls_by_id(history: Sequence[Message]) -> dict[str, ToolCall]:
    return {x.id: x for each in history if isinstance(each, AssistantMessage) for x in each.calls}


def paused_in_background(history: Sequence[Message]) -> list[ToolCall]:
    """The background calls whose sub-agents wait for answers, each with that agent's history."""
    marks = [x for x in unended_calls(history).values() if is_notice(x) and x.subagent_history]
    calls = _calls_by_id(history) if marks else {}
    return [attrs.evolve(calls[str(x.call_id)], subagent_history=x.subagent_history) for x in marks]


def lost_in_background(history: Sequence[Message]) -> list[ToolResultMessage]:
    """An outcome for each background call that was still running when its turn ended."""
    unended = unended_calls(history)
    calls = _calls_by_id(history) if unended else {}
    return [
        attrs.evolve(interrupted(calls[call_id]), subagent_calls=last.subagent_calls)
        for call_id, last in unended.items()
        if not (is_notice(last) and last.subagent_history)
    ]


def background_outcomes(history: Sequence[Message]) -> list[ToolResultMessage]:
    """How the background calls of a turn that is over have ended, but for those that paused."""
    names = {x.call_id: x.name for x in history if isinstance(x, ToolResultMessage)}
    told = [x for x in history if is_notice(x) and x.status and x.call_id in names]
    return [*(outcome_in(x, names[str(x.call_id)]) for x in told), *lost_in_background(history)]


def waiting_calls(history: Sequence[Message]) -> list[ToolCall]:
    """The calls of a paused history that answers may be for."""
    return [*find_open_calls(history), *paused_in_background(history)]


def approved_calls(
    call_id: str,
    history: Sequence[Message] | None,
    close: Callable[[ToolCall], ToolResultMessage] | None = None,
) -> tuple[Message, ...] | None:
    """The `subagent_calls` for the call whose sub-agent has this history.

    `close` gives a result to each call that is still open. Without it, those have none.
    """
    if not history:
        return None
    given = {each.call_id: each for each in history if isinstance(each, ToolResultMessage)}
    given |= {each.call_id: each for each in background_outcomes(history)}
    paused = {call.id: call for call in paused_in_background(history)}
    found: list[Message] = []
    for call in (x for each in history if isinstance(each, AssistantMessage) for x in each.calls):
        result = given.get(call.id)
        if result is None or call.id in paused:
            call = paused.get(call.id, call)
            result = close(call) if close else None
        if call.approval == "given":
            found += [AssistantMessage([call]), *([result] if result else [])]
        inner = result.subagent_calls if result else approved_calls(call.id, call.subagent_history)
        found += inner or ()
    calls = [
        ToolCall(nested_id(call_id, call.id), call.name, call.arguments_json, approval="given")
        for each in found
        if isinstance(each, AssistantMessage)
        for call in each.calls
    ]
    results = [
        attrs.evolve(each, call_id=nested_id(call_id, each.call_id), subagent_calls=None)
        for each in found
        if isinstance(each, ToolResultMessage)
    ]
    return (AssistantMessage(calls, finish_reason="tool_calls"), *results) if calls else None
