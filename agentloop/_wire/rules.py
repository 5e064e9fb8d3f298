"""What a model takes: one table, by API, host and model family, with each rule's source.

No rule was tried on a live service. One that is "unconfirmed" was not found in a source either.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any, Literal

import attrs


@attrs.frozen(kw_only=True)
class Rules:
    """The defaults suit a model and a server that we know nothing of."""

    # Reasoning
    efforts: Mapping[str, str] = {}  # the nearest effort to each that it lacks
    takes_effort: bool = True
    takes_budget: bool = False  # thinking takes a number of tokens instead of an effort
    # A host's models of one lineage take each other's reasoning and blocks. With none, a model gets
    # only its own: others refuse even the field (vercel/ai#8056).
    lineage: str = ""
    forces_while_thinking: bool = True  # if not, a forced call turns thinking off
    # Output schemas
    response_format: Literal["json_schema", "json_object"] | None = "json_schema"  # when streaming
    # Servers of open models, such as vLLM, apply a format from the first token, so no tool is ever
    # called (users' reports).
    format_beside_tools: bool = False
    shows_schema: bool = False  # others only constrain the model, or do nothing

    # Chat Completions
    valid_id: str = ".+"  # of a call
    max_tokens_field: str = "max_tokens"
    takes_stream_options: bool = True
    nests_effort: bool = False  # it goes in `reasoning`
    thinking_off_fields: Mapping[str, Any] = {}  # what stands for the effort "none"
    tools_need_no_effort: bool = False  # it refuses tools unless the effort is "none"
    reply_fields: Mapping[str, Any] = {}  # what every reply must have, whoever wrote it
    signs_calls: bool = False  # a reply's first call must have Gemini's signature
    takes_user_after_tool: bool = True  # if not, a reply must come between them
    files: Literal["file", "document_url"] = "file"

    # Responses
    prefers_responses: bool = False  # "provider:name" picks this API
    ties_reasoning: bool = False  # to the next item by id, and refuses either one alone
    can_encrypt: bool = True  # it may be asked for encrypted reasoning
    wants_calls_last: bool = False  # nothing may come between calls and their results

    # Gemini
    budgets: Mapping[str, int] = {}  # for each effort
    media_in_results: bool = True
    mixes_tools: bool = True  # its own tools may go beside functions, given a flag

    # Claude
    thinking_off: str | None = "disabled"  # the type that does so; `None` if it always thinks
    samples: Literal["always", "unless_thinking", "never"] = "always"  # takes temperature and such
    binds_thinking: bool = False  # it refuses its thinking once anything before that has changed

    # Bedrock
    inside_results: tuple[str, ...] = ("text",)  # the kinds of block that a result may hold
    beside_results: tuple[str, ...] = ()  # the kinds that may share a message with results
    takes_status: bool = False  # a result can be marked as an error
    takes_format: bool = False  # it can be given an output schema
    caches_tools: bool = False  # a cache point may follow the tools, or a result
    cache_ttls: Mapping[str, str | None] = {}  # what stands for each that it lacks
    streams_tools: bool = True
    max_tokens: int | None = None  # the limit to send, if the user gives none


_VERSION = re.compile(r"(?:claude|gemini|gpt)-(?:[a-z]+-){0,2}(\d{1,2})(?:[-.](\d{1,2})\b)?\b")
_NEWEST = (99, 0)


class _Row:
    """`rules` hold where all else fits.

    `api` and `host` are names with spaces between, and `model` is searched for in the model's
    name. `since` and `before` bound the version in that name; an alias with none is the newest.
    """

    def __init__(
        self,
        model: str = "",
        *,
        api: str = "",
        host: str = "",
        since: tuple[int, int] = (0, 0),
        before: tuple[int, int] = (100, 0),
        **rules: object,
    ) -> None:
        self.model, self.apis, self.hosts = model, api.split(), host.split()
        self.since, self.before, self.rules = since, before, rules

    def fits(self, api: str, host: str, model: str, version: tuple[int, int]) -> bool:
        return (
            api in (self.apis or [api])
            and host in (self.hosts or [host])
            and self.since <= version < self.before
            and re.search(self.model, model) is not None
        )


_THREE_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}
_FROM_LOW = {"none": "low", "minimal": "low"}
_TO_XHIGH = {"minimal": "low", "max": "xhigh"}
_ONLY_HIGH = dict.fromkeys(("minimal", "low", "medium", "xhigh", "max"), "high")
_NO_CACHE = {"5m": None, "1h": None}
_LEVELS = {"none": "minimal", "xhigh": "high", "max": "high"}
_BUDGETS = {"none": 0, "minimal": 512, "low": 1024, "medium": 8192}
_BUDGETS |= dict.fromkeys(("high", "xhigh", "max"), 24576)
_OPENAIS = r"(^|[/:])((chat)?gpt-\d|o\d\b)"
_MISTRALS = "(mi|mini|magi|code|dev)stral|(mi|pi|vo)xtral"
# Azure's deployments have any name, so one is OpenAI's unless it is named for another's model.
_OTHERS = f"claude|deepseek|gpt-oss|kimi|llama|minimax|qwen|{_MISTRALS}"
_OTHERS += "|(?<![a-z])((cohere|glm|grok|phi)(?![a-z])|mai-)"  # not as part of a word
_NOT_OTHERS = f"^(?!.*({_OTHERS}))"
_IN_RESPONSES = r"^(?!.*audio).*(gpt-(4o|4[.-]?1(?!\d)|[5-9])|\bo[34]\b)"
_PRO = r"-pro\b[^/]*$"  # not in the path before a name
_OPENAI_APIS = "chat responses"

# Every row that fits applies, and a later one overrides an earlier one.
_TABLE = (
    # --- OpenAI's models. The `openai` SDK's types, and recordings.
    _Row(f"{_OPENAIS}|(^|[/:])grok-", api=_OPENAI_APIS, format_beside_tools=True),
    # The API itself omits another family's reasoning: its reasoning guide, at second hand.
    _Row(_OPENAIS, lineage="openai"),
    *(
        _Row(
            model,
            host=host,
            api=_OPENAI_APIS,
            max_tokens_field="max_completion_tokens",
            format_beside_tools=True,
            shows_schema=True,
            ties_reasoning=True,
        )
        for host, model in (("openai", ""), ("azure", _NOT_OTHERS))
    ),
    _Row(host="openai azure", valid_id=".{1,40}"),
    _Row(r"^(ft:)?(chat)?gpt-[34]", api="responses", can_encrypt=False, lineage="gpt-4"),
    # learn.microsoft.com/azure/foundry/openai/how-to/reasoning; community.openai.com/t/1386454
    _Row(r"gpt-(5[.-]?[6-9]|[6-9])(?!\d)", host="openai azure", tools_need_no_effort=True),
    # --- Azure. Only Responses takes a PDF (openai/openai-python#2826), and only Chat takes audio.
    _Row(_IN_RESPONSES, host="azure", prefers_responses=True),
    # earendil-works/pi#6228. They know only `max_tokens`: pydantic/pydantic-ai#6593.
    _Row(_OTHERS, host="azure", can_encrypt=False),
    # --- DeepSeek. api-docs.deepseek.com/guides/thinking_mode; no forced call while thinking:
    # deepseek-ai/DeepSeek-V3#1376. JSON mode: a copy of its guide. Lineage: unconfirmed.
    _Row(host="deepseek", api=_OPENAI_APIS, forces_while_thinking=False, wants_calls_last=True),
    _Row(host="deepseek", lineage="deepseek"),
    _Row(
        host="deepseek",
        api="chat",
        response_format="json_object",
        format_beside_tools=False,
        thinking_off_fields={"thinking": {"type": "disabled"}},
        reply_fields={"reasoning_content": ""},
    ),
    # --- Groq. console.groq.com/docs/openai and /docs/structured-outputs; the `groq` SDK's types.
    _Row(host="groq", response_format=None, can_encrypt=False, efforts=_THREE_EFFORTS),
    _Row("gpt-oss", host="groq", efforts=_THREE_EFFORTS | _FROM_LOW),
    _Row("qwen3-", host="groq", efforts=dict.fromkeys((*_ONLY_HIGH, "high"), "default")),
    # --- Mistral. Ids and the order of roles: the request validator in `mistral-common`, which its
    # models have anywhere. Fields and documents: the `mistralai` SDK's types.
    *(
        _Row(
            model,
            host=host,
            api="chat",
            valid_id="[A-Za-z0-9]{9}",
            format_beside_tools=False,
            takes_user_after_tool=False,
        )
        for host, model in (("mistral", ""), ("", _MISTRALS))
    ),
    _Row(host="mistral", files="document_url", takes_stream_options=False),
    _Row(_MISTRALS, host="azure", takes_stream_options=False),
    # Only "none" and "high", and only some models: docs.mistral.ai/capabilities/reasoning,
    # vercel/ai#13688 and anomalyco/models.dev#1986.
    _Row(host="mistral", efforts=_ONLY_HIGH),
    _Row(
        r"(mini|magi|code|dev)stral|xtral|nemo|large-(latest|2[45])|-2(40|41|50)\d",
        host="mistral",
        takes_effort=False,
    ),
    # --- Ollama. docs.ollama.com/api/openai-compatibility; ollama/ollama#14821.
    _Row(host="ollama", format_beside_tools=False, efforts=_THREE_EFFORTS),
    # --- OpenRouter. openrouter.ai/docs/client-sdks/typescript/models/chatrequesteffort.md
    _Row(host="openrouter", nests_effort=True),
    # --- xAI. Efforts: the `xai-sdk` types. A format beside tools: recordings.
    _Row(
        host="xai",
        api=_OPENAI_APIS,
        format_beside_tools=True,
        efforts={"minimal": "low", "max": "xhigh"},
    ),
    # --- Gemini. The `google-genai` SDK's types; ai.google.dev/gemini-api/docs/tool-combination.
    # Budgets: a copy of /thinking. Each model's levels, and the lineage, are unconfirmed.
    _Row(host="google", api="chat", format_beside_tools=False, signs_calls=True),
    _Row("gemini", since=(3, 0), lineage="gemini"),
    _Row(api="gemini", format_beside_tools=True, signs_calls=True, efforts=_LEVELS),
    _Row("^(?!.*-lite)", api="gemini", since=(3, 7), efforts=_LEVELS | _FROM_LOW),
    _Row(_PRO, api="gemini", efforts=_LEVELS | _FROM_LOW),
    _Row(_PRO, api="gemini", before=(3, 1), efforts=_LEVELS | _FROM_LOW | {"medium": "high"}),
    _Row(
        api="gemini",
        before=(3, 0),
        takes_budget=True,
        budgets=_BUDGETS,
        format_beside_tools=False,
        signs_calls=False,
        media_in_results=False,
        mixes_tools=False,
    ),
    _Row(_PRO, api="gemini", budgets=_BUDGETS | {"none": 128, "xhigh": 32768, "max": 32768}),
    # --- Claude. Under platform.claude.com/docs/en: build-with-claude/effort and
    # /thinking-troubleshooting, and models/*/whats-new-*. Later models are assumed to follow these.
    _Row("claude", lineage="claude"),  # unconfirmed: the API drops what a model cannot read
    _Row(api="anthropic", efforts=_FROM_LOW),
    _Row(api="anthropic", host="anthropic", format_beside_tools=True),
    _Row("claude", api="anthropic bedrock", efforts=_FROM_LOW, format_beside_tools=True),
    _Row("claude", api="anthropic bedrock", before=(4, 6), takes_budget=True),
    _Row("claude", api="anthropic bedrock", before=(4, 7), efforts=_FROM_LOW | {"xhigh": "high"}),
    # build-with-claude/thinking, "Limits and feature compatibility"
    _Row("claude", samples="unless_thinking"),
    _Row("claude", since=(4, 7), before=_NEWEST, samples="never"),
    _Row("claude-(fable|mythos)", samples="never"),
    _Row(api="anthropic", forces_while_thinking=False),
    _Row("claude", api="bedrock", forces_while_thinking=False),  # unconfirmed there
    _Row("claude", api="anthropic", since=(4, 6), forces_while_thinking=True),
    # Off by default: Google's organization policy constraints/vertexai.allowedPartnerModelFeatures.
    _Row(api="anthropic", host="vertex", response_format=None),
    _Row("claude", since=(5, 5), before=_NEWEST, binds_thinking=True),
    _Row("claude-sonnet", since=(5, 5), before=_NEWEST, thinking_off="between_tools"),
    _Row("claude-opus", since=(5, 5), before=_NEWEST, thinking_off=None),
    _Row("claude-(fable|mythos)", before=_NEWEST, thinking_off=None),
    _Row("claude-(fable|mythos)", since=(5, 1), before=_NEWEST, binds_thinking=True),
    # --- Bedrock. botocore's model of the API, and Pydantic AI's findings on the live service
    # (pydantic_ai/providers/bedrock.py). Nova's efforts follow users' code.
    _Row(api="bedrock", valid_id="[A-Za-z0-9_-]{1,64}"),  # Claude refuses Converse's "." and ":"
    _Row(
        "nova",
        api="bedrock",
        inside_results=("text", "image"),
        beside_results=("text", "image", "document"),
        takes_status=True,
        efforts=_THREE_EFFORTS,
        cache_ttls={"1h": "5m"},
    ),
    _Row("nova-(micro|lite|pro)|llama|mistral-large-24|pixtral", api="bedrock", takes_effort=False),
    _Row(f"{_MISTRALS}|llama|deepseek|gpt-oss|qwen", api="bedrock", cache_ttls=_NO_CACHE),
    _Row("qwen", api="bedrock", efforts=_THREE_EFFORTS),
    _Row("gpt-oss", api="bedrock", efforts=_THREE_EFFORTS | _FROM_LOW),
    _Row(r"gpt-\d|grok", api="bedrock", nests_effort=True, samples="never", efforts=_TO_XHIGH),
    _Row(r"gpt-6-astra|gpt-6\.1-sol|grok", api="bedrock", efforts=_TO_XHIGH | _FROM_LOW),
    _Row(r"deepseek\.v3|glm", api="bedrock", efforts=_ONLY_HIGH),
    _Row(r"glm-5\.3", api="bedrock", efforts=_FROM_LOW),
    _Row(_MISTRALS, api="bedrock", valid_id="[A-Za-z0-9]{9}"),  # as the Vercel AI SDK finds
    # The API's error, as users report it. Other models are found by that refusal.
    _Row("llama[34]|mistral-large-24|pixtral-large", api="bedrock", streams_tools=False),
    _Row(
        "claude",
        api="bedrock",
        inside_results=("text", "image", "document"),
        beside_results=("text", "image"),
        takes_status=True,
        caches_tools=True,
    ),
    _Row("claude", api="bedrock", since=(4, 5), before=(4, 7), takes_format=True),
    _Row("claude", api="bedrock", since=(3, 7), before=_NEWEST, max_tokens=32_000),
)


@functools.lru_cache(maxsize=256)
def rules_for(api: str, host: str, model: str) -> Rules:
    """`api` is a format's folder, and `host` a vendor, or empty for an unknown server."""
    model = model.lower()
    found = _VERSION.search(model)
    version = (int(found[1]), int(found[2] or 0)) if found else _NEWEST
    rules: dict[str, Any] = {}
    for row in _TABLE:
        if row.fits(api, host, model, version):
            rules |= row.rules
    return Rules(**rules)
