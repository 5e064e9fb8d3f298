"""What a turn has used, and every check of that against its limits and its ancestors'."""

import copy
import functools
import threading
from collections.abc import Callable, Iterable

import attrs

from .._values.errors import (
    ConfigError,
    LimitExceededError,
    ModelError,
    invalid_output,
    limit_exceeded,
)
from .._values.limits import Limits
from .._values.progress import Progress
from .._values.usage import Usage, as_one_request
from .._wire.reply import ReplyBuffer
from .._wire.request import Request
from .._wire.tokens import InputEstimator
from ..models._http_model import HTTPModel, provider_of
from ..models._prices import Pricing, listed_pricing, own_pricing
from ..models._protocol import Model

_MESSAGES_READ = 32  # or a stored turn would cost more as its conversation grows
_adding = threading.Lock()  # a child may be on another thread than its ancestors


class Budget:
    """Tokens, cost and calls count for every ancestor too. Steps and output retries do not."""

    def __init__(
        self,
        limits: Limits,
        progress: Progress,
        ancestors: Callable[[], Iterable["Budget"]],
        fail: Callable[[Exception], None],
    ) -> None:
        self.limits = limits
        self.fail = fail
        self.usage = progress.usage
        self._has_lost_request = progress.is_asking and not progress.is_counted
        if self._has_lost_request:
            self.usage = attrs.evolve(self.usage, is_estimate=True)
        self.steps = progress.step
        self.cut_steps = progress.cut_steps + progress.is_asking
        self.calls_made = progress.calls_made
        self.invalid_outputs = progress.invalid_outputs
        self._ancestors = ancestors
        self.asking_inside: dict[Budget, None] = {}  # the descendants with a request under way
        self._asking: tuple[Request, Model, Pricing | None] | Usage | None = None
        self._last_input = 0

    def usage_if_cut(self) -> Usage:
        """What a crash now would leave. No next owner would know of a descendant's request."""
        with _adding:
            usage, inside = self.usage, [*self.asking_inside]
        return sum(filter(None, (each.request_if_cut() for each in inside)), usage)

    def request_if_cut(self) -> Usage | None:
        """The input of the request under way. A store asks at each step, so this is rough."""
        if not isinstance(asking := self._asking, tuple):
            return asking
        request, model, pricing = asking
        tokens = self._last_input or InputEstimator().estimate(
            request.replace(messages=request.messages[-_MESSAGES_READ:])
        )
        usage = as_one_request(Usage(input_tokens=tokens, is_estimate=True), model.name, pricing)
        with _adding:
            if self._asking is asking:
                self._asking = usage
        return usage

    def has_step_left(self) -> bool:
        return self.steps - self.cut_steps < self.limits.max_steps

    def claim_step(self) -> int:
        """The number of the next step, if the limits allow another model call."""
        if not self.has_step_left():
            raise limit_exceeded("max_steps", self.limits.max_steps)
        self.check_spending()
        self.steps += 1
        return self.steps

    def check_spending(self) -> None:
        for budget in self._lineage():
            limit = budget.limits.max_total_tokens
            if limit is not None and budget.usage.total_tokens >= limit:
                raise self._exceeded(budget, "max_total_tokens", limit)
            dollars = budget.limits.max_cost
            if dollars is not None and (budget.usage.cost or 0) >= dollars:
                raise self._exceeded(budget, "max_cost", dollars)

    def has_calls_left(self, count: int) -> bool:
        return all(x.calls_made + count <= x.limits.max_tool_calls for x in self._lineage())

    def claim_calls(self, count: int) -> None:
        lineage = self._lineage()
        for budget in lineage:
            if budget.calls_made + count > budget.limits.max_tool_calls:
                raise self._exceeded(budget, "max_tool_calls", budget.limits.max_tool_calls)
        with _adding:
            for budget in lineage:
                budget.calls_made += count

    def claim_output_retry(self, problem: str) -> None:
        self.invalid_outputs += 1
        if self.invalid_outputs > self.limits.max_output_retries:
            raise invalid_output(problem, self.invalid_outputs) from None

    def pricing_for(self, model: Model) -> Pricing | None:
        """What a request to the model costs. A turn with `max_cost` fails if that is unknown."""
        if is_free(model):
            return None
        limited = [budget for budget in self._lineage() if budget.limits.max_cost is not None]
        if (pricing := own_pricing(model)) is not None:
            return pricing
        stands_for = getattr(model, "priced_by", None)  # a cassette's recorded provider
        provider = provider_of(model) if isinstance(model, HTTPModel) else stands_for
        try:
            return listed_pricing(provider, model, is_needed=bool(limited))
        except ConfigError as error:
            for budget in limited:
                if budget is not self:
                    budget.fail(copy.copy(error))
            raise

    def usage_of(self, request: Request, reply: ReplyBuffer, ending: BaseException | None) -> Usage:
        """What an attempt used: as reported, with an estimate for what was not."""
        if reply.is_usage_given or not (ending is None or _has_worked(reply, ending)):
            return reply.usage
        is_behind = reply.has_outrun_usage and ending is not None
        if is_behind or (reply.progress and not reply.usage.output_tokens):
            reply.estimate_output()
        if reply.usage.input_tokens:
            return reply.usage
        tokens = self._estimator.estimate(request)
        return attrs.evolve(reply.usage, input_tokens=tokens, is_estimate=True)

    def count_lost_request(self, request: Request, model: Model) -> None:
        """A crash left no usage for the request that it cut, which was much like this one."""
        if self._has_lost_request:
            self._has_lost_request, pricing = False, self.pricing_for(model)
            usage = Usage(input_tokens=self._estimator.estimate(request), is_estimate=True)
            self.spend(as_one_request(usage, model.name, pricing))

    @functools.cached_property
    def _estimator(self) -> InputEstimator:
        return InputEstimator()

    def begin_request(self, request: Request, model: Model, pricing: Pricing | None) -> None:
        self._asking = request, model, pricing
        for budget in self._ancestors():
            budget.asking_inside[self] = None

    def spend(self, usage: Usage) -> None:
        with _adding:
            self._asking, self._last_input = None, usage.input_tokens
            for budget in self._lineage():
                budget.usage += usage
                budget.asking_inside.pop(self, None)

    def check_depth(self, *, extra: int) -> None:
        for depth, budget in enumerate(self._lineage()):
            if depth > budget.limits.max_depth + extra:
                raise self._exceeded(budget, "max_depth", budget.limits.max_depth)

    def _exceeded(self, owner: "Budget", setting: str, limit: float) -> LimitExceededError:
        if owner is not self:
            # Fail the ancestor whose limit this is. If we only raised, a tool could catch the
            # error and the ancestor would go on.
            owner.fail(limit_exceeded(setting, limit))
        return limit_exceeded(setting, limit)

    def _lineage(self) -> tuple["Budget", ...]:
        return self, *self._ancestors()


def is_free(model: Model) -> bool:
    """Whether it only stands in for a model, as a program does, and so makes no request."""
    return getattr(model, "is_free", False) is True


def _has_worked(reply: ReplyBuffer, ending: BaseException) -> bool:
    """Whether the model may have read a request whose reply was stopped or failed."""
    if reply.size or reply.usage.total_tokens:
        return True
    if isinstance(ending, ModelError):
        if ending.details.keys() & {"empty_reply", "rejected_reply"}:
            return True
        return ending.kind == "network" and ending.status is None and bool(reply.is_sent)
    if isinstance(ending, Exception):
        return bool(reply.is_sent)
    return reply.is_sent is not False  # a model may think for long before its first word
