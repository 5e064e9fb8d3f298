"""The calls that a client approved inside sub-agents, which a reload shows as the top agent's."""

from collections.abc import Iterator

from .._values.history import approved_calls
from .._values.messages import AssistantMessage, Message, ToolCall, ToolResultMessage


def approved_in(message: Message) -> Iterator[tuple[ToolCall, ToolResultMessage | None]]:
    """Each with its result. A reply holds them while its sub-agent is paused, and then a result."""
    records = []
    if isinstance(message, ToolResultMessage):
        records = [message.subagent_calls]
    elif isinstance(message, AssistantMessage):
        records = [
            approved_calls(x.id, x.subagent_history) for x in message.calls if x.subagent_history
        ]
    for reply, *rest in filter(None, records):
        assert isinstance(reply, AssistantMessage)
        results = {x.call_id: x for x in rest if isinstance(x, ToolResultMessage)}
        for call in reply.calls:
            yield call, results.get(call.id)
