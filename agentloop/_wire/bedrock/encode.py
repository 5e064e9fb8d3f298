"""A `Request` as a ConverseStream body."""

import functools
import re
from collections.abc import Iterable
from typing import Any

import attrs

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
from ..anthropic.encode import thinking_for
from ..anthropic.rules import MAX_TOKENS, TOOL_SCHEMAS, generation_of, reduce_schema
from ..anthropic.rules import rules_for as claude_rules_for
from ..format import Settings, add_blocks, merge_body
from ..history_cache import HistoryCache
from ..media_rules import BEDROCK_DOCUMENTS, WEB_IMAGES
from ..request import Request, ToolSpec, instructions_with_schema
from ..schemas import COMBINATORS, SchemaRules

_Json = dict[str, Any]

VALID_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")  # Converse also takes "." and ":", but Claude not
NOVA_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}
_PLAIN_SCHEMAS = SchemaRules(
    refused_at_root=COMBINATORS | {"$ref"}, needs_items=True, needs_properties=True
)
_GEOGRAPHY = re.compile(r"^(?:[a-z]{2}|us-gov|apac|global)\.")


@attrs.frozen(kw_only=True)
class ModelRules:
    """What differs from model to model. The defaults suit any, such as one known only by an ARN.

    Attributes:
        inside_results: The kinds of block that a tool result may hold.
        beside_results: The kinds of block that may share a message with tool results.
        takes_status: A tool result can be marked as an error.
        takes_format: It can be given an output schema.
        caches_tools: A cache point may follow the tools.
        max_tokens: The limit on a reply to send, if the user gives none.
    """

    inside_results: tuple[str, ...] = ("text",)
    beside_results: tuple[str, ...] = ()
    takes_status: bool = False
    takes_format: bool = False
    caches_tools: bool = False
    max_tokens: int | None = None
    tool_schemas: SchemaRules = _PLAIN_SCHEMAS


_NOVA = ModelRules(
    inside_results=("text", "image"),
    beside_results=("text", "image", "document"),
    takes_status=True,
)
_CLAUDE = ModelRules(
    inside_results=("text", "image", "document"),
    beside_results=("text", "image"),
    takes_status=True,
    caches_tools=True,
    tool_schemas=TOOL_SCHEMAS,
)


def maker_of(model: str) -> str:
    """Such as "anthropic", from a model's id or ARN. An ARN that hides it gives its own end."""
    if "claude" in model:
        return "anthropic"
    return _GEOGRAPHY.sub("", model.rpartition("/")[2]).partition(".")[0]


@functools.lru_cache(maxsize=256)
def rules_for(model: str) -> ModelRules:
    if maker_of(model) != "anthropic":
        return _NOVA if "nova" in model else ModelRules()
    generation = generation_of(model)
    return attrs.evolve(
        _CLAUDE,
        takes_format=(4, 5) <= generation <= (4, 6),
        max_tokens=MAX_TOKENS if generation >= (3, 7) else None,
    )


_MERGED_BY_FIELD = ("inferenceConfig", "outputConfig", "toolConfig", "additionalModelRequestFields")


def encode(request: Request, settings: Settings, history: HistoryCache) -> bytes:
    """The JSON body of a request. The model's name goes in the URL."""
    rules = rules_for(settings.model)
    max_tokens = settings.max_tokens or rules.max_tokens
    model_fields, output_config = _reasoning(settings, max_tokens or MAX_TOKENS)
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
    if (ttl := settings.cache_ttl) and (system or (tools and rules.caches_tools)):
        (system or tools).append(_cache_point(ttl))  # what other conversations can reuse
    body: _Json = {
        "system": system or None,
        "inferenceConfig": {"maxTokens": max_tokens, "temperature": settings.temperature},
        "outputConfig": output_config,
        "toolConfig": {"tools": tools or None, "toolChoice": _tool_choice(settings.tool_choice)},
        "additionalModelRequestFields": model_fields,
    }
    extra = dict(settings.extra_body)
    for name in _MERGED_BY_FIELD:
        if isinstance(given := extra.get(name, {}), dict):
            extra[name] = merge_body(body[name], given) or None  # an empty one is refused
    prepared = history.prepare(request.messages, settings.origin, VALID_ID)
    body["messages"] = _encode_history(prepared, rules, has_tools=bool(extra["toolConfig"]))
    if ttl:
        _mark_end(body["messages"][-1]["content"], ttl)
    return json.dumps(merge_body(body, extra))


def _cache_point(ttl: str) -> _Json:
    # Some models take no `ttl` at all, and five minutes is the default.
    return {"cachePoint": {"type": "default", **({} if ttl == "5m" else {"ttl": ttl})}}


def _mark_end(blocks: list[_Json], ttl: str) -> None:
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


def _reasoning(settings: Settings, max_tokens: int) -> tuple[_Json, _Json]:
    """The effort as the model's own fields, and what it adds to `outputConfig`."""
    model, effort = settings.model, settings.reasoning_effort
    if effort is None:
        return {}, {}
    maker = maker_of(model)
    if maker == "anthropic":
        thinking, config = thinking_for(settings, claude_rules_for(model, ""), max_tokens)
        return {"thinking": thinking}, config
    if maker == "amazon":
        enabled = {"type": "enabled", "maxReasoningEffort": NOVA_EFFORTS.get(effort, effort)}
        return {"reasoningConfig": None if effort == "none" else enabled}, {}
    if maker in ("openai", "xai") and "gpt-oss" not in model:
        return {"reasoning": {"effort": effort}}, {}
    return {"reasoning_config" if maker == "qwen" else "reasoning_effort": effort}, {}


_FORMATS = {**BEDROCK_DOCUMENTS, **{each: each.removeprefix("image/") for each in WEB_IMAGES}}


def _encode_history(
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

    def block(self, content: Content) -> _Json:
        if isinstance(part := media.text_or_media(content), str):
            return {"text": part}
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
