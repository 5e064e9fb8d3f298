"""A `Request` as a `streamGenerateContent` body."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..._values import json
from ..._values.errors import ConfigError
from ..._values.messages import (
    AssistantMessage,
    Content,
    Message,
    ReasoningPart,
    TextPart,
    ToolCall,
    ToolResultMessage,
)
from .. import media
from ..format import Settings, merge_body
from ..history_cache import HistoryCache
from ..request import Request, ToolSpec, encoded_tools, several_replies
from ..rules import Rules, rules_for
from ..schemas import COMBINATORS, SchemaRules
from ..sources import objects_in

_Json = dict[str, Any]

# The `google-genai` SDK's types, and wecode-ai/Wegent#1274 for `items`.
TOOL_SCHEMAS = SchemaRules(refused_at_root=COMBINATORS | {"$ref"}, needs_items=True)

_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}
_SECTIONS = ("generationConfig", "thinkingConfig", "toolConfig", "functionCallingConfig")
_SCHEMA_IN_WORDS = "Your final answer must be only JSON, with no code fence, that fits this schema:"


def encode(request: Request, settings: Settings, cache: HistoryCache) -> bytes:
    """The JSON body of a request. The model's name is in the path instead."""
    rules = rules_for("gemini", settings.vendor, settings.model)
    instructions = [request.instructions] if request.instructions.strip() else []
    config: _Json = {
        "maxOutputTokens": settings.max_tokens,
        "temperature": settings.temperature,
        "thinkingConfig": _thinking(settings.reasoning_effort, rules),
    }
    given = objects_in(settings.extra_body.get("tools"))
    theirs = {_camel_case(name) for each in given for name in each} - {"functionDeclarations"}
    tools = _tools(request, theirs, rules)
    has_own = request.web_search or bool(theirs)
    if request.output_schema is not None:
        if not rules.format_beside_tools and (tools or settings.extra_body.get("tools")):
            instructions.append(f"{_SCHEMA_IN_WORDS}\n{json.dumps(request.output_schema).decode()}")
        elif not settings.forces_call:  # all refuse it beside a forced call
            config["responseMimeType"] = "application/json"
            config["responseJsonSchema"] = request.output_schema
    cache.prepare(request.messages, settings.origin)
    is_mixed = bool(request.tools) and has_own and rules.mixes_tools
    system = [{"text": text} for text in instructions]
    body: _Json = {
        "systemInstruction": {"parts": system} if system else None,
        "tools": tools or None,
        "contents": cache.items(_contents, settings.origin, rules),
        "toolConfig": _tool_config(settings.tool_choice, is_mixed) or None,
        "generationConfig": config,
    }
    body = _merge(body, settings.extra_body)
    config = body.get("generationConfig", {})
    if isinstance(config, dict) and config.get("candidateCount", 1) != 1:
        raise several_replies("candidateCount")
    return json.dumps(body)


def _tools(request: Request, theirs: set[str], rules: Rules) -> list[_Json]:
    declarations = encoded_tools(request.tools, _declaration)
    tools: list[_Json] = [{"functionDeclarations": declarations}] if declarations else []
    if request.web_search and tools and not rules.mixes_tools:
        raise ConfigError(
            "Before Gemini 3, a model cannot have WebSearch() beside other tools.",
            next_action="Use a later model, or give the search to a sub-agent with no other tool.",
        )
    if request.web_search and "googleSearch" not in theirs:
        tools.append({"googleSearch": {}})
    return tools


def _declaration(tool: ToolSpec) -> _Json:
    return {"name": tool.name, "description": tool.description, "parametersJsonSchema": tool.schema}


def _tool_config(choice: str | None, is_mixed: bool) -> _Json:
    config: _Json = {"includeServerSideToolInvocations": True} if is_mixed else {}
    if choice is None or (is_mixed and choice == "auto"):  # the flag has a default mode of its own
        return config
    named = {} if choice in _MODES else {"allowedFunctionNames": [choice]}
    return {**config, "functionCallingConfig": {"mode": _MODES.get(choice, "ANY"), **named}}


def _thinking(effort: str | None, rules: Rules) -> _Json | None:
    """The nearest to the effort that the model takes. Not every model can stop thinking."""
    if effort is None:
        return None
    config: _Json = {} if effort == "none" else {"includeThoughts": True}
    if rules.takes_budget:
        return {**config, "thinkingBudget": rules.budgets[effort]}
    return {**config, "thinkingLevel": rules.efforts.get(effort, effort).upper()}


def _merge(ours: _Json, extra: Mapping[str, Any]) -> _Json:
    """`extra` over `ours`, section by section. Gemini takes a field under either spelling."""
    theirs = {_camel_case(name): value for name, value in extra.items()}
    if theirs.keys() & {"thinkingBudget", "thinkingLevel"}:  # it refuses both at once
        ours = {**ours, "thinkingBudget": None, "thinkingLevel": None}
    for name in _SECTIONS:
        section = theirs.get(name, {})
        if isinstance(section, dict) and (section or ours.get(name)):
            theirs[name] = _merge(ours.get(name) or {}, section) or None
    return merge_body(ours, theirs)


def _camel_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])_([a-z])", lambda found: found[1].upper(), name)


# Gemini refuses a step whose first call has no signature; this is its documented stand-in.
_UNSIGNED = "skip_thought_signature_validator"
_NOTHING_SAID = {"text": "Continue."}
_CARRIED_IN_RESPONSE = ("image/png", "image/jpeg", "image/webp", "application/pdf")


def _contents(history: Iterable[Message], is_start: bool, origin: str, rules: Rules) -> list[_Json]:
    """Turns that begin and end with a user's.

    The turn after a model's calls holds their responses, all of them and nothing else.
    """
    turns: list[_Json] = []
    responses: list[_Json] = []
    said: list[_Json] = []
    given_ids: dict[str, Any] = {}
    for message in history:
        if isinstance(message, ToolResultMessage):
            responses.append(_response(message, given_ids.get(message.call_id), said, rules))
        elif isinstance(message, AssistantMessage):
            if turns or is_start or responses or said:  # or the run before has given them
                turns += _user_turns(responses, said)
            responses, said = [], []
            needs_signature = rules.signs_calls or message.origin != origin
            turns.append({"role": "model", "parts": _reply(message, needs_signature)})
            given_ids = {call.id: (call.provider_data or {}).get("id") for call in message.calls}
        else:
            said += map(_part, message.content)
    return turns + _user_turns(responses, said)


def _user_turns(responses: list[_Json], said: list[_Json]) -> list[_Json]:
    groups = [parts for parts in (responses, said) if parts] or [[_NOTHING_SAID]]
    return [{"role": "user", "parts": parts} for parts in groups]


def _part(content: Content) -> _Json:
    if isinstance(part := media.text_or_media(content), str):
        return {"text": part}
    return {"inlineData": {"mimeType": part.media_type, "data": media.base64_json(part)}}


def _response(result: ToolResultMessage, given_id: Any, said: list[_Json], rules: Rules) -> _Json:
    """A function response. Media that it cannot hold is added to `said`."""
    lines, attached = [], []
    for part in map(_part, result.content):
        if "text" in part:
            lines.append(part["text"])
        elif rules.media_in_results and part["inlineData"]["mimeType"] in _CARRIED_IN_RESPONSE:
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
