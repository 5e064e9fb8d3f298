"""A history as the `messages` of a Converse request."""

import re
from collections.abc import Iterable
from typing import Any

from ..._values.messages import (
    AssistantMessage,
    Content,
    Message,
    ProviderPart,
    ReasoningPart,
    TextPart,
    ToolCall,
    ToolResultMessage,
    parse_arguments,
)
from .. import media
from ..format import add_blocks
from ..media_rules import BEDROCK_DOCUMENTS, WEB_IMAGES
from .rules import ModelRules

_Json = dict[str, Any]

_FORMATS = {**BEDROCK_DOCUMENTS, **{each: each.removeprefix("image/") for each in WEB_IMAGES}}


def encode_history(
    history: Iterable[Message], rules: ModelRules, *, has_tools: bool
) -> list[_Json]:
    """Messages whose roles alternate, from a user's to a user's.

    Converse refuses calls and results in a request that offers no tools, so they are then told in
    words. A stand-in tool would do too, but the model could call it.
    """
    writer = _Writer(rules, has_tools)
    for message in history:
        if isinstance(message, AssistantMessage):
            writer.add_reply(message)
        elif isinstance(message, ToolResultMessage):
            writer.add_result(message)
        else:
            writer.said += map(writer.block, message.content)
    return writer.finish()


class _Writer:
    """Gathers all of the user's side between two replies, since its results must come first."""

    def __init__(self, rules: ModelRules, has_tools: bool) -> None:
        self.said: list[_Json] = []
        self._results: list[_Json] = []
        self._messages: list[_Json] = []
        self._document_names: set[str] = set()
        self._rules = rules
        self._has_tools = has_tools

    def add_reply(self, message: AssistantMessage) -> None:
        if blocks := _reply(message) if self._has_tools else _reply_in_words(message):
            self._end_users_side()
            if not self._messages:
                add_blocks(self._messages, "user", [{"text": "(start of the conversation)"}])
            add_blocks(self._messages, "assistant", blocks)

    def add_result(self, result: ToolResultMessage) -> None:
        blocks = [self.block(part) for part in result.content]
        label = f"{result.name} (call {result.call_id})"
        if not self._has_tools:
            outcome = "Result of" if result.status == "ok" else "Error from"
            self.said += [{"text": f"[{outcome} {label}]"}, *blocks]
            return
        inside = [each for each in blocks if _is_of(each, self._rules.inside_results)]
        if outside := [each for each in blocks if not _is_of(each, self._rules.inside_results)]:
            inside.append({"text": "(Its attachments follow.)"})
            self.said += [{"text": f"[Attached to the result of {label}]"}, *outside]
        sent: _Json = {"toolUseId": result.call_id, "content": inside}
        if result.status != "ok" and self._rules.takes_status:
            sent["status"] = "error"
        elif result.status != "ok":
            inside[0] = {"text": f"Error: {inside[0]['text']}"}
        self._results.append({"toolResult": sent})

    def block(self, part: Content) -> _Json:
        if isinstance(part, TextPart):
            return {"text": part.text}
        if (text := media.file_as_text(part)) is not None:
            return {"text": text}
        name = next(name for each, name in _FORMATS.items() if part.media_type.startswith(each))
        fields = {"format": name, "source": {"bytes": media.as_base64(part)}}
        if part.media_type.startswith("image/"):
            return {"image": fields}
        return {"document": {"name": self._document_name(media.file_name(part)), **fields}}

    def finish(self) -> list[_Json]:
        if not (self.said or self._results):  # a reply at the end would be taken as a prefill
            self.said.append({"text": "Continue."})
        self._end_users_side()
        return self._messages

    def _document_name(self, given: str) -> str:
        """Converse takes few characters in a name, and no name twice in a request."""
        name = plain = " ".join(re.findall(r"[A-Za-z0-9()\[\]-]+", given[:180])) or "document"
        number = 1
        while name in self._document_names:
            number += 1
            name = f"{plain} ({number})"
        self._document_names.add(name)
        return name

    def _end_users_side(self) -> None:
        results, said, self._results, self.said = self._results, self.said, [], []
        if any("document" in each for each in said) and not any("text" in each for each in said):
            said.insert(0, {"text": "(attached)"})  # a document alone is refused
        add_blocks(self._messages, "user", results)
        if results and not all(_is_of(each, self._rules.beside_results) for each in said):
            # Bedrock joins messages of one role, so only a reply keeps these apart.
            add_blocks(self._messages, "assistant", [{"text": "(results received)"}])
        add_blocks(self._messages, "user", said)


def _is_of(block: _Json, kinds: tuple[str, ...]) -> bool:
    return not block.keys().isdisjoint(kinds)


def _reply(message: AssistantMessage) -> list[_Json]:
    own = [dict(part.provider_data) for part in message.content if isinstance(part, ProviderPart)]
    paired = _ids(own, "toolUse") & _ids(own, "toolResult")  # half of a pair is refused
    blocks: list[_Json] = []
    for part in message.content:
        data = dict(part.provider_data or {})
        if isinstance(part, TextPart):
            blocks.append({"text": part.text})
        elif isinstance(part, ToolCall):
            arguments = parse_arguments(part.arguments_json)
            call = {"toolUseId": part.id, "name": part.name, "input": arguments}
            blocks.append({"toolUse": call})
        elif isinstance(part, ReasoningPart):
            if "redactedContent" in data:
                blocks.append({"reasoningContent": data})
            elif part.signature:
                signed = {"text": part.text, "signature": part.signature}
                blocks.append({"reasoningContent": {"reasoningText": signed}})
        elif paired & (_ids([data], "toolUse") | _ids([data], "toolResult")):
            blocks.append(data)
    while blocks and "reasoningContent" in blocks[-1]:  # a message may not end with it
        blocks.pop()
    return blocks


def _ids(blocks: list[_Json], kind: str) -> set[str]:
    return {str(block[kind].get("toolUseId")) for block in blocks if kind in block}


def _reply_in_words(message: AssistantMessage) -> list[_Json]:
    """Without its reasoning if it made calls: the signature was for the reply as it came."""
    if not message.calls:
        blocks = [each for each in _reply(message) if _is_of(each, ("text", "reasoningContent"))]
        while blocks and "text" not in blocks[-1]:
            blocks.pop()
        return blocks
    return [
        {"text": f"[Called {part.name} (call {part.id}) with {part.arguments_json}]"}
        if isinstance(part, ToolCall)
        else {"text": part.text}
        for part in message.content
        if isinstance(part, TextPart | ToolCall)
    ]
