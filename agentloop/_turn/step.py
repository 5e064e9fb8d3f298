"""One model call and the tool calls that it asks for."""

from collections.abc import Collection, Mapping

from .._tools.tools import Tool
from .._values.pausing import PendingCall
from .plan import Plan


class Step:
    """The calls that a turn's history left open get a step too, with no model call.

    Attributes:
        tools: Those that the model was offered. No other may run.
        is_asking: Its reply is not in the history yet.
        running: The names of the tools that have begun and not ended, by call index.
        pending: Its calls that wait for the caller.
    """

    def __init__(self, number: int, plan: Plan, *, is_asking: bool) -> None:
        self.number = number
        self.plan = plan
        self.tools: Mapping[str, Tool] = plan.tools
        self.is_asking = is_asking
        self.running: dict[int, str] = {}
        self.pending: tuple[PendingCall, ...] = ()

    def note_reply(self, offered: Collection[str] | None) -> None:
        """`offered` has the names in the request that was answered, if a hook changed them."""
        self.is_asking = False
        if offered is not None:
            self.tools = {name: tool for name, tool in self.tools.items() if name in offered}

    def note_pending(self, call: PendingCall) -> None:
        self.pending += (call,)

    def note_begun(self, index: int, name: str) -> None:
        self.running[index] = name

    def note_ended(self, index: int) -> None:
        del self.running[index]

    def explain_unknown(self, name: str) -> str:
        """What the model is told when it calls a tool that it was not offered."""
        if not self.tools:
            return f"There is no tool named {name[:80]!r}, nor any other. Answer without one."
        return f"There is no tool named {name[:80]!r}. Use one of: {', '.join(self.tools)}."
