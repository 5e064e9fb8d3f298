"""Deferred tools, sent so that finding one leaves the start of the prompt as it was.

A prompt begins with its tools, so one more there would void the provider's whole cache. A found
tool is instead described after the search's result, and called through one that is always listed.
Only the wire sees this: requests, replies and events have the tool under its own name.
"""

import re
from collections.abc import Callable, Iterable

import attrs
import msgspec

from .._values import json
from .._values.messages import (
    AssistantMessage,
    Message,
    TextPart,
    ToolCall,
    ToolResultMessage,
    parse_arguments,
)
from .request import Request, ToolSpec

SEARCH = "search_tools"
CALL = "call_found_tool"
# A search's result is the only record of what it found, so this is a stored format.
_FOUND = re.compile(r"^- ([\w-]+):", re.MULTILINE)
_LEADING_NAME = re.compile(r'\s*\{\s*"tool_name"\s*:\s*"([\w-]+)"')
_CALL_SPEC = ToolSpec(
    name=CALL,
    description=f"Call a tool that {SEARCH} has found.",
    schema={
        "type": "object",
        "properties": {
            "tool_name": {"type": "string"},
            "tool_arguments": {
                "type": "object",
                "description": "They must fit that tool's parameters.",
                "additionalProperties": True,
            },
        },
        "required": ["tool_name", "tool_arguments"],
    },
)


class SearchSpec(ToolSpec):
    """Of the tool that finds the deferred ones, as against a user's with the same name."""


class DeferredSpec(ToolSpec):
    """Of a tool that is in a request only once it has been found."""


def names_found(message: Message) -> Iterable[str]:
    if isinstance(message, ToolResultMessage) and (message.name, message.status) == (SEARCH, "ok"):
        return _FOUND.findall(message.text)
    return ()


def has_search(request: Request) -> bool:
    tools = request.tools
    return SearchSpec in map(type, tools) and all(each.name != CALL for each in tools)


class FoundTools:
    """Rewrites one turn's requests. Each message is worked on once for each set of found tools."""

    def __init__(self, untrimmed: Callable[[], Iterable[Message]]) -> None:
        self._untrimmed = untrimmed
        self._begin({})

    def _begin(self, deferred: dict[str, ToolSpec]) -> None:
        self._deferred = deferred
        # A tool that is listed since a cut must stay so when it is found again.
        self._finders: dict[str, str] = {}
        for message in self._untrimmed() if deferred else ():
            if isinstance(message, ToolResultMessage):
                for name in names_found(message):
                    self._finders.setdefault(name, message.call_id)
        self._seen: tuple[Message, ...] = ()
        self._sent: list[Message] = []
        self._described: set[str] = set()
        self._wrapped: set[str] = set()  # the latest reply's calls, by id

    def rewrite(self, request: Request, choice: str | None) -> Request:
        """A tool is listed after all if it is `choice`, or its search has been trimmed away."""
        deferred: dict[str, ToolSpec] = {
            x.name: x for x in request.tools if isinstance(x, DeferredSpec) and x.name != choice
        }
        if deferred != self._deferred or request.messages[: len(self._seen)] != self._seen:
            self._begin(deferred)
        self._sent += map(self._message, request.messages[len(self._seen) :])
        self._seen = request.messages
        listed = [each for each in request.tools if each.name not in self._described]
        return request.replace(tools=[*listed, _CALL_SPEC], messages=self._sent)

    def _message(self, message: Message) -> Message:
        if isinstance(message, AssistantMessage):
            self._wrapped = {call.id for call in message.calls if call.name in self._described}
            if self._wrapped:
                parts = [
                    _wrap(x) if isinstance(x, ToolCall) and x.name in self._described else x
                    for x in message.content
                ]
                return attrs.evolve(message, content=parts)
        elif isinstance(message, ToolResultMessage):
            if message.call_id in self._wrapped:
                return attrs.evolve(message, name=CALL)
            if new := [
                name
                for name in dict.fromkeys(names_found(message))
                if name in self._deferred and name not in self._described
                if self._finders.get(name, message.call_id) == message.call_id
            ]:
                self._described.update(new)
                lines = [f"\nCall them with {CALL}:", *(_describe(self._deferred[x]) for x in new)]
                return attrs.evolve(message, content=(*message.content, TextPart("\n".join(lines))))
        return message


def _describe(tool: ToolSpec) -> str:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
    return json.dumps(fields).decode()


def _wrap(call: ToolCall) -> ToolCall:
    given = "{}" if parse_arguments(call.arguments_json) is None else call.arguments_json
    text = f'{{"tool_name":{json.dumps(call.name).decode()},"tool_arguments":{given}}}'
    return attrs.evolve(call, name=CALL, arguments=text)


def unwrap(text: str) -> tuple[str, str]:
    """The name and the arguments, as they were written, of the call inside a call to `CALL`.

    What cannot be read is passed on whole, so that the model is told and nothing runs on a guess.
    """
    try:
        fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        name = msgspec.json.decode(fields.pop("tool_name"), type=str)
    except (msgspec.DecodeError, KeyError, RecursionError):
        # As in any call, they may be encoded twice, or hold half a character.
        parsed = parse_arguments(text)
        if parsed is not None and (mended := json.dumps(parsed).decode()) != text:
            return unwrap(mended)
        return (named[1] if (named := _LEADING_NAME.match(text)) else CALL), text
    if fields.keys() != {"tool_arguments"}:  # models also leave it out, or spread it
        return name, msgspec.json.encode(fields).decode()
    given = bytes(fields["tool_arguments"]).decode()
    return name, msgspec.json.decode(given, type=str) if given.startswith('"') else given
