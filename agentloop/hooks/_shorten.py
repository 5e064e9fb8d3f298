"""Sending only the start and end of a long result, and the tool that reads the rest."""

import re
from collections.abc import Iterable, Sequence

import attrs

from .._tools.context import ToolContext, model_context
from .._tools.definition import tool
from .._tools.search import SEARCH
from .._tools.tools import Tool
from .._turn.hooks import NextModel, before_history, keeps_reply
from .._turn.state import ModelContext, active_agent
from .._values.checks import require_count
from .._values.errors import ConfigError, ToolError
from .._values.messages import AssistantMessage, Content, Message, TextPart, ToolResultMessage
from .._values.notices import is_notice
from .._wire.request import Request
from .._wire.tokens import as_read
from ._last_turns import LastTurns

_READ = "read_result"
_BYTES_PER_TOKEN = 3  # as `estimate_tokens` counts
_NOTE_BYTES = 80  # for the line that ends a page
_AROUND_MATCH = 100
_Messages = tuple[Message, ...]


class ShortenResults:
    """A toolset that sends only the start and end of a long result. The history keeps it whole.

    Args:
        max_tokens: The most that a result's text may take, at three bytes to a token.

    Attributes:
        tools: `read_result`, which pages through or searches any earlier result.
    """

    def __init__(self, max_tokens: int = 2000) -> None:
        require_count("max_tokens", max_tokens, minimum=50)
        self._max_bytes = max_tokens * _BYTES_PER_TOKEN
        self.tools: list[Tool] = [tool(self._read, name=_READ, idempotent=True)]
        self._sent = LastTurns[_Messages]()  # after the first message

    def __repr__(self) -> str:
        return f"ShortenResults(max_tokens={self._max_bytes // _BYTES_PER_TOKEN})"

    @before_history
    @keeps_reply
    async def around_model(
        self, ctx: ModelContext, request: Request, call_next: NextModel
    ) -> AssistantMessage:
        """Ask with the long results shortened, each in the same way at every step."""
        if _READ not in active_agent(ctx).plan.tools:
            raise ConfigError(
                f"ShortenResults is among the hooks of an agent that lacks its tool, {_READ}.",
                next_action="Pass it in tools=, not in hooks=.",
            )
        messages = request.messages
        is_first = self not in ctx.scratch
        seen, sent = self._recall(messages) if is_first else ctx.scratch[self]
        same = len(seen)
        if seen != messages[:same]:  # an outer hook has changed some
            pairs = enumerate(zip(seen, messages, strict=False))
            same = next((n for n, (old, new) in pairs if old != new), len(messages))
        sent = (*sent[:same], *map(self._shortened, messages[same:]))
        ctx.scratch[self] = messages, sent
        if is_first:
            self._sent.keep(messages, lambda end: sent[1:end])
        return await call_next(request if sent == messages else request.replace(messages=sent))

    def _recall(self, messages: _Messages) -> tuple[_Messages, _Messages]:
        """Start from the last turn's copies, which a history hook then knows by identity."""
        if not (found := self._sent.recall(messages)):
            return (), ()
        return found[0], (self._shortened(messages[0]), *found[1])

    def _shortened(self, message: Message) -> Message:
        if isinstance(message, ToolResultMessage):
            # A stand-in's id comes to mean its call's outcome, so its middle could not be read.
            if message.pin or message.name in (_READ, SEARCH) or message.is_background:
                return message
            start = 0
        elif is_notice(message) and message.status and not message.pin:
            start = 2  # it says first that it is not the user's word, and which call it is about
        else:
            return message
        parts = message.content[start:]
        text = _text_of(parts)
        if len(text.encode()) <= self._max_bytes:
            return message

        def note(first: int, last: int) -> str:
            return (
                f"\n[... {last - first} characters left out: "
                f'{_READ}(call_id="{message.call_id}", offset={first}) ...]\n'
            )

        half = max(self._max_bytes - len(note(len(text), 2 * len(text)).encode()), 0) // 2
        head, tail = _head(text, half), _head(text[: -half - 1 : -1], half)[::-1]
        short = TextPart(head + note(len(head), len(text) - len(tail)) + tail)
        media = [part for part in parts if not isinstance(as_read(part), str)]
        return attrs.evolve(message, content=(*message.content[:start], short, *media))

    async def _read(
        self, ctx: ToolContext, call_id: str, offset: int = 0, pattern: str | None = None
    ) -> str:
        """Read or search an earlier tool result that was shortened or is no longer shown.

        Args:
            call_id: The id of the call that gave it.
            offset: The character to start at.
            pattern: Plain text to find, in any case. Gives each match's line, with its offset.
        """
        text = _text_of(_result_of(model_context(ctx).messages, call_id))
        if not 0 <= offset <= len(text):
            raise ToolError(f"The offset must be from 0 to {len(text)}, the result's length.")
        room = self._max_bytes - _NOTE_BYTES
        if pattern:
            return _matches(text, pattern, offset, room)
        page = _head(text[offset : offset + room], room)
        if (end := offset + len(page)) < len(text):
            return f"{page}\n[Of {len(text)} characters. For more, use offset={end}.]"
        return page or "[The result ends here.]"


def _text_of(parts: Iterable[Content]) -> str:
    """What offsets count: all that a model reads as text, which text files are too."""
    return "\n".join([read for read in map(as_read, parts) if isinstance(read, str)])


def _head(text: str, max_bytes: int) -> str:
    return text[:max_bytes].encode()[:max_bytes].decode(errors="ignore")


def _result_of(messages: Sequence[Message], call_id: str) -> Sequence[Content]:
    for message in reversed(messages):
        if isinstance(message, ToolResultMessage) and message.call_id == call_id:
            return message.content
        if is_notice(message) and message.status and message.call_id == call_id:
            return message.content[1:]  # after the heading
    raise ToolError(f"No result has the call id {call_id[:80]!r}. Copy the id exactly.")


def _matches(text: str, pattern: str, offset: int, room: int) -> str:
    finder = re.compile(re.escape(pattern), re.IGNORECASE)
    around = min(_AROUND_MATCH, room // 12)  # so that a small page still reaches the match
    lines: list[str] = []
    while match := finder.search(text, offset):
        before = text[max(match.start() - around, 0) : match.start()].rpartition("\n")[2]
        after = text[match.end() : match.end() + around].partition("\n")[0]
        line = f"[offset {match.start() - len(before)}] {before}{match[0]}{after}"
        if lines and len(line.encode()) > room:
            return "\n".join([*lines, f"[For more matches, use offset={match.start()}.]"])
        lines.append(_head(line, room))
        room -= len(line.encode()) + 1
        # Past what was shown, but not past a match that only begins there.
        offset = max(match.end(), match.end() + len(after) - len(pattern) + 1)
    return "\n".join(lines) or "No match. The pattern is plain text, not a regular expression."
