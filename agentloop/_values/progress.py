"""What passes between a turn and its store: where a turn starts from, and how far it has come."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import attrs

from .messages import AssistantMessage, Message, Prompt
from .pausing import Answer
from .usage import Usage


class StopRequest(NamedTuple):
    reason: str
    after_step: bool

    def following(self, earlier: "StopRequest | None") -> "StopRequest":
        """Both as one: the first reason wins, and the step may finish only if both allow it."""
        if earlier is None:
            return self
        return StopRequest(earlier.reason, earlier.after_step and self.after_step)


@attrs.frozen(kw_only=True)
class Progress:
    """What a turn needs, besides its history, to go on in another process. A stored format.

    Attributes:
        is_asking: A step has begun, and its reply is not in the history yet.
        is_counted: That step's request is in `usage`, since it was ended by a hand-over.
        cut_steps: Steps whose reply was lost with an earlier owner. They count toward no limit.
        length: How many places its conversation has so far, the gaps of open calls included.
        has_replied: Whether the last reply among those is this turn's.
        unreported: The ids of the calls, this step's or in the background, that have a
            `ToolStarted` and no `ToolFinished`.
        steers: How many of its last messages are steers or notices that still wait.
        daemons: The ids of the background calls whose end calls for no further step.
        void_ids: The ids of calls that were shown but are not in the history. None is used again.
        can_undo: It is an edit that its guards have not passed, so the store keeps what it cut.
        cut_request: An estimate for the request under way, in case the turn is given up.
    """

    step: int = 0
    is_asking: bool = False
    is_counted: bool = False
    cut_steps: int = 0
    calls_made: int = 0
    invalid_outputs: int = 0
    length: int = 0
    has_replied: bool = False
    unreported: tuple[str, ...] = ()
    steers: int = 0
    daemons: tuple[str, ...] = ()
    void_ids: tuple[str, ...] = ()
    can_undo: bool = False
    usage: Usage = attrs.field(factory=Usage)
    cut_request: Usage | None = None

    def usage_if_abandoned(self) -> Usage:
        """A request that was under way has cost something that nobody counted."""
        is_short = self.is_asking and not self.is_counted
        return (
            self.usage + (self.cut_request or Usage(is_estimate=True)) if is_short else self.usage
        )

    def last_reply_in(self, messages: list[Message]) -> AssistantMessage | None:
        return last_whole_reply(messages) if self.has_replied else None


def last_whole_reply(messages: list[Message]) -> AssistantMessage:
    """The last reply, joined to any that the provider broke off only to go on with this one."""
    earlier = reversed(messages)
    reply = next(each for each in earlier if isinstance(each, AssistantMessage))
    for each in earlier:
        if not isinstance(each, AssistantMessage) or each.finish_reason != "continue":
            break
        reply = attrs.evolve(reply, content=each.content + reply.content)
    return reply


@attrs.frozen(kw_only=True, eq=False, repr=False)
class TurnStart:
    """Where a turn starts from.

    Attributes:
        id: `None` asks for a random one.
        metadata: As JSON.
        has_unreported_answers: It is a sub-agent, and its parent wrote answers into its history.
        is_delegated: `as_tool` runs it, so its parent's `ask` may answer for it.
        last_seq: Of the events that earlier owners sent. 0 for a new turn.
    """

    id: str | None = None
    conversation_id: str | None = None
    metadata: str = "{}"
    history: Iterable[Message] = ()
    prompt: Prompt | None = None
    answers: Mapping[str, Answer] | None = None
    has_unreported_answers: bool = False
    is_delegated: bool = False
    last_seq: int = 0
    progress: Progress = Progress()


@attrs.frozen(kw_only=True)
class Snapshot:
    """A turn at one scheduling point, so that its events, history and counts agree.

    Attributes:
        messages: Those from the position asked for. `None` holds an open call's place.
        settled: How many of the turn's messages will never change again.
        dropped_at: How many messages came before the first that a guard took out, if it took any.
        stop: The stop that a next owner would have to honour.
        awaits_guards: It has guards on prompts, and they have not passed its first ones.
    """

    progress: Progress
    messages: list[Message | None]
    settled: int
    dropped_at: int | None
    seq: int
    stop: StopRequest | None
    awaits_guards: bool
