"""The calls that a client has been shown, and that have no result yet."""

from collections.abc import Iterator, Sequence
from typing import Generic, Literal, TypeVar

from .._values.history import interrupted
from .._values.messages import Content, TextPart, ToolCall
from .._values.pausing import is_nested

T = TypeVar("T")
# "paused" is a call whose sub-agent has paused, and "background" one that outlasts its step.
State = Literal["shown", "running", "paused", "background"]
Moment = Literal["retry", "step_end", "next_step", "turn_end"]
_CUT_OFF_BY: dict[Moment, tuple[State, ...]] = {
    "retry": ("shown",),
    "step_end": ("running",),
    "next_step": ("running", "paused", "shown"),
    "turn_end": ("running", "paused", "background", "shown"),
}


def is_within(call_id: str, outer_id: str) -> bool:
    return call_id == outer_id or is_nested(call_id, outer_id)


class OpenCalls(Generic[T]):
    """A client takes a call with no result as pending, so a translator must close every one.

    `views` has what the translator keeps of each, and `not_run` is said of one that never began.
    """

    def __init__(self, not_run: str) -> None:
        self._not_run = (TextPart(not_run),)
        self.views: dict[str, T] = {}
        self.states: dict[str, State] = {}

    def open(self, call_id: str, view: T, state: State = "shown") -> None:
        self.views[call_id], self.states[call_id] = view, state

    def close(self, *call_ids: str) -> None:
        for call_id in call_ids:
            self.views.pop(call_id, None)
            self.states.pop(call_id, None)

    def having(self, *states: State) -> list[str]:
        return [id for state in states for id, its in self.states.items() if its == state]

    def is_in_background(self, call_id: str) -> bool:
        return any(is_within(call_id, outer) for outer in self.having("background"))

    def lost_by(self, moment: Moment) -> list[str]:
        """Only the turn's end cuts off a background call, or one inside it."""
        spared = [] if moment == "turn_end" else self.having("background")
        due = self.having(*_CUT_OFF_BY[moment])
        return [id for id in due if not any(is_within(id, outer) for outer in spared)]

    def cut_off_by(self, moment: Moment) -> Iterator[tuple[str, str, Sequence[Content]]]:
        """The id, status and content of a result for each call that will now never get one."""
        for call_id in self.lost_by(moment):
            if self.states[call_id] == "shown":
                yield call_id, "not_run", self._not_run
            else:
                yield call_id, "interrupted", interrupted(ToolCall(call_id, "")).content
