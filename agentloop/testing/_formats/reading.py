"""What the readers of requests share: from each format's turns to a neutral history."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs

from ..._values.history import ill_formed
from ..._values.messages import (
    AssistantMessage,
    Message,
    ReplyPart,
    ToolResultMessage,
    UserMessage,
    parse_arguments,
)
from ..._wire.readers import Block, Json
from ..._wire.request import ToolSpec

Turn: TypeAlias = Sequence[Any]  # a role, its blocks, and perhaps more


def history(turns: Iterable[Turn]) -> list[Message]:
    """A user's turn may hold results, which become messages of their own."""
    messages: list[Message] = []
    names: dict[str, str] = {}
    for role, blocks, *_ in turns:
        if role == "assistant":
            messages.append(reply := _reply(len(messages), blocks))
            names = {call.id: call.name for call in reply.calls}
            continue
        if role != "user":
            raise ValueError(f"the role {role!r:.40} is unknown")
        for are_results, run in itertools.groupby(blocks, _is_result):
            if are_results:
                messages += [attrs.evolve(each, name=names.get(each.call_id, "")) for each in run]
            else:
                messages.append(UserMessage(list(run)))
    if not messages:
        raise ValueError("the history is empty")
    return messages


def joined(turns: Iterable[Turn]) -> Iterator[Turn]:
    """For formats in which one reply may be several turns in a row."""
    for role, run in itertools.groupby(turns, lambda turn: turn[0]):
        if role == "assistant":
            yield role, [block for turn in run for block in turn[1]]
        else:
            yield from run


def _is_result(block: Block) -> bool:
    return isinstance(block, ToolResultMessage)


def _reply(index: int, parts: Sequence[ReplyPart]) -> AssistantMessage:
    reply = AssistantMessage(parts)
    if not (reply.text.strip() or reply.calls):
        raise ill_formed(index, "the assistant message is empty", "Leave it out.")
    for call in reply.calls:
        if parse_arguments(call.arguments_json) is None:
            problem = f"the arguments of call {call.id!r} are not a JSON object"
            raise ill_formed(index, problem, "Send valid JSON.")
    return attrs.evolve(reply, finish_reason="tool_calls" if reply.calls else "stop")


def tool_spec(fields: Json, schema: Json | None) -> ToolSpec:
    description = fields.get("description") or ""
    return ToolSpec(name=fields["name"], description=description, schema=schema or {})
