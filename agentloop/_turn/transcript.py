"""A turn's history as it grows. Every change is synchronous, so no cancellation can split one."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Self, TypeVar

import attrs

from .._tools.final import FinalResult
from .._tools.tools import Tool
from .._values.errors import ConfigError
from .._values.history import (
    approved_calls,
    background_outcomes,
    find_open_calls,
    interrupted,
    lost_in_background,
    paused_in_background,
    require_messages,
    unfinished,
    without_subagents,
)
from .._values.messages import (
    AssistantMessage,
    Content,
    Message,
    Prompt,
    Prompts,
    TextPart,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from .._values.notices import (
    for_model,
    is_mark,
    is_notice,
    outcome_notice,
    pause_mark,
    without_last_notices,
)
from .._values.progress import Progress, last_whole_reply

M = TypeVar("M", bound=Message)

MAX_WAITING_STEERS = 16
_NOT_THE_USERS = ("correction", "notice")


def user_message(prompt: Prompt) -> UserMessage:
    items: Iterable[object] = prompt if isinstance(prompt, list | tuple) else [prompt]
    if any(isinstance(item, Message | dict) for item in items):
        raise ConfigError(
            "A prompt is what one message says, not a message or a list of them.",
            next_action="Pass the text as the prompt, and earlier messages as history=, such as "
            "a turn's result.messages.",
        )
    return _require_content(UserMessage(prompt))


def first_messages(prompt: Prompt | Prompts | None) -> list[UserMessage]:
    if isinstance(prompt, Prompts):
        return [_require_content(message) for message in prompt.messages]
    return [] if prompt is None else [user_message(prompt)]


def _require_content(message: UserMessage) -> UserMessage:
    if all(isinstance(part, TextPart) and not part.text.strip() for part in message.content):
        raise ConfigError(
            "The prompt is empty.",
            code="empty_prompt",
            next_action="Pass some text, or prompt=None to go on from history=.",
        )
    return message


class Transcript:
    """The history, with the last reply's results held by index until they are all in.

    Attributes:
        calls: The calls of the last reply, while they are open.
        results: For each of `calls`, its result so far.
        prompts: User messages that wait for the open calls to be answered.
        steers: The same, from `steer`, with the notices.
        paused: By id, the background calls whose sub-agents wait for answers.
        daemons: The ids of the background calls whose end a next owner need take no step for.
        denied: The paused calls that `answers=` has ended, whose events are yet to be sent.
        answered_by_caller: The indexes of the calls whose results came as `answers=`.
        provided: What the caller gave for final tools, which a history may be unable to hold.
        unreported: Results that an earlier owner stored, but had not yet sent the event of.
        dropped_at: The index of the first message that a guard refused, if there is one.
        has_passed_guards: They have passed the prompts of one of its steps.
        last_reply: The newest reply that this turn got.
        summaries: Those of the history and of this turn, by `summary_of`, the newest last.
        new_summary: The key of the one that the next reply is to carry.
        last_checked: The messages that hooks last sent in its place, which were well formed.
    """

    def __init__(
        self,
        history: Iterable[Message],
        prompts: list[UserMessage],
        key_prefix: str,
        waiting: Iterable[UserMessage] = (),
        *,
        is_resumed: bool = False,
    ) -> None:
        require_messages("history=", history)
        self.messages = list(history)
        self.prompts = prompts
        self.steers: list[UserMessage] = []
        self.answered_by_caller: list[int] = []
        self.provided: list[FinalResult] = []
        self.calls: tuple[ToolCall, ...] = ()
        self.results: list[ToolResultMessage | None] = []
        self.unreported: list[ToolResultMessage] = []
        # By index, the "interrupted" results of calls that an earlier owner began and that will be
        # repeated. If the turn ends before that, they must not turn into "not run".
        self._begun: dict[int, ToolResultMessage] = {}
        self._refused: list[UserMessage] = []
        self._subagent_calls: dict[str, tuple[Message, ...]] = {}  # by call id
        self._sent_as: dict[int, Message | None] = {}  # by index, where a model gets less or more
        self._quiet: list[UserMessage] = []  # waiting notices that force no step
        self.paused: dict[str, ToolCall] = {}
        self.daemons: set[str] = set()
        self.denied: list[tuple[ToolCall, ToolResultMessage]] = []
        self.dropped_at: int | None = None
        self.has_passed_guards = False
        self.last_reply: AssistantMessage | None = None
        self.summaries: dict[str, str] = {}
        self.new_summary: str | None = None
        self.last_checked: tuple[Message, ...] = ()
        if find_open_calls(self.messages):
            self._reopen_calls(key_prefix)
        self.call_ids: set[str] = set()
        self._attempt_ids: Collection[str] = ()
        self._void_ids: tuple[str, ...] = ()
        has_background = any(x and x.is_background for x in self.results)
        for index, message in enumerate(self.messages):
            if isinstance(message, AssistantMessage):
                for part in message.content:
                    if not isinstance(part, ToolCall):
                        continue
                    self.call_ids.add(part.id)
                    # The caller may have added a result by hand. No model may be sent this.
                    if part.subagent_history is not None and index < self.settled:
                        self.messages[index] = without_subagents(message)
                if message.summary and message.summary_of:
                    self.summaries[message.summary_of] = message.summary
                    self._hide_summary(index)
            elif isinstance(message, ToolResultMessage):
                self._hide_records(index, message)
                has_background |= bool(message.is_background)
            elif message.source == "notice":
                self._sent_as[index] = for_model(message)
        self.steers += waiting
        if has_background:
            self._find_background(is_new=not is_resumed)

    def _find_background(self, *, is_new: bool) -> None:
        history = [*self.so_far(), *self.prompts, *self.steers]
        self.paused = {call.id: call for call in paused_in_background(history)}
        for result in lost_in_background(history):
            if is_new:
                self.cut_off(result)
            else:
                self.add_record(outcome_notice(result))

    def cut_off(self, result: ToolResultMessage) -> None:
        """As a new turn is built: end a background call, before the prompt if that can be."""
        self.add_record(outcome_notice(result))
        if self.prompts and not self.calls:
            self._append(self.steers.pop())

    def _append(self, message: UserMessage) -> None:
        if message.source == "notice":
            self._sent_as[len(self.messages)] = for_model(message)
        self.messages.append(message)

    def _hide_records(self, index: int, result: ToolResultMessage) -> None:
        if result.subagent_calls or result.answer is not None:
            self._sent_as[index] = attrs.evolve(result, subagent_calls=None, answer=None)

    def begin_attempt(self, call_ids: Collection[str]) -> None:
        """`call_ids` grows with the new reply. No later call gets an id that the consumer saw."""
        if self._attempt_ids:
            self._void_ids = self.void_ids
            self.call_ids.update(self._void_ids)
        self._attempt_ids = call_ids

    @property
    def void_ids(self) -> tuple[str, ...]:
        """Of the calls that this turn has begun to show, and that the history lacks."""
        return (*self._void_ids, *(x for x in self._attempt_ids if x not in self.call_ids))

    def _hide_summary(self, index: int) -> None:
        if isinstance(reply := self.messages[index], AssistantMessage) and reply.summary:
            self._sent_as[index] = attrs.evolve(reply, summary=None, summary_of=None)

    @classmethod
    def resumed(
        cls,
        stored: Iterable[Message],
        progress: Progress,
        tools_for: Callable[[list[Message]], Mapping[str, Tool]],
        key_prefix: str,
    ) -> Self:
        """The transcript of a turn that lost its owner. Begun idempotent calls are open again."""
        history = list(stored)
        waiting, results = _pop_last(history, UserMessage), _pop_last(history, ToolResultMessage)
        tools = tools_for(history)
        started = [result for result in results if result.call_id in progress.unreported]
        started = [result for result in started if not result.is_background]
        begun = {
            result.call_id: result
            for result in started
            if result.status == "interrupted" and (x := tools.get(result.name)) and x.idempotent
        }
        history += [result for result in results if result.call_id not in begun]
        prompts = len(waiting) - progress.steers
        self = cls(history, waiting[:prompts], key_prefix, waiting[prompts:], is_resumed=True)
        self.unreported += [result for result in started if result.status in ("ok", "error")]
        self.daemons = set(progress.daemons)
        self._quiet = [x for x in self.steers if x.call_id in self.daemons]
        if progress.unreported:
            outcomes = background_outcomes([*self.so_far(), *self.prompts, *self.steers])
            self.unreported += [x for x in outcomes if x.call_id in progress.unreported]
        self.last_reply = progress.last_reply_in(history)
        self._begun = {i: begun[call.id] for i, call in enumerate(self.calls) if call.id in begun}
        return self

    @classmethod
    def of_subagent(cls, history: Iterable[Message], key_prefix: str) -> Self:
        """A paused sub-agent's, whose last reply stays open even if answers have filled it."""
        self = cls(history, [], key_prefix)
        if not self.calls and isinstance(
            without_last_notices(self.messages)[-1], ToolResultMessage
        ):
            self._reopen_calls(key_prefix)
            self._sent_as = {i: x for i, x in self._sent_as.items() if i < len(self.messages)}
        return self

    def take_unreported_answers(self) -> None:
        """A parent leaves `"asked"` on each call that it answers, so that we send its events."""
        for index, (call, result) in enumerate(zip(self.calls, self.results, strict=True)):
            if result is not None and call.approval == "asked":
                self.answered_by_caller.append(index)
                self.replace_call(index, attrs.evolve(call, approval=None))

    def _reopen_calls(self, key_prefix: str) -> None:
        # Notices that a pause has kept. They stay ahead of a new prompt, where a store has them.
        (self.prompts or self.steers)[:0] = _pop_last(self.messages, UserMessage)
        given: list[ToolResultMessage] = []  # reversed, so the next is last
        while isinstance(reply := self.messages.pop(), ToolResultMessage):
            given.append(reply)
        assert isinstance(reply, AssistantMessage)
        parts = [
            attrs.evolve(part, idempotency_key=f"{key_prefix}-0-{index}")
            if isinstance(part, ToolCall) and not part.idempotency_key
            else part
            for index, part in enumerate(reply.content)
        ]
        reply = attrs.evolve(reply, content=parts)
        self.messages.append(reply)
        self.calls = reply.calls
        self.results = [
            given.pop() if given and given[-1].call_id == call.id else None for call in self.calls
        ]

    def require_question(self) -> None:
        if self.prompts or self.calls or self.paused or self.steers:
            return
        asked = self.to_send()
        if not asked or (
            isinstance(asked[-1], AssistantMessage) and asked[-1].finish_reason != "continue"
        ):
            raise ConfigError(
                "There is no prompt, and nothing in the history awaits an answer.",
                code="empty_prompt",
                next_action="Pass a prompt.",
            )

    @property
    def settled(self) -> int:
        """How many messages will never change. A reply with open calls may yet be approved."""
        return len(self.messages) - bool(self.calls)

    def so_far(self) -> tuple[Message, ...]:
        return (*self.messages, *filter(None, self.results))

    def unanswered_prompts(self) -> list[UserMessage]:
        """What users have said since the last whole reply."""
        tail = itertools.takewhile(
            lambda each: not isinstance(each, AssistantMessage), reversed(self.to_send())
        )
        return [x for x in tail if isinstance(x, UserMessage) and x.source not in _NOT_THE_USERS][
            ::-1
        ]

    def note_refused(self, prompt: UserMessage) -> None:
        """`finish` takes it out, so that a store never loses it without the turn's end too.

        After a crash between the two, a next owner would ask the model with no question.
        """
        self._refused.append(prompt)

    def since(self, start: int) -> list[Message | None]:
        """The messages from `start` on, each in the place it will have; `None` for an open call."""
        return [*self.messages[start:], *self._results_so_far(), *self.prompts, *self.steers]

    def _results_so_far(self) -> list[ToolResultMessage | None]:
        return [result or self._begun.get(index) for index, result in enumerate(self.results)]

    @property
    def has_waiting_messages(self) -> bool:
        """Whether something that the model has not seen calls for another step."""
        if not (self.steers or self.prompts):
            return False
        return any(not is_mark(x) and x not in self._quiet for x in (*self.prompts, *self.steers))

    @property
    def has_waiting_user(self) -> bool:
        """Whether one of those is the user's, and so sets pending calls aside."""
        return not all(map(is_notice, [*self.prompts, *self.steers]))

    def add_prompt(self, message: UserMessage) -> None:
        self.prompts.append(message)

    def add_waiting(self, message: UserMessage, spare: int = 0, *, is_quiet: bool = False) -> bool:
        """A steer or a notice, if there is room. Calls' outcomes take none."""
        if has_room := sum(x.call_id is None for x in self.steers) < MAX_WAITING_STEERS + spare:
            self.steers.append(message)
            self._quiet += [message] * is_quiet
        return has_room

    def add_record(self, notice: UserMessage, *, is_quiet: bool = False) -> None:
        """What has become of a background call."""
        self.paused.pop(str(notice.call_id), None)
        self.steers.append(notice)
        self._quiet += [notice] * is_quiet

    def pause_in_background(self, call: ToolCall) -> None:
        self.add_record(pause_mark(call))
        self.paused[call.id] = call

    def to_send(self) -> list[Message]:
        """The history to ask about. A reply cut short at its end is asked for afresh."""
        end = len(self.messages)
        while end and _was_cut_short(self.messages[end - 1]):
            end -= 1
        if not self._sent_as:
            return self.messages[:end]
        messages: list[Message | None] = [*self.messages]
        for index, message in self._sent_as.items():
            messages[index] = message
        del messages[end:]
        return list(filter(None, messages))

    def index_of_sent(self, index: int) -> int:
        """Where the history has that message of `to_send`, which leaves marks out."""
        for mark in sorted(i for i, sent in self._sent_as.items() if sent is None):
            index += mark <= index
        return index

    def add_reply(self, reply: AssistantMessage) -> None:
        """A summary rides on the new reply, since a store never rewrites an older message."""
        if (key := self.new_summary) or reply.summary:
            reply = attrs.evolve(reply, summary=self.summaries.get(key or ""), summary_of=key)
            self.new_summary = None
        self.messages.append(reply)
        if key:
            self._hide_summary(len(self.messages) - 1)
        self.last_reply = last_whole_reply(self.messages)
        self.calls = reply.calls
        self.results = [None] * len(self.calls)
        self.call_ids.update([call.id for call in self.calls])

    def answer(self, index: int, result: ToolResultMessage) -> None:
        """A call that has a result, even for now, no longer carries its sub-agent's history."""
        if (call := self.calls[index]).subagent_history is not None:
            self.replace_call(index, attrs.evolve(call, subagent_history=None))
            if record := result.subagent_calls or unfinished(call).subagent_calls:
                self._subagent_calls[call.id] = record
        elif (begun := self._begun.get(index)) and begun.subagent_calls:
            self._subagent_calls.setdefault(call.id, begun.subagent_calls)
        self.results[index] = self.with_subagent_calls(result) if self._subagent_calls else result

    def with_subagent_calls(self, result: ToolResultMessage) -> ToolResultMessage:
        if record := self._subagent_calls.get(result.call_id):
            result = attrs.evolve(result, subagent_calls=record)
        return result

    def note_subagent(self, call_id: str, history: tuple[Message, ...]) -> None:
        """The call's result will keep what was approved in this history, whatever hooks do."""
        if record := approved_calls(call_id, history, unfinished):
            self._subagent_calls[call_id] = record

    def reopen(self, index: int, call: ToolCall) -> None:
        self.results[index] = None
        self.replace_call(index, call)

    def refuse(self, index: int, why: tuple[Content, ...]) -> bool:
        """Answer an open call with an error. False if it had begun, and so stays interrupted."""
        call = self.calls[index]
        if self.results[index] is not None:
            return False
        if call.approval == "asked":  # or `take_unreported_answers` would report it again
            self.replace_call(index, attrs.evolve(call, approval=None))
        if has_begun := index in self._begun or call.subagent_history is not None:
            self.answer(index, interrupted(call))
        else:
            self.answer(index, ToolResultMessage(call.id, call.name, why, status="error"))
        return not has_begun

    def answer_for_caller(
        self, index: int, result: ToolResultMessage, final: FinalResult | None = None
    ) -> None:
        self.provided += [final] if final else []
        self.answer(index, result)
        self.answered_by_caller.append(index)

    def replace_call(self, index: int, call: ToolCall) -> None:
        reply = self.messages[-1]
        assert isinstance(reply, AssistantMessage)
        parts = [call if part is self.calls[index] else part for part in reply.content]
        self.messages[-1] = reply = attrs.evolve(reply, content=parts)
        self.calls = reply.calls
        self._hide_summary(len(self.messages) - 1)

    def take_steer(self) -> UserMessage | None:
        """Move the oldest steer into the history."""
        if not self.steers:
            return None
        self._append(steer := self.steers.pop(0))
        return steer

    def finish(self, *, paused: bool) -> tuple[Message, ...]:
        """The history to hand back. Only a paused one lacks results."""
        if paused:
            self._begun = {}  # a pending call has no result
            return *self.so_far(), *self.prompts, *self.steers
        self.close_calls()
        for call in list(self.paused.values()):
            self.add_record(outcome_notice(unfinished(call)))
        self.messages += self.steers
        self.steers.clear()
        while self._refused:  # the last first, so that `dropped_at` ends as the first
            refused = self._refused.pop()
            self.dropped_at = max(i for i, each in enumerate(self.messages) if each is refused)
            del self.messages[self.dropped_at]
        return tuple(self.messages)

    def open_indexes(self) -> list[int]:
        return [index for index, result in enumerate(self.results) if result is None]

    def set_aside(self, index: int) -> ToolResultMessage:
        """Answer a pending call that a new message has overtaken."""
        why = "the user sent a new message first. Call it again if it is still needed"
        self.answer(index, result := self._begun.get(index) or unfinished(self.calls[index], why))
        return result

    def close_calls(self) -> None:
        """Answer what is still open as "not run", then add the waiting prompts."""
        pairs = zip(self.calls, self._results_so_far(), strict=True)
        for index, result in enumerate([result or unfinished(call) for call, result in pairs]):
            self.answer(index, result)
        results = list(filter(None, self.results))
        for index, result in enumerate(results, len(self.messages)):
            self._hide_records(index, result)
        self.messages += results
        self.calls, self.results, self._begun = (), [], {}
        for prompt in self.prompts:
            self._append(prompt)
        self.prompts = []


def _pop_last(messages: list[Message], kind: type[M]) -> list[M]:
    """Take off the run of such messages at the end."""
    taken: list[M] = []
    while messages and isinstance(last := messages[-1], kind):
        taken.append(last)
        messages.pop()
    return taken[::-1]


def _was_cut_short(message: Message) -> bool:
    return (
        isinstance(message, AssistantMessage)
        and message.finish_reason == "interrupted"
        and not message.calls
    )
