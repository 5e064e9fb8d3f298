"""Leaving old messages out of a request: where a history may be cut, and what is sent then.

A cut is the index of a user message or a reply, never of a result, so calls keep their results.
A notice counts as a result: it goes with what it follows, and may be shortened.
"""

import bisect
import itertools
from collections.abc import Sequence

import attrs

from .._tools.results import to_content
from .._turn.hooks import NextModel, cuts_history, keeps_reply
from .._turn.state import ModelContext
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
from ._allowance import Allowance, CountTokens, allowance_for, ask_within, check_options

_OPENING = UserMessage("[The start of this conversation is left out.]")
_LEAST_BYTES = 120  # a shortened result keeps the note that says so, and a few words


def is_result(message: Message) -> bool:
    return isinstance(message, ToolResultMessage) or is_notice(message)


class Cuts:
    """The ways to cut one request's messages so that they fit an allowance.

    Attributes:
        places: Every possible cut, in order.
    """

    def __init__(
        self, ctx: ModelContext, hook: object, messages: Sequence[Message], allowance: Allowance
    ) -> None:
        self.messages = messages
        self.allowance = allowance
        self.places = [i for i, m in enumerate(messages) if not is_result(m)]
        self._users = [i for i in self.places if isinstance(messages[i], UserMessage)]
        if messages and is_notice(messages[0]):
            self.places.insert(0, 0)  # it follows nothing
        self._before = [0.0, *itertools.accumulate(allowance.cost([m]) for m in messages)]
        self._prompts = self._find_prompts(ctx, hook)

    def _find_prompts(self, ctx: ModelContext, hook: object) -> list[int]:
        """The turn's prompt, and the user messages that have followed it."""
        users = [self.messages[index] for index in self._users]
        if not users:
            return []
        asked = [user for user in users if getattr(user, "source", "") == "prompt"]
        prompt = ctx.scratch.setdefault((hook, "prompt"), (asked or users)[-1])
        # An outer hook may have copied the messages, so fall back from identity to equality.
        found = [n for n, user in enumerate(users) if user is prompt] or [
            n for n, user in enumerate(users) if user == prompt
        ]
        return self._users[found[-1] if found else -1 :]

    def cost_from(self, cut: int) -> float:
        return self._before[-1] - self._before[cut]

    def kept_before(self, cut: int) -> list[Message]:
        """The turn's prompts, or else the question that the reply at `cut` is answering."""
        if cut == 0:
            return []
        kept = [index for index in self._prompts if index < cut]
        if kept or isinstance(self.messages[cut], UserMessage):
            return [self.messages[index] for index in kept]
        earlier = bisect.bisect(self._users, cut)
        return [self.messages[self._users[earlier - 1]] if earlier else _OPENING]

    def after(self, cut: int) -> list[Message]:
        return [*self.kept_before(cut), *self.messages[cut:]]

    def fits(self, cut: int, room: float) -> bool:
        left = room - self.cost_from(cut)
        return left >= 0 and self.allowance.cost(self.kept_before(cut)) <= left

    def trimmed(self, room: float, *, start: int = 0) -> list[Message]:
        """What is left after the earliest cut that fits.

        The history is divided from its start into strides of half of `room`, and only the first
        cut in each is tried. Later requests then choose the same cut until the history has grown
        by a stride; a cut that moved at every step would defeat the provider's prompt cache.
        """
        stride, tried = max(room / 2, 1), -1.0
        for cut in self.places:
            mark = self._before[cut] // stride
            if cut >= start and mark > tried:
                tried = mark
                if self.fits(cut, room):
                    return self.after(cut)
        # Even the last stride is too large, so try every cut.
        for cut in self.places:
            if cut >= start and self.fits(cut, room):
                return self.after(cut)
        return self._squeezed(self.after(self.places[-1]), room) if self.places else []

    def _squeezed(self, messages: list[Message], room: float) -> list[Message]:
        """Shorten the largest results until all fits."""

        def capped(cap: int) -> list[Message]:
            return [_capped(m, cap) for m in messages]

        largest = max(sum(map(_size, m.content)) for m in messages)
        caps = range(_LEAST_BYTES, max(largest, _LEAST_BYTES) + 1)
        fitting = bisect.bisect(caps, room, key=lambda cap: self.allowance.cost(capped(cap)))
        if not fitting:
            logger.warning(
                "The prompt and the newest reply pass the history's budget and are sent whole, "
                "with hardly any of the tool results. Raise the hook's max_tokens= if you can."
            )
        return capped(caps[max(fitting - 1, 0)])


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
        check_options(max_tokens, count_tokens)
        self._max_tokens = max_tokens
        self._count_tokens = count_tokens

    def __repr__(self) -> str:
        return f"TrimHistory(max_tokens={self._max_tokens})"

    @cuts_history
    @keeps_reply
    async def around_model(
        self, ctx: ModelContext, request: Request, call_next: NextModel
    ) -> AssistantMessage:
        """Ask with what fits, and with less if the model finds that too long."""
        allowance = allowance_for(ctx, self, self._max_tokens, self._count_tokens)

        async def fit() -> list[Message]:
            return Cuts(ctx, self, request.messages, allowance).trimmed(allowance.room)

        return await ask_within(allowance, request, fit, call_next)
