"""What a model's tokens cost."""

import functools
import math
from collections.abc import Callable
from typing import Any

import attrs

from .._values.checks import is_number, require
from .._values.errors import ConfigError
from .._values.usage import Usage

# genai-prices' names for the providers that we call otherwise.
_PROVIDER_IDS = {
    "bedrock": "aws",
    "openai-chat": "openai",
    "gemini": "google",
    "vertex": "google",
    "xai": "x-ai",
}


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


def _cost_at(price: Price, usage: Usage) -> float:
    read, written = usage.cache_read_tokens, usage.cache_write_tokens
    return (
        max(0, usage.input_tokens - read - written) * price.input
        + read * (price.input if price.cache_read is None else price.cache_read)
        + written * (price.input if price.cache_write is None else price.cache_write)
        + usage.output_tokens * price.output
    ) / 1e6


def own_pricing(model: object) -> Callable[[Usage], float] | None:
    """What one request to the model costs, by its `price`, if it has one."""
    price = getattr(model, "price", None)
    # A user's own model may have an attribute of that name that means something else.
    return functools.partial(_cost_at, price) if isinstance(price, Price) else None


@functools.lru_cache(maxsize=256)
def listed_pricing(provider: str | None, name: str) -> Callable[[Usage], float]:
    """The same from genai-prices' offline list. An unknown price raises, and is never zero."""
    remedy = "Pass price=Price(input=..., output=...) to the model's class or to make_model"
    try:
        import genai_prices
    except ImportError:
        raise ConfigError(
            f"Limits(max_cost=) needs the price of model {name!r}.",
            code="unknown_price",
            next_action=f"{remedy}. Or, for a hosted model, "
            "pip install 'path/to/agentloop[prices]' to look it up.",
        ) from None

    # Vertex AI also takes a model's name as the end of a resource's.
    listed = name.rpartition("/")[2] if provider == "vertex" else name

    def cost(usage: Usage) -> float:
        cached = usage.cache_read_tokens + usage.cache_write_tokens
        counts = genai_prices.Usage(
            input_tokens=max(usage.input_tokens, cached),
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
        )
        provider_id = provider and _PROVIDER_IDS.get(provider, provider)
        return float(genai_prices.calc_price(counts, listed, provider_id=provider_id).total_price)

    try:
        if cost(Usage(input_tokens=1, output_tokens=1)) > 0:  # a listed model may have no prices
            return cost
    except LookupError:
        pass
    raise ConfigError(
        f"Limits(max_cost=) needs the price of model {name!r}, which genai-prices does not list.",
        code="unknown_price",
        next_action=f"{remedy}, with zeros if it is free.",
    )
