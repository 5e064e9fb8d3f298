"""A request with tools that its provider accepts, and calls that come back under their own keys."""

import re
from collections.abc import Mapping

import attrs

from .._values import json
from .._values.messages import AssistantMessage, Message, ToolCall
from .request import Request, ToolSpec, derived
from .schemas import SchemaRules, fit_schema

KeysByTool = Mapping[str, Mapping[str, str]]

_PIECE = re.compile(r'[^"\\{}\[\],]+|.', re.DOTALL)
_MAX_HELD = 4096


def fit_request(request: Request, rules: SchemaRules) -> tuple[Request, KeysByTool]:
    """The request to send, and for each tool with renamed keys, what they stand for."""
    changes = {t.name: fit for t in request.tools if (fit := derived(t, _fit_tool, rules))}
    if not changes:
        return request, {}
    tools = [changes[t.name][0] if t.name in changes else t for t in request.tools]
    new_keys = {name: keys for name, (_, keys) in changes.items() if keys}
    if not new_keys:
        return request.replace(tools=tools), {}
    messages = [_as_written(message, new_keys) for message in request.messages]
    originals = {name: {new: old for old, new in keys.items()} for name, keys in new_keys.items()}
    return request.replace(tools=tools, messages=messages), originals


def _fit_tool(tool: ToolSpec, rules: SchemaRules) -> tuple[ToolSpec, dict[str, str]] | None:
    schema, new_keys = fit_schema(tool.schema, rules)
    return None if schema is tool.schema else (attrs.evolve(tool, schema=schema), new_keys)


def _as_written(message: Message, new_keys: KeysByTool) -> Message:
    """The model must see its earlier calls with the keys that the schema gives it."""
    if not isinstance(message, AssistantMessage):
        return message
    if not any(call.name in new_keys for call in message.calls):
        return message
    content = [
        attrs.evolve(part, arguments=KeyRenamer(new_keys).feed(part.name, part.arguments_json))
        if isinstance(part, ToolCall)
        else part
        for part in message.content
    ]
    return attrs.evolve(message, content=content)


class KeyRenamer:
    """Renames the outermost keys of one call's JSON as it streams. The rest passes untouched."""

    def __init__(self, keys: KeysByTool) -> None:
        self._keys = keys
        self._depth = 0
        self._in_string = self._is_escaped = self._key_is_next = False
        self._held = ""  # a key whose closing quote has not come yet

    def feed(self, tool: str, text: str) -> str:
        """What can be passed on, now that `text` has come."""
        if not (keys := self._keys.get(tool)):
            return text
        return "".join([self._take(piece[0], keys) for piece in _PIECE.finditer(text)])

    def _take(self, piece: str, keys: Mapping[str, str]) -> str:
        if self._in_string:
            self._in_string = piece != '"' or self._is_escaped
            self._is_escaped = piece == "\\" and not self._is_escaped
            if not self._held:
                return piece
            self._held += piece
            if self._in_string and len(self._held) < _MAX_HELD:
                return ""
            key, self._held = self._held, ""
            return _renamed(key, keys)
        if piece == '"':
            self._in_string = True
            if self._key_is_next:
                self._key_is_next, self._held = False, piece
                return ""
        elif piece in ("{", "[", "}", "]", ","):
            self._depth += (piece in "{[") - (piece in "}]")
            self._key_is_next = self._depth == 1 and piece in "{,"
        return piece


def _renamed(quoted: str, keys: Mapping[str, str]) -> str:
    try:
        return json.dumps(keys[json.loads(quoted)]).decode()
    except (KeyError, ValueError):
        return quoted
