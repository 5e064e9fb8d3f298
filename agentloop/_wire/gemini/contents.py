"""A history as Gemini's `contents`.

They begin and end with a user turn, and no model turn follows another. The turn after a model's
calls holds their responses, all of them and nothing else.
"""

from collections.abc import Iterable
from typing import Any

from ..._values.messages import (
    AssistantMessage,
    Content,
    FilePart,
    ImagePart,
    Message,
    ReasoningPart,
    TextPart,
    ToolCall,
    ToolResultMessage,
)
from .. import media

_Json = dict[str, Any]

# Gemini refuses a step whose first call has no signature; this is its documented stand-in.
_UNSIGNED = "skip_thought_signature_validator"
_NOTHING_SAID = {"text": "Continue."}
_CARRIED_IN_RESPONSE = ("image/png", "image/jpeg", "image/webp", "application/pdf")


def contents(
    history: Iterable[Message], is_start: bool, origin: str, is_legacy: bool
) -> list[_Json]:
    """`history` is from `HistoryCache.items`. `is_legacy` is for models before Gemini 3."""
    turns: list[_Json] = []
    responses: list[_Json] = []
    said: list[_Json] = []
    given_ids: dict[str, Any] = {}
    for message in history:
        if isinstance(message, ToolResultMessage):
            responses.append(_response(message, given_ids.get(message.call_id), said, is_legacy))
        elif isinstance(message, AssistantMessage):
            if turns or is_start or responses or said:  # or the run before has given them
                turns += _user_turns(responses, said)
            responses, said = [], []
            needs_signature = not (is_legacy and message.origin == origin)
            turns.append({"role": "model", "parts": _reply(message, needs_signature)})
            given_ids = {call.id: (call.provider_data or {}).get("id") for call in message.calls}
        else:
            said += map(_part, message.content)
    return turns + _user_turns(responses, said)


def _user_turns(responses: list[_Json], said: list[_Json]) -> list[_Json]:
    groups = [parts for parts in (responses, said) if parts] or [[_NOTHING_SAID]]
    return [{"role": "user", "parts": parts} for parts in groups]


def _part(part: Content) -> _Json:
    if isinstance(part, TextPart):
        return {"text": part.text}
    text = media.file_as_text(part)
    return _inline(part) if text is None else {"text": text}


def _inline(part: ImagePart | FilePart) -> _Json:
    return {"inlineData": {"mimeType": part.media_type, "data": media.as_base64(part)}}


def _response(
    result: ToolResultMessage, given_id: Any, said: list[_Json], is_legacy: bool
) -> _Json:
    """A function response. Media that it cannot hold is added to `said`."""
    lines, attached = [], []
    for part in map(_part, result.content):
        if "text" in part:
            lines.append(part["text"])
        elif not is_legacy and part["inlineData"]["mimeType"] in _CARRIED_IN_RESPONSE:
            attached.append(part)
        else:
            lines.append(f"[{part['inlineData']['mimeType']}: attached to the next user message]")
            said += ({"text": f"From the result of {result.name}:"}, part)
    field = "output" if result.status == "ok" else "error"
    response: _Json = {"name": result.name, "response": {field: "\n".join(lines)}}
    if given_id:
        response["id"] = given_id
    if attached:
        response["parts"] = attached
    return {"functionResponse": response}


def _reply(message: AssistantMessage, needs_signature: bool) -> list[_Json]:
    parts: list[_Json] = []
    for part in message.content:
        sent = dict(part.provider_data or {})
        if isinstance(part, ToolCall):
            sent["functionCall"] = {"name": part.name, "args": part.arguments}
            if given_id := sent.pop("id", None):
                sent["functionCall"]["id"] = given_id
            if needs_signature and not sent.get("thoughtSignature"):
                sent["thoughtSignature"] = _UNSIGNED
            needs_signature = False  # of parallel calls, only the first has one
        elif isinstance(part, TextPart):
            sent["text"] = part.text
        elif isinstance(part, ReasoningPart):
            sent.update(text=part.text, thought=True)
            if part.signature:
                sent["thoughtSignature"] = part.signature
        parts.append(sent)
    return parts
