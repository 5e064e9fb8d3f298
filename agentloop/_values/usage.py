"""Token counts, and what they cost."""

from collections.abc import Callable, Mapping

import attrs


@attrs.frozen
class Bill:
    """What sets one request's cost, besides its token counts.

    Attributes:
        units: Hosted tools' calls, and those of the tokens that may have a rate of their own.
        context: The service tier and the like, where they are not the usual ones.
        passes: Parts of the request that are priced apart, such as an advisor's.
    """

    units: dict[str, int] = attrs.field(factory=dict)
    context: dict[str, str] = attrs.field(factory=dict)
    passes: tuple["Usage", ...] = ()


@attrs.frozen(kw_only=True)
class Usage:
    """Token counts as the providers reported them, with their cost. Add two with `+`.

    Attributes:
        input_tokens: Includes `cache_read_tokens` and `cache_write_tokens`.
        output_tokens: Includes `reasoning_tokens`.
        requests: Model calls, failed attempts included.
        cost: US dollars; `None` unless every request had a price. It takes no part in `==`.
        is_estimate: Whether some tokens are estimated, as for a reply that was stopped, or the
            cost lacks a rate, as for a hosted tool's fee. It takes no part in `==` either.
        by_model: The same for each model name.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    requests: int = 0
    cost: float | None = attrs.field(default=None, eq=False)
    is_estimate: bool = attrs.field(default=False, eq=False)
    by_model: Mapping[str, "Usage"] = attrs.field(factory=dict, repr=False, hash=False)
    # Private. Only a `reply.usage` has one, until it is priced.
    bill: Bill | None = attrs.field(default=None, eq=False, repr=False)

    @property
    def total_tokens(self) -> int:
        """Input plus output."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        by_model = dict(self.by_model)
        for name, usage in other.by_model.items():
            by_model[name] = by_model[name] + usage if name in by_model else usage
        return Usage(
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cache_read_tokens=self.cache_read_tokens + other.cache_read_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            reasoning_tokens=self.reasoning_tokens + other.reasoning_tokens,
            requests=self.requests + other.requests,
            cost=_total_cost(self, other),
            is_estimate=self.is_estimate or other.is_estimate,
            by_model=by_model,
        )


def _total_cost(first: Usage, second: Usage) -> float | None:
    if first.cost is not None and second.cost is not None:
        return first.cost + second.cost
    priced, other = (second, first) if first.cost is None else (first, second)
    return None if other.requests or other.total_tokens else priced.cost


def as_one_request(
    usage: Usage, model: str, pricing: Callable[[Usage], Usage] | None, *, resends: int = 0
) -> Usage:
    """`usage`, counted as one request to `model`, and one more for each time it was resent."""
    if usage.cost is None and pricing is not None:  # the provider's own figure wins
        usage = pricing(usage)

    def counted(by_model: dict[str, Usage]) -> Usage:
        return Usage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            reasoning_tokens=usage.reasoning_tokens,
            requests=1 + resends,
            cost=usage.cost,
            is_estimate=usage.is_estimate,
            by_model=by_model,
        )

    return counted({model: counted({})})
