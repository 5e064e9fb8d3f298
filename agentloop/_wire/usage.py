"""What each format says that a request used, with all else that sets its cost.

A `Bill`'s units and context have the names that genai-prices gives them.
"""

from collections import Counter
from typing import Any

import attrs

from .._values import json
from .._values.usage import Bill, Usage
from .format import token_count
from .reply import ReplyBuffer
from .sources import objects_in
from .sse import EventData

_USUAL = (None, "", "auto", "default", "standard", "on_demand", "global", "not_available")


def _at(value: Any, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _bill(units: dict[str, int], passes: tuple[Usage, ...] = (), **context: Any) -> Bill | None:
    if not (passes or any(units.values()) or any(context.values())):
        return None
    units = {name: count for name, count in units.items() if count}
    context = {
        name: value.lower()
        for name, value in context.items()
        if isinstance(value, str) and value.lower() not in _USUAL
    }
    return Bill(units, context, passes) if units or context or passes else None


def _dollars(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value < 2**53 else None


def _charged(usage: dict[str, Any]) -> float | None:
    """The provider's own figure.

    docs.x.ai/developers/cost-tracking; openrouter.ai/docs/use-cases/usage-accounting, and its SDKs'
    types for `is_byok`; copies of Perplexity's schema and of DeepInfra's quickstart.
    """
    if (ticks := _dollars(usage.get("cost_in_usd_ticks"))) is not None:  # xAI
        return ticks / 1e10
    cost = _dollars(usage.get("cost"))  # OpenRouter
    if cost is None:  # Perplexity, and DeepInfra
        return _dollars(_at(usage, "cost", "total_cost") or usage.get("estimated_cost"))
    if usage.get("is_byok"):  # then `cost` is only OpenRouter's fee, and the key's owner bills too
        upstream = _dollars(_at(usage, "cost_details", "upstream_inference_cost"))
        return None if upstream is None else cost + upstream
    return cost


def _openai_usage(
    usage: dict[str, Any], sent: str, received: str, tier: Any, fees: dict[str, int]
) -> Usage:
    inputs, outputs = usage.get(f"{sent}_details"), usage.get(f"{received}_details")
    prompt, output = token_count(usage, sent), token_count(usage, received)
    audio = token_count(inputs, "audio_tokens")
    if prompt and (rest := token_count(usage, "total_tokens") - prompt - output) > 0:
        if rest == audio:  # Mistral counts audio in the total but not in the prompt
            prompt += rest
        else:  # xAI and Gemini do so with reasoning
            output += rest
    units = {
        "input_audio_tokens": audio,
        "output_audio_tokens": token_count(outputs, "audio_tokens"),
        "output_image_tokens": token_count(outputs, "image_tokens"),
    }
    return Usage(
        input_tokens=prompt,
        output_tokens=output,
        cache_read_tokens=token_count(inputs, "cached_tokens")
        or token_count(usage, "prompt_cache_hit_tokens")
        or token_count(usage, "cached_tokens"),
        cache_write_tokens=token_count(inputs, "cache_write_tokens"),
        reasoning_tokens=token_count(outputs, "reasoning_tokens")
        or token_count(usage, "reasoning_tokens"),
        cost=_charged(usage),
        bill=_bill(units | fees, service_tier=tier),
    )


def read_chat_usage(reply: ReplyBuffer, usage: Any, chunk: EventData) -> None:
    if token_count(usage, "prompt_tokens") or token_count(usage, "completion_tokens"):
        # Every chunk names the tier, so it is read only from one that has usage.
        tier = json.loads(chunk).get("service_tier") if chunk.find(b'"service_tier"') > 0 else None
        tier = tier or usage.get("service_tier")
        reply.usage = _openai_usage(usage, "prompt_tokens", "completion_tokens", tier, {})


_FEES = {
    "web_search_call": "web_searches",
    "file_search_call": "storage_searches",
    "code_interpreter_call": "code_executions",
    "shell_call_output": "code_executions",  # only a hosted shell's is in a reply; unconfirmed
    "image_generation_call": "image_generations",
}


def read_responses_usage(reply: ReplyBuffer, response: dict[str, Any]) -> None:
    usage: Any = response.get("usage")
    if not (token_count(usage, "input_tokens") or token_count(usage, "output_tokens")):
        return
    fees = Counter(
        fee
        for item in objects_in(response.get("output"))
        if (fee := _FEES.get(str(item.get("type"))))
        and _at(item, "action", "type") in (None, "search")  # unconfirmed: the others are free
    )
    tier = response.get("service_tier")
    reply.usage = _openai_usage(usage, "input_tokens", "output_tokens", tier, fees)


_ANTHROPIC_COUNTS = (
    "input_tokens",
    "output_tokens",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
    "thinking_tokens",
)
_ANTHROPIC_CONTEXT = ("service_tier", "speed", "inference_geo")
_ANTHROPIC_FIELDS = (
    *_ANTHROPIC_CONTEXT,
    "cache_creation",
    "server_tool_use",
    "output_tokens_details",
    "iterations",
    "cost",
    "cost_details",
    "is_byok",
)


def _anthropic_usage(usage: dict[str, Any], passes: tuple[Usage, ...] = ()) -> Usage:
    read = token_count(usage, "cache_read_input_tokens")
    written = token_count(usage, "cache_creation_input_tokens")
    for_an_hour = token_count(usage.get("cache_creation"), "ephemeral_1h_input_tokens")
    units = {
        "cache_write_1h_tokens": for_an_hour,
        "web_searches": token_count(usage.get("server_tool_use"), "web_search_requests"),
        "code_executions": token_count(usage.get("server_tool_use"), "code_execution_requests"),
    }
    context = {name: usage.get(name) for name in _ANTHROPIC_CONTEXT}
    for each in objects_in(usage.get("iterations")):
        if each.get("type") == "fallback_message":  # no list says what the declined try costs
            usage, context["route"] = usage | {"model": each.get("model")}, "fallback"
    own = Usage(
        input_tokens=token_count(usage, "input_tokens") + read + written,
        output_tokens=token_count(usage, "output_tokens"),
        cache_read_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=token_count(usage.get("output_tokens_details"), "thinking_tokens")
        or token_count(usage, "thinking_tokens"),
    )
    bill = _bill(units, passes, model=usage.get("model"), **context)
    return attrs.evolve(sum(passes, own), cost=_charged(usage), bill=bill)


def read_anthropic_usage(reply: ReplyBuffer, usage: Any, so_far: dict[str, Any]) -> None:
    if not isinstance(usage, dict):
        return
    # Each is a running total, and may be left out.
    so_far |= {name: usage[name] for name in _ANTHROPIC_FIELDS if usage.get(name)}
    so_far |= {name: count for name in _ANTHROPIC_COUNTS if (count := token_count(usage, name))}
    # The SDK's `BetaUsage.iterations`: these two kinds are not in the top-level counts.
    passes = tuple(
        _anthropic_usage(each)
        for each in objects_in(so_far.get("iterations"))
        if each.get("type") in ("compaction", "advisor_message")
    )
    reply.usage = _anthropic_usage(so_far, passes)


def read_bedrock_usage(reply: ReplyBuffer, metadata: dict[str, Any]) -> None:
    if not (usage := metadata.get("usage")):
        return
    read = token_count(usage, "cacheReadInputTokens")
    written = token_count(usage, "cacheWriteInputTokens")
    writes = objects_in(_at(usage, "cacheDetails"))
    for_an_hour = sum(token_count(w, "inputTokens") for w in writes if w.get("ttl") == "1h")
    reply.usage = Usage(
        input_tokens=token_count(usage, "inputTokens") + read + written,
        output_tokens=token_count(usage, "outputTokens"),
        cache_read_tokens=read,
        cache_write_tokens=written,
        bill=_bill(
            {"cache_write_1h_tokens": for_an_hour},
            service_tier=_at(metadata, "serviceTier", "type"),
            speed=_at(metadata, "performanceConfig", "latency"),
        ),
    )


_GEMINI_COUNTS = (
    "promptTokenCount",
    "toolUsePromptTokenCount",
    "candidatesTokenCount",
    "thoughtsTokenCount",
    "cachedContentTokenCount",
)
_GEMINI_DETAILS = {
    "promptTokensDetails": "input_{}_tokens",
    "toolUsePromptTokensDetails": "input_{}_tokens",
    "cacheTokensDetails": "cache_{}_read_tokens",
    "candidatesTokensDetails": "output_{}_tokens",
}
_MODALITIES = {"AUDIO": "audio", "IMAGE": "image", "DOCUMENT": "image", "VIDEO": "video"}


class GeminiUsage:
    """Gathers a reply's running totals, any of which a chunk may leave out."""

    def __init__(self) -> None:
        self._so_far: dict[str, Any] = {}
        self._fees: dict[str, int] = {}
        self._queries: set[int] = set()

    def read_grounding(self, grounding: Any) -> None:
        if isinstance(queries := _at(grounding, "webSearchQueries"), list) and any(queries):
            # Hashes, so that a long stream of them holds little.
            self._queries.update(hash(str(query)) for query in queries if query)
            self._fees["web_searches"] = len(self._queries)
        if any("maps" in each for each in objects_in(_at(grounding, "groundingChunks"))):
            self._fees["maps_searches"] = 1
        if _at(grounding, "imageSearchQueries") or _at(grounding, "retrievalQueries"):
            self._fees["other_fees"] = 1

    def read(self, usage: Any) -> Usage | None:
        """The usage so far, if there is any."""
        if isinstance(usage, dict):
            given = {name: token_count(usage, name) for name in _GEMINI_COUNTS}
            total = token_count(usage, "totalTokenCount")
            if 0 < given["promptTokenCount"] < sum(given.values()) == total:
                self._so_far |= given  # it adds up, so what it omits is zero
            given |= {
                name: usage.get(name, 0)
                for name in (*_GEMINI_DETAILS, "serviceTier", "trafficType")
            }
            self._so_far |= {name: value for name, value in given.items() if value}
        counts = [self._so_far.get(name, 0) for name in _GEMINI_COUNTS]
        if not any(counts):
            return None
        units = Counter(self._fees)
        for field, unit in _GEMINI_DETAILS.items():
            for each in objects_in(self._so_far.get(field)):
                if modality := _MODALITIES.get(str(each.get("modality"))):
                    units[unit.format(modality)] += token_count(each, "tokenCount")
        tier = self._so_far.get("serviceTier") or self._so_far.get("trafficType", "")
        prompt, tool_prompt, output, thoughts, cached = counts
        return Usage(
            input_tokens=prompt + tool_prompt,
            output_tokens=output + thoughts,
            cache_read_tokens=cached,
            reasoning_tokens=thoughts,
            bill=_bill(units, service_tier=str(tier).removeprefix("ON_DEMAND_")),
        )
