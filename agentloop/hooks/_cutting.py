"""Leaving old messages out of a request: where a history may be cut, and what is sent then.

A cut is the index of a user message or a reply, never of a result, so calls keep their results.
A notice counts as a result: it goes with what it follows, and may be shortened.
"""

import bisect
import copy
from collections.abc import Awaitable, Callable, Sequence

import attrs

from .._tools.results import to_content
from .._turn.hooks import NextModel, cuts_history, keeps_reply
from .._turn.state import ModelContext, state_of
from .._values.checks import require, require_count
from .._values.errors import ModelError, PayloadTooLargeError
from .._values.limits import Limits
from .._values.log import logger
from .._values.messages import (
    AssistantMessage,
    Content,
    Message,
    TextPart,
    ToolResultMessage,
    UserMessage,
)
from .._values.notices import is_notice
from .._wire.request import Request
from .._wire.tokens import estimate_tokens
from ._allowance import Allowance, CountTokens
from ._last_turns import LastTurns

_OPENING = UserMessage("[The start of this conversation is left out.]")
_MAX_SHRINKS = 5
_LEAST_BYTES = 120  # a shortened result keeps the note that says so, and a few words
_MEASURES = (
    "digests",
    "_per_byte",
    "_before",
    "_places",
    "_replies",
    "_prompts",
    "_all_pins",
    "_pins_by_key",
)


def is_result(message: Message) -> bool:
    return isinstance(message, ToolResultMessage) or is_notice(message)


@attrs.frozen
class _Pin:
    """A pinned call and its result, without the reply's other parts."""

    index: int  # the result's
    messages: tuple[Message, ...]
    cost: float


class Cuts:
    """The ways to cut one turn's requests so that they fit an allowance.

    A cut depends on the messages alone, so a new process makes the same one. Only what is new in
    a request is measured, so a step costs the same however long the history is.

    Attributes:
        last: The latest cut there may be: at the newest reply, as a rule.
        latest: The same, or the turn's prompt if that comes after it.
        digests: For `CompactHistory` to fill, one for each message from the start.
    """

    def __init__(self, allowance: Allowance, prompt: Message | None) -> None:
        self.allowance = allowance
        self.messages: tuple[Message, ...] = ()
        self.digests: list[str] = []
        self.last = self.latest = 0
        self._turn_prompt = prompt
        self._per_byte = 0.0
        self._before = [0.0]  # what the messages before each index cost
        self._places: list[int] = []
        self._replies: list[int] = []
        self._prompts: list[int] = []
        self._own_prompts: list[int] = []  # those that equal the turn's
        self._all_pins: list[tuple[str, _Pin]] = []
        self._pins_by_key: dict[str, _Pin] = {}  # the newest last
        self._pins: list[_Pin] = []  # those that are kept
        self._prompt = -1

    def take_measures(self, other: "Cuts", messages: tuple[Message, ...]) -> None:
        """Copy what `other` knows of `messages`, which holds for any turn and any room."""
        self.messages = messages
        for name in _MEASURES:
            setattr(self, name, copy.copy(getattr(other, name)))
        if self._turn_prompt is not None:
            self._own_prompts = [i for i in self._prompts if messages[i] == self._turn_prompt]

    def measures_before(self, index: int) -> "Cuts":
        part = Cuts(Allowance(self.allowance.max_tokens, len), None)
        part.take_measures(self, ())
        part._forget_from(index)
        return part

    def update(self, messages: tuple[Message, ...]) -> None:
        """Take in a request's messages, under the allowance as it is now."""
        known = self.messages
        if self._per_byte != self.allowance.per_byte:
            self._per_byte = self.allowance.per_byte
            self._forget_from(0)
        elif messages[: len(known)] != known:  # an outer hook has edited them
            ends = range(1, len(known) + 1)
            self._forget_from(bisect.bisect(ends, False, key=lambda n: messages[:n] != known[:n]))
        self.messages = messages
        for index in range(len(self._before) - 1, len(messages)):
            self._add(index, messages[index])
        self._choose_pins()
        self._prompt = (self._own_prompts or self._prompts or [-1])[-1]
        self.last = self._replies[-1] if self._replies else max(self._prompt, 0)
        self.latest = max(self.last, self._prompt)
        if self.last < self._prompt and not self.leaves_room(self.last, self.allowance.room):
            self.last = self._prompt  # an earlier turn's reply may go, if it must

    def _forget_from(self, index: int) -> None:
        del self._before[index + 1 :], self.digests[index:]
        for indexes in self._places, self._replies, self._prompts, self._own_prompts:
            del indexes[bisect.bisect_left(indexes, index) :]
        self._all_pins = [each for each in self._all_pins if each[1].index < index]
        self._pins_by_key = dict(sorted(dict(self._all_pins).items(), key=lambda x: x[1].index))

    def _add(self, index: int, message: Message) -> None:
        self._before.append(self._before[-1] + self.allowance.cost([message]))
        if not is_result(message) or index == 0:
            self._places.append(index)
        if isinstance(message, AssistantMessage):
            self._replies.append(index)
        elif message.pin is not None and message.status == "ok":
            self._add_pin(index, message, message.pin)
        elif isinstance(message, UserMessage) and message.source == "prompt":
            self._prompts.append(index)
            self._own_prompts += [index] * (message == self._turn_prompt)

    def _add_pin(self, index: int, result: UserMessage | ToolResultMessage, key: str) -> None:
        kept: list[Message] = [result] if is_notice(result) else []
        for at in range(index, -1, -1):
            message = self.messages[at]
            if isinstance(message, ToolResultMessage) and message.call_id == result.call_id:
                kept.insert(0, message)  # for a background call, what stood in for its outcome
            elif isinstance(message, AssistantMessage) and (
                calls := [call for call in message.calls if call.id == result.call_id]
            ):
                # With no origin, since a provider's signatures need the whole reply.
                kept.insert(0, AssistantMessage(calls, finish_reason="tool_calls"))
                pin = _Pin(index, tuple(kept), self.allowance.cost(kept))
                self._all_pins.append((key, pin))
                self._pins_by_key.pop(key, None)
                self._pins_by_key[key] = pin
                return

    def _choose_pins(self) -> None:
        left = share = min(self.allowance.max_tokens / 4, self.allowance.room / 2)
        self._pins = []
        for pin in reversed(self._pins_by_key.values()):
            if pin.cost <= share:
                if (left := left - pin.cost) < 0:
                    break
                self._pins.append(pin)

    def cost_from(self, cut: int) -> float:
        return self._before[-1] - self._before[cut]

    def first_within(self, cost: float) -> int:
        """The earliest cut that leaves at most `cost` after it, or else the last."""
        return min(self._place_at(self._before[-1] - cost), self.last)

    def _place_at(self, before: float) -> int:
        at = bisect.bisect_left(self._places, before, key=self._before.__getitem__)
        return self._places[at] if at < len(self._places) else len(self.messages)

    def _question(self, cut: int) -> list[int]:
        """The prompt that the messages at `cut` are answering, and what a page sent with it."""
        if 0 <= self._prompt <= cut:
            prompt = self._prompt
        elif earlier := bisect.bisect(self._prompts, cut):
            prompt = self._prompts[earlier - 1]
            if self._cost_of(prompt) > self.allowance.room / 4:
                return []
        else:
            return []
        start, end = prompt, prompt + 1
        while start and _source(self.messages[start - 1]) == "context":
            start -= 1
        while end < cut and _source(self.messages[end]) == "context":
            end += 1
        return [*range(start, min(end, cut))]

    def _cost_of(self, index: int) -> float:
        return self._before[index + 1] - self._before[index]

    def kept_before(self, cut: int) -> tuple[list[Message], float]:
        """What is sent of the messages before `cut`, and its cost."""
        kept: dict[int, Sequence[Message]] = {i: [self.messages[i]] for i in self._question(cut)}
        cost = sum(map(self._cost_of, kept))
        for pin in self._pins:
            if pin.index < cut:
                kept[pin.index] = pin.messages
                cost += pin.cost
        messages = [message for index in sorted(kept) for message in kept[index]]
        if cut and not isinstance((messages or [self.messages[cut]])[0], UserMessage):
            return [_OPENING, *messages], cost + self.allowance.cost([_OPENING])
        return messages, cost

    def after(self, cut: int) -> list[Message]:
        return [*self.kept_before(cut)[0], *self.messages[cut:]]

    def cost_after(self, cut: int) -> float:
        return self.kept_before(cut)[1] + self.cost_from(cut)

    def leaves_room(self, cut: int, room: float) -> bool:
        """Whether all fits, if need be with results shortened to a tenth of `room`."""
        results = [i for i in range(cut, len(self.messages)) if is_result(self.messages[i])]
        spare = sum(map(self._cost_of, results)) - self.allowance.room / 10
        return self.cost_after(cut) - max(spare, 0) <= room

    def trimmed(self, room: float, *, start: int = 0) -> list[Message]:
        """What is left after the earliest cut that fits.

        The history is divided from its start into strides of half of `room`, and only the first
        cut in each is tried. Later requests then choose the same cut until the history has grown
        by a stride; a cut that moved at every step would defeat the provider's prompt cache.
        """
        if self.cost_from(start) <= room and self.cost_after(start) <= room:
            return self.after(start)
        last, stride = max(self.last, start), room / 2
        earliest = max(self._before[-1] - room, self._before[start])
        while stride >= max(room / 64, 1):  # shorter ones, if the prompt or a result is large
            mark = earliest // stride * stride
            while mark <= self._before[last] and (cut := max(self._place_at(mark), start)) <= last:
                if self.cost_after(cut) <= room:
                    return self.after(cut)
                mark += stride
            stride /= 2
        if self.cost_after(last) <= room:
            return self.after(last)
        return self._squeezed(last, room)

    def _squeezed(self, cut: int, room: float) -> list[Message]:
        """Shorten the largest results, but for pinned ones, until all fits."""
        messages, pinned = self.after(cut), [pin.messages[-1] for pin in self._pins]

        def capped(cap: int) -> list[Message]:
            return [m if m in pinned else _capped(m, cap) for m in messages]

        largest = max(sum(map(_size, m.content)) for m in messages)
        caps = range(_LEAST_BYTES, max(largest, _LEAST_BYTES) + 1)
        fitting = bisect.bisect(caps, room, key=lambda cap: self.allowance.cost(capped(cap)))
        if not fitting and self._pins:
            self._pins = []
            return self._squeezed(cut, room)
        if not fitting:
            logger.warning(
                "The prompt and the newest reply pass the history's budget and are sent whole, "
                "with hardly any of the tool results. Raise the hook's max_tokens= if you can."
            )
        return capped(caps[max(fitting - 1, 0)])


class Cutter:
    """A hook's budget, and what it measured as each conversation's latest turn began.

    The next turn starts from that, as far as its messages are the same.
    """

    def __init__(self, max_tokens: int, count_tokens: CountTokens) -> None:
        require_count("max_tokens", max_tokens)
        counts = callable(count_tokens) and isinstance(count_tokens("text"), int)
        require(counts, "count_tokens", count_tokens, "a function that gives an int for a string")
        self.max_tokens, self.count_tokens = max_tokens, count_tokens
        self._measured = LastTurns[Cuts]()

    async def ask(
        self,
        ctx: ModelContext,
        request: Request,
        choose: Callable[[Cuts], Awaitable[list[Message]]],
        call_next: NextModel,
    ) -> AssistantMessage:
        """Ask with the messages that `choose` gives, and with fewer if they are too large."""
        # One for each model, or a small model's refusal would shrink requests to its fallback too.
        if (key := (self, ctx.model.name)) not in ctx.scratch:
            history = reversed(state_of(ctx).transcript.messages)
            prompt = next((x for x in history if _source(x) == "prompt"), None)
            ctx.scratch[key] = Cuts(Allowance(self.max_tokens, self.count_tokens), prompt)
        cuts: Cuts = ctx.scratch[key]
        messages, is_first = request.messages, not cuts.messages
        cuts.allowance.start(request)
        if is_first and (found := self._measured.recall(messages)):
            cuts.take_measures(found[1], found[0])
        cuts.update(messages)
        chosen = await choose(cuts)
        if is_first:
            self._measured.keep(messages, cuts.measures_before)
        for _ in range(_MAX_SHRINKS):
            try:
                return await call_next(request.replace(messages=chosen))
            except (ModelError, PayloadTooLargeError) as error:
                if not cuts.allowance.shrink(chosen, error):
                    raise
                cuts.update(messages)
                refused, chosen = chosen, await choose(cuts)
                if chosen == refused:
                    error.next_action = f"The history cannot be cut further. {error.next_action}"
                    raise
        return await call_next(request.replace(messages=chosen))


def _source(message: Message) -> str:
    return message.source if isinstance(message, UserMessage) else ""


def _capped(message: Message, cap: int) -> Message:
    if isinstance(message, ToolResultMessage):
        return attrs.evolve(message, content=shorten(message.content, cap))
    if is_notice(message):
        # Its first parts say that it is not the user's word, and which call it is about.
        parts = message.content
        whole = min(2 if message.call_id else 1, len(parts) - 1)
        return attrs.evolve(message, content=(*parts[:whole], *shorten(parts[whole:], cap)))
    return message


def _size(part: object) -> int:
    if isinstance(part, TextPart):
        return len(part.text.encode())
    # A tiny image still costs many tokens, so make it too large for the smallest cap.
    return max(len(getattr(part, "data", b"")), _LEAST_BYTES + 1)


def shorten(parts: Sequence[Content], max_bytes: int) -> tuple[Content, ...]:
    """Keep the text's head and tail, and as many images and files as `max_bytes` more allow."""
    kept: list[Content] = []
    left = max_bytes
    for part in parts:
        if isinstance(part, TextPart):
            kept.append(part)
        elif _size(part) <= left:
            kept.append(part)
            left -= _size(part)
        else:
            kept.append(TextPart(f"[{part.media_type} left out: no room]"))
    limits = Limits(max_tool_result_bytes=max_bytes, max_tool_binary_bytes=max_bytes)
    return to_content(kept, limits) if kept else ()


class TrimHistory:
    """A hook that leaves the oldest messages out of each request. `result.messages` stays whole.

    Args:
        max_tokens: The budget of a request, instructions and tools included.
        count_tokens: Counts the tokens of a string. By default, one for three bytes.
    """

    def __init__(self, *, max_tokens: int, count_tokens: CountTokens = estimate_tokens) -> None:
        self._cutter = Cutter(max_tokens, count_tokens)

    def __repr__(self) -> str:
        return f"TrimHistory(max_tokens={self._cutter.max_tokens})"

    @cuts_history
    @keeps_reply
    async def around_model(
        self, ctx: ModelContext, request: Request, call_next: NextModel
    ) -> AssistantMessage:
        """Ask with what fits, and with less if the model finds that too long."""

        async def choose(cuts: Cuts) -> list[Message]:
            return cuts.trimmed(cuts.allowance.room)

        return await self._cutter.ask(ctx, request, choose, call_next)
