"""One model call and the tool calls that it asks for."""

import sys
import time
from collections.abc import Collection, Iterator, Mapping, Sequence

from .._tools.final import FinalResult
from .._tools.tools import Tool, is_enabled, spec_of, subagent_of
from .._values.messages import ToolCall
from .._values.pausing import PendingCall
from .._wire.request import ToolSpec
from .plan import Plan
from .state import TurnState


class Step:
    """The calls that a turn's history left open get a step too, with no model call.

    Attributes:
        tools: Those that the model was offered. No other may run.
        is_asking: Its reply is not in the history yet.
        running: The calls that have begun and not ended, by index.
        running_since: The Unix time from which there has always been one.
        finals: By call id, what its final tools gave, which a history may be unable to hold.
    """

    def __init__(self, number: int, plan: Plan, *, is_asking: bool) -> None:
        self.number = number
        self.plan = plan
        self.tools: Mapping[str, Tool] = plan.tools
        self.specs = plan.specs
        self.is_asking = is_asking
        self.running: dict[int, ToolCall] = {}
        self.running_since = 0.0
        self.finals: dict[str, FinalResult] = {}
        self._offered: Collection[str] | None = None
        self._pending: dict[int, Sequence[PendingCall]] = {}

    @property
    def pending(self) -> tuple[PendingCall, ...]:
        """Its calls, and its sub-agents', that wait for the caller."""
        return tuple([call for _, calls in sorted(self._pending.items()) for call in calls])

    @property
    def is_waiting(self) -> bool:
        return bool(self._pending)

    def choose_tools(self, state: TurnState) -> None:
        self.plan = plan = self.plan.current()
        self.tools, self.specs = plan.tools, plan.specs
        if plan.is_selective:
            context = state.context()
            self.tools = {name: x for name, x in plan.tools.items() if is_enabled(x, context)}
            self._offered = self.tools
            self.specs = tuple(map(spec_of, self.tools.values()))

    def note_reply(self, specs: Sequence[ToolSpec]) -> None:
        """`specs` are those of the request that was answered, which a hook may have changed."""
        self.is_asking = False
        if specs is not self.specs:
            self._offered = names = {spec.name for spec in specs}
            self.tools = {name: tool for name, tool in self.tools.items() if name in names}

    def refusals(self, calls: Sequence[ToolCall]) -> Iterator[tuple[int, str]]:
        """The calls that must neither run nor reach a hook, by index, each with the reason."""
        plan, has_transfer = self.plan, False
        hides_tools = len(self.tools) < len(plan.tools)
        for index, call in enumerate(calls):
            if call.subagent_history is not None and not subagent_of(self.tools.get(call.name)):
                yield index, self.refuse_unknown(call)  # its paused sub-agent is gone
            elif call.name not in self.tools:
                # A hook may offer a tool that the agent lacks, and answer its calls by itself.
                is_a_hooks = call.name in (self._offered or ()) and call.name not in plan.tools
                if hides_tools and not is_a_hooks:
                    yield index, self.refuse_unknown(call)
            elif call.name in plan.transfers:
                if has_transfer:
                    yield index, "This call was not run: only a reply's first handoff counts."
                has_transfer = True

    def note_pending(self, index: int, calls: Sequence[PendingCall]) -> None:
        self._pending[index] = calls

    def note_final(self, final: FinalResult) -> None:
        self.finals[final.result.call_id] = final

    def note_begun(self, index: int, call: ToolCall) -> None:
        if not self.running:
            self.running_since = time.time()
        self.running[index] = call

    def note_ended(self, index: int) -> None:
        del self.running[index]

    def refuse_unknown(self, call: ToolCall) -> str:
        """What the model is told when it calls a tool that it was not offered."""
        sys.audit("agentloop.call_refused", call.id, call.name)  # for `check_cancellation`
        if not self.tools:
            return f"There is no tool named {call.name[:80]!r}, nor any other. Answer without one."
        return f"There is no tool named {call.name[:80]!r}. Use one of: {', '.join(self.tools)}."
