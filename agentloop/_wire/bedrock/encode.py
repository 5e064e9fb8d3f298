"""A `Request` as the body of Converse or ConverseStream."""

import re
from collections.abc import Iterable
from typing import Any

from ..._values import json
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
from ..anthropic.encode import BINDING_BETA, forgiving, refused_sampling, thinking_for
from ..anthropic.rules import MAX_TOKENS, reduce_schema
from ..format import Settings, add_blocks, merge_body, out_of_reach
from ..history_cache import HistoryCache
from ..media_rules import BEDROCK_DOCUMENTS, WEB_IMAGES
from ..request import Request, ToolSpec, instructions_with_schema
from ..rules import Rules, rules_for

_Json = dict[str, Any]

_GEOGRAPHY = re.compile(r"^(?:[a-z]{2}|us-gov|apac|global)\.")


def maker_of(model: str) -> str:
    """Such as "anthropic", from a model's id or ARN. An ARN that hides it gives its own end."""
    if "claude" in model:
        return "anthropic"
    return _GEOGRAPHY.sub("", model.rpartition("/")[2]).partition(".")[0]


_MODEL_FIELDS = "additionalModelRequestFields"
_MERGED_BY_FIELD = ("inferenceConfig", "outputConfig", "toolConfig")


def encode(request: Request, settings: Settings, history: HistoryCache) -> bytes:
    """The JSON body of a request. The model's name goes in the URL."""
    rules = rules_for("bedrock", settings.vendor, settings.model)
    max_tokens = settings.max_tokens or rules.max_tokens
    model_fields = _model_fields(settings, rules, max_tokens or MAX_TOKENS)
    output_config = {}
    instructions = request.instructions
    if request.output_schema is not None:
        if rules.takes_format and (schema := reduce_schema(request.output_schema)):
            structure = {"jsonSchema": {"name": "output", "schema": json.dumps(schema).decode()}}
            output_config["textFormat"] = {"type": "json_schema", "structure": structure}
        else:
            instructions = instructions_with_schema(request)
    system: list[_Json] = [{"text": instructions}] if instructions.strip() else []
    # Converse has no choice of "none", so the tools are withheld.
    tools = [] if settings.tool_choice == "none" else [_tool(tool) for tool in request.tools]
    ttl = settings.cache_ttl and rules.cache_ttls.get(settings.cache_ttl, settings.cache_ttl)
    if ttl and (system or (tools and rules.caches_tools)):
        (system or tools).append(_cache_point(ttl))  # what other conversations can reuse
    refused = refused_sampling(model_fields, rules)
    temperature = None if "temperature" in refused else settings.temperature
    body: _Json = {
        "system": system or None,
        "inferenceConfig": {"maxTokens": max_tokens, "temperature": temperature},
        "outputConfig": output_config,
        "toolConfig": {"tools": tools or None, "toolChoice": _tool_choice(settings.tool_choice)},
    }
    extra = dict(settings.extra_body)
    for name in _MERGED_BY_FIELD:
        if isinstance(given := extra.get(name, {}), dict):
            extra[name] = merge_body(body[name], given) or None  # an empty one is refused
    if isinstance(extra.get(_MODEL_FIELDS, {}), dict):
        extra[_MODEL_FIELDS] = model_fields or None
    prepared = history.prepare(request.messages, settings.origin, re.compile(rules.valid_id))
    body["messages"] = _Writer(rules, has_tools=bool(extra["toolConfig"])).write(prepared)
    if ttl:
        if rules.caches_tools and (index := out_of_reach(body["messages"])) is not None:
            _mark_end(body["messages"][: index + 1], ttl, rules)
        _mark_end(body["messages"], ttl, rules)
    return json.dumps(merge_body(body, extra))


def _cache_point(ttl: str) -> _Json:
    # Some models take no `ttl` at all, and five minutes is the default.
    return {"cachePoint": {"type": "default", **({} if ttl == "5m" else {"ttl": ttl})}}


def _mark_end(messages: list[_Json], ttl: str, rules: Rules) -> None:
    blocks = next(  # the first message always fits
        blocks
        for blocks in (each["content"] for each in reversed(messages) if each["role"] == "user")
        if rules.caches_tools or "toolResult" not in blocks[0]
    )
    end = len(blocks)
    while "document" in blocks[end - 1]:  # a cache point after one is refused
        end -= 1
    blocks.insert(end, _cache_point(ttl))


def _tool(tool: ToolSpec) -> _Json:
    description = {"description": tool.description} if tool.description else {}
    schema = {"json": {"type": "object", **tool.schema}}
    return {"toolSpec": {"name": tool.name, **description, "inputSchema": schema}}


def _tool_choice(choice: str | None) -> _Json | None:
    if choice in (None, "auto", "none"):  # "auto" is the default, and some models refuse the field
        return None
    return {"any": {}} if choice == "required" else {"tool": {"name": choice}}


def _model_fields(settings: Settings, rules: Rules, max_tokens: int) -> _Json:
    """What Converse passes on to the model, with the user's own."""
    given = settings.extra_body.get(_MODEL_FIELDS)
    given = given if isinstance(given, dict) else {}
    fields = merge_body(_reasoning(settings, rules, max_tokens), given)
    thinking = fields.get("thinking", given.get("thinking", {"type": "adaptive"}))
    # AWS's guide: claude-messages-thinking-block-binding.
    if rules.binds_thinking and (bound := forgiving(thinking)) is not thinking:
        fields["thinking"] = bound
        betas = fields.get("anthropic_beta", [])
        if isinstance(betas, list) and BINDING_BETA not in betas:
            fields["anthropic_beta"] = [*betas, BINDING_BETA]
    return fields


def _reasoning(settings: Settings, rules: Rules, max_tokens: int) -> _Json:
    if settings.reasoning_effort is None or not rules.takes_effort:
        return {}
    maker = maker_of(settings.model)
    if maker == "anthropic":
        # Not `outputConfig.effort`. AWS's guide: claude-messages-adaptive-thinking.
        thinking, config = thinking_for(settings, rules, max_tokens)
        return {"thinking": thinking, "output_config": config or None}
    effort = rules.efforts.get(settings.reasoning_effort, settings.reasoning_effort)
    if maker == "amazon":
        enabled = {"type": "enabled", "maxReasoningEffort": effort}
        return {} if effort == "none" else {"reasoningConfig": enabled}
    if rules.nests_effort:
        return {"reasoning": {"effort": effort}}
    return {"reasoning_config" if maker == "qwen" else "reasoning_effort": effort}


_FORMATS = {**BEDROCK_DOCUMENTS, **{each: each.removeprefix("image/") for each in WEB_IMAGES}}


class _Writer:
    """Gathers all of the user's side between two replies, since its results must come first.

    Converse refuses calls and results in a request that offers no tools, so they are then told in
    words. A stand-in tool would do too, but the model could call it.
    """

    def __init__(self, rules: Rules, has_tools: bool) -> None:
        self._said: list[_Json] = []
        self._results: list[_Json] = []
        self._messages: list[_Json] = []
        self._document_names: set[str] = set()
        self._rules = rules
        self._has_tools = has_tools

    def write(self, history: Iterable[Message]) -> list[_Json]:
        """Messages whose roles alternate, from a user's to a user's."""
        for message in history:
            if isinstance(message, AssistantMessage):
                self._add_reply(message)
            elif isinstance(message, ToolResultMessage):
                self._add_result(message)
            else:
                self._said += map(self._block, message.content)
        if not (self._said or self._results):  # a reply at the end would be taken as a prefill
            self._said.append({"text": "Continue."})
        self._end_users_side()
        return self._messages

    def _add_reply(self, message: AssistantMessage) -> None:
        if blocks := _reply(message) if self._has_tools else _reply_in_words(message):
            self._end_users_side()
            if not self._messages:
                add_blocks(self._messages, "user", [{"text": "(start of the conversation)"}])
            add_blocks(self._messages, "assistant", blocks)

    def _add_result(self, result: ToolResultMessage) -> None:
        blocks = [self._block(part) for part in result.content]
        label = f"{result.name} (call {result.call_id})"
        if not self._has_tools:
            outcome = "Result of" if result.status == "ok" else "Error from"
            self._said += [{"text": f"[{outcome} {label}]"}, *blocks]
            return
        inside = [each for each in blocks if _is_of(each, self._rules.inside_results)]
        if outside := [each for each in blocks if not _is_of(each, self._rules.inside_results)]:
            inside.append({"text": "(Its attachments follow.)"})
            self._said += [{"text": f"[Attached to the result of {label}]"}, *outside]
        sent: _Json = {"toolUseId": result.call_id, "content": inside}
        if result.status != "ok" and self._rules.takes_status:
            sent["status"] = "error"
        elif result.status != "ok":
            inside[0] = {"text": f"Error: {inside[0]['text']}"}
        self._results.append({"toolResult": sent})

    def _block(self, content: Content) -> _Json:
        if isinstance(part := media.text_or_media(content), str):
            return {"text": part}
        name = next(name for each, name in _FORMATS.items() if part.media_type.startswith(each))
        fields = {"format": name, "source": {"bytes": media.base64_json(part)}}
        if part.media_type.startswith("image/"):
            return {"image": fields}
        return {"document": {"name": self._document_name(media.file_name(part)), **fields}}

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
        results, said, self._results, self._said = self._results, self._said, [], []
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
