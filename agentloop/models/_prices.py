"""What a model's tokens cost."""

import contextlib
import functools
import importlib.util
import math
import re
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import attrs

from .._values.checks import is_number, require
from .._values.errors import ConfigError
from .._values.usage import Bill, Usage
from ._endpoint import configured_url

# Gives one request's usage its cost, if that is known.
Pricing: TypeAlias = Callable[[Usage], Usage]

# genai-prices' names for the providers that we call otherwise.
_PROVIDER_IDS = {
    "bedrock": "aws",
    "openai-chat": "openai",
    "gemini": "google",
    "vertex": "google",
    "xai": "x-ai",
}
_UNLISTED = ("image_generations", "maps_searches", "other_fees")  # units that it has no name for
_OPENAI_FAMILY = (
    r"(?i)gpt|\b(o\d|ada\b)|babbage|codex|computer-use|curie|davinci"
    "|chat-latest|embedding|moderation|tts|whisper"
)


def _dollars(_: object, field: Any, value: Any) -> None:
    is_right = is_number(value) and 0 <= value < math.inf
    require(is_right, field.name, value, "US dollars for a million tokens, such as 2.5")


@attrs.frozen(kw_only=True)
class Price:
    """A model's price, in US dollars for a million tokens. A missing cache price is `input`."""

    input: float = attrs.field(validator=_dollars)
    output: float = attrs.field(validator=_dollars)
    cache_read: float | None = attrs.field(
        default=None, validator=attrs.validators.optional(_dollars)
    )
    cache_write: float | None = attrs.field(
        default=None, validator=attrs.validators.optional(_dollars)
    )


def require_price(price: object) -> None:
    wanted = "Price(input=..., output=...), from agentloop.models"
    require(isinstance(price, Price | None), "price", price, wanted)


def _with_cost(usage: Usage, cost: float, is_exact: bool) -> Usage:
    return attrs.evolve(usage, cost=cost, is_estimate=usage.is_estimate or not is_exact)


# What an image or a video costs to read is the rate for text, unless another is listed.
_AS_TEXT = {
    f"{form.format(kind)}_tokens"
    for form in ("input_{}", "cache_{}_read")
    for kind in ("image", "video")
}


def _at_price(price: Price, usage: Usage) -> Usage:
    read, written = usage.cache_read_tokens, usage.cache_write_tokens
    cost = (
        max(0, usage.input_tokens - read - written) * price.input
        + read * (price.input if price.cache_read is None else price.cache_read)
        + written * (price.input if price.cache_write is None else price.cache_write)
        + usage.output_tokens * price.output
    ) / 1e6
    bill = usage.bill
    is_exact = bill is None or not (
        bill.units.keys() - _AS_TEXT or any(each.bill for each in bill.passes)
    )
    return _with_cost(usage, cost, is_exact)


def own_pricing(model: object) -> Pricing | None:
    """By the model's `price`, if it has one."""
    price = getattr(model, "price", None)
    # A user's own model may have an attribute of that name that means something else.
    return functools.partial(_at_price, price) if isinstance(price, Price) else None


def listed_pricing(provider: str | None, model: Any, *, is_needed: bool) -> Pricing | None:
    """By genai-prices' offline list. If a price `is_needed`, an unknown one raises."""
    if is_needed:
        _require_listed(provider, model.name)
    elif provider is None or _is_self_hosted(provider, model) or not _start_loading():
        return None
    pricing = functools.partial(_at_listed_price, provider, model.name)
    # Vertex AI's pricing page: Claude costs more in a region. The list has the global rates.
    location = getattr(model, "_location", None)
    if location and "claude" in model.name and location() != "global":
        return lambda usage: attrs.evolve(pricing(usage), is_estimate=usage.total_tokens > 0)
    return pricing


def _is_self_hosted(provider: str, model: Any) -> bool:
    """Then the list need not be loaded. Any server is "openai" by default, so the name decides."""
    if provider not in ("openai", "openai-chat"):
        return provider == "ollama"
    is_elsewhere = bool(configured_url(provider, getattr(model, "base_url", None)))
    return is_elsewhere and not re.search(_OPENAI_FAMILY, model.name)


@functools.cache
def _start_loading() -> bool:
    """Whether there is a list. It takes 0.2 s to import, so that is done while a model thinks."""

    def load() -> None:
        with contextlib.suppress(ImportError, OSError):
            import genai_prices  # noqa: F401

    if importlib.util.find_spec("genai_prices") is None:
        return False
    loading = threading.Timer(0.1, load)  # the request goes out first
    loading.daemon = True
    loading.start()
    return True


def _require_listed(provider: str | None, name: str) -> None:
    remedy = "Pass price=Price(input=..., output=...) to the model's class or to make_model"
    try:
        import genai_prices  # noqa: F401
    except ImportError:
        raise ConfigError(
            f"Limits(max_cost=) needs the price of model {name!r}.",
            code="unknown_price",
            next_action=f"{remedy}. Or, for a hosted model, "
            "pip install 'path/to/agentloop[prices]' to look it up.",
        ) from None
    if _listing(provider, name) is None:
        raise ConfigError(
            f"Limits(max_cost=) needs the price of model {name!r}, "
            "which genai-prices does not list.",
            code="unknown_price",
            next_action=f"{remedy}, with zeros if it is free.",
        )


@functools.lru_cache(maxsize=256)
def _listing(provider: str | None, name: str) -> Any:
    """The list's `model` and `provider` for a name, or `None`."""
    if provider in ("gemini", "vertex"):  # which also take a name as the end of a resource's
        name = name.rpartition("/")[2]
    try:
        import genai_prices

        listing = genai_prices.calc_price(
            genai_prices.Usage(input_tokens=1, output_tokens=1),
            name,
            provider_id=provider and _PROVIDER_IDS.get(provider, provider),
        )
    except LookupError:
        return None
    return listing if listing.total_price > 0 else None  # a listed model may have no prices


_COUNTS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")


def _at_listed_price(provider: str | None, name: str, usage: Usage) -> Usage:
    try:
        listing = _listing(provider, name)
    except (ImportError, OSError):  # as with no file descriptor left; the next request tries again
        return usage
    # These two say what they charge, so a refused request must not leave a turn's sum unknown.
    if not usage.total_tokens and (listing is not None or provider in ("openrouter", "xai")):
        return _with_cost(usage, 0.0, True)
    if listing is None:
        return usage
    bill = usage.bill or Bill()
    cost, is_exact = 0.0, True
    counts = {name: getattr(usage, name) for name in _COUNTS}
    context = {key: value for key, value in bill.context.items() if key != "model"}
    for each in bill.passes:
        counts = {name: count - getattr(each, name) for name, count in counts.items()}
    parts = [(counts | {"output_reasoning_tokens": usage.reasoning_tokens}, bill)]
    parts += [({n: getattr(each, n) for n in _COUNTS}, each.bill or Bill()) for each in bill.passes]
    for tokens, part in parts:
        other = part.context.get("model")
        found = _listing(provider, other) if other else listing
        dollars, has_rates = _calculate(found or listing, tokens, part.units, context)
        cost, is_exact = cost + dollars, is_exact and has_rates and found is not None
    return _with_cost(usage, cost, is_exact)


def _calculate(
    listing: Any, tokens: dict[str, int], units: dict[str, int], context: dict[str, str]
) -> tuple[float, bool]:
    """The dollars, and whether the list has a rate for all that was used."""
    import genai_prices

    model, is_google = listing.model, listing.provider.id == "google"

    def calculate(counts: dict[str, int], context: dict[str, str]) -> Any:
        used = genai_prices.Usage(**counts)
        return model.calc_price(used, listing.provider, price_context=context)

    read = tokens["cache_read_tokens"]
    tokens["input_tokens"] = max(tokens["input_tokens"], read + tokens["cache_write_tokens"])
    reasoning = tokens.get("output_reasoning_tokens", 0)
    tokens["output_reasoning_tokens"] = min(reasoning, tokens["output_tokens"])
    counts = tokens | {name: count for name, count in units.items() if name not in _UNLISTED}
    for kind in ("audio", "image", "video"):
        if count := units.get(f"input_{kind}_tokens"):  # unless told, as little as can be is cached
            least = max(0, read + count - tokens["input_tokens"])
            counts.setdefault(f"cache_{kind}_read_tokens", least)
    if "web_searches" in units and model.id.startswith(("gemini-1", "gemini-2")):
        counts["web_searches"] = 1  # ai.google.dev/gemini-api/docs/pricing: by the prompt, until 3
    try:
        found = calculate(counts, context)
    except ValueError:  # the server's details do not add up
        fees = {name: count for name, count in counts.items() if not name.endswith("_tokens")}
        return float(calculate(tokens | fees, context).total_price), False
    rates = vars(found.model_price)
    has_rates = all(
        rates.get(name.replace("_tokens", "_mtok") if "_tokens" in name else f"{name}_kcount")
        or name in _AS_TEXT
        or (is_google and name in ("input_audio_tokens", "cache_audio_read_tokens"))
        for name in units
    ) and all(  # the list falls back to the usual rates for a tier that it lacks
        calculate(counts, {key: value}).model_price != calculate(counts, {}).model_price
        for key, value in context.items()
    )
    # OpenAI's search models charge a fee that neither their usage nor the list has.
    return float(found.total_price), has_rates and "-search-" not in model.id
