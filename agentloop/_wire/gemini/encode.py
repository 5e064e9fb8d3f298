"""A `Request` as a `streamGenerateContent` body."""

import re
from collections.abc import Mapping
from typing import Any

from ..._values import json
from ..._values.errors import ConfigError
from ..format import Settings, merge_body
from ..history_cache import HistoryCache
from ..request import Request, ToolSpec, encoded_tools
from .contents import contents
from .rules import BUDGETS, LEVELS

_Json = dict[str, Any]

_VERSION = re.compile(r"gemini-(?:live-|robotics-er-)?(\d{1,2}(?:\.\d+)?)\b")
_NEWEST = 99.0  # for an alias such as gemini-flash-latest
_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}
_SECTIONS = ("generationConfig", "thinkingConfig", "toolConfig", "functionCallingConfig")
_SCHEMA_IN_WORDS = "Your final answer must be only JSON, with no code fence, that fits this schema:"


def encode(request: Request, settings: Settings, cache: HistoryCache) -> bytes:
    """The JSON body of a request. The model's name is in the path instead."""
    found = _VERSION.search(settings.model)
    version = float(found[1]) if found else _NEWEST
    instructions = [request.instructions] if request.instructions.strip() else []
    config: _Json = {
        "maxOutputTokens": settings.max_tokens,
        "temperature": settings.temperature,
        "thinkingConfig": _thinking(settings, version),
    }
    if request.output_schema is not None:
        if version < 3 and (request.tools or settings.extra_body.get("tools")):
            # These models refuse a response schema beside tools.
            instructions.append(f"{_SCHEMA_IN_WORDS}\n{json.dumps(request.output_schema).decode()}")
        elif not settings.forces_call:  # all refuse it beside a forced call
            config["responseMimeType"] = "application/json"
            config["responseJsonSchema"] = request.output_schema
    cache.prepare(request.messages, settings.origin)
    declarations = encoded_tools(request.tools, _declaration)
    body: _Json = {
        "systemInstruction": {"parts": [{"text": text} for text in instructions]}
        if instructions
        else None,
        "tools": [{"functionDeclarations": declarations}] if declarations else None,
        "contents": cache.items(contents, settings.origin, version < 3),
        "toolConfig": _tool_config(settings.tool_choice),
        "generationConfig": config,
    }
    body = _merge(body, settings.extra_body)
    config = body.get("generationConfig", {})
    if isinstance(config, dict) and config.get("candidateCount", 1) != 1:
        raise ConfigError(
            "A turn can follow only one reply at a time.",
            next_action='Remove "candidateCount" from extra_body=, and run several turns instead.',
        )
    return json.dumps(body)


def _declaration(tool: ToolSpec) -> _Json:
    return {"name": tool.name, "description": tool.description, "parametersJsonSchema": tool.schema}


def _tool_config(choice: str | None) -> _Json | None:
    if choice is None:
        return None
    if choice in _MODES:
        return {"functionCallingConfig": {"mode": _MODES[choice]}}
    return {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": [choice]}}


def _thinking(settings: Settings, version: float) -> _Json | None:
    """The nearest to the effort that the model takes. Not every model can stop thinking."""
    if (effort := settings.reasoning_effort) is None:
        return None
    is_pro = "-pro" in settings.model
    config: _Json = {} if effort == "none" else {"includeThoughts": True}
    if version < 3:
        most = 32768 if is_pro and effort != "high" else 24576
        return {**config, "thinkingBudget": max(BUDGETS.get(effort, most), 128 if is_pro else 0)}
    level = LEVELS.get(effort, "HIGH")
    lacks_minimal = is_pro or (version >= 3.7 and "-lite" not in settings.model)
    if lacks_minimal and level == "MINIMAL":
        level = "LOW"
    elif is_pro and level == "MEDIUM" and version == 3:
        level = "HIGH"
    return {**config, "thinkingLevel": level}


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
