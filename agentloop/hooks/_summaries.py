"""Writing a summary in bounded pieces, and finding it again in a later turn."""

import weakref
from collections.abc import Sequence
from typing import TypeAlias

from .._turn.agent import Agent
from .._values.errors import AgentloopError
from .._values.messages import (
    FilePart,
    ImagePart,
    Message,
    TextPart,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    text_of,
)
from .._wire.media import file_as_text
from ._allowance import CountTokens
from ._cutting import shorten

_MAX_PIECES = 8
_Refs: TypeAlias = tuple[weakref.ref[Message], ...]


def clip(text: str, max_tokens: float, count_tokens: CountTokens) -> str:
    """`text` without as much of its middle as it takes to fit."""
    clipped, size = text, len(text.encode())
    while size > 1 and (tokens := count_tokens(clipped)) > max_tokens:
        size = max(1, int(size * 0.95 * max_tokens / max(tokens, 1)))
        clipped = text_of(shorten([TextPart(text)], size))
    return clipped


def _as_text(message: Message) -> str:
    """The message as plain text, so that the summariser needs no support for tools or media."""
    if isinstance(message, ToolResultMessage):
        lines = [f"[result of {message.name}: {message.status}]"]
    else:
        lines = ["[user]" if isinstance(message, UserMessage) else "[assistant]"]
    for part in message.content:
        if isinstance(part, TextPart):
            lines.append(part.text)
        elif isinstance(part, ToolCall):
            lines.append(f"[calls {part.name}] {part.arguments_json}")
        elif isinstance(part, ImagePart | FilePart):
            lines.append(file_as_text(part) or f"[{part.media_type}]")
    return "\n".join(lines)


def _pieces(messages: Sequence[Message], max_tokens: float, count: CountTokens) -> list[str]:
    """Split the transcript into requests, newest first, so that any excess drops the oldest."""
    pieces: list[list[str]] = [[]]
    left = max_tokens
    for message in reversed(messages):
        text = clip(_as_text(message), max_tokens / 2, count) + "\n\n"
        tokens = count(text)
        if tokens > left:
            if len(pieces) == _MAX_PIECES:
                pieces[-1].append("[earlier messages are left out]\n")
                break
            pieces.append([])
            left = max_tokens
        pieces[-1].append(text)
        left -= tokens
    return ["".join(reversed(piece)) for piece in reversed(pieces) if piece]


async def write_summary(
    writer: Agent,
    summary: str,
    messages: Sequence[Message],
    *,
    max_input_tokens: float,
    max_summary_tokens: float,
    count_tokens: CountTokens,
) -> str:
    """Extend `summary`, which may be empty, to cover `messages` too."""
    max_summary_tokens = min(max_summary_tokens, max_input_tokens / 4)
    wish = f"Write the new summary, in at most {max(int(max_summary_tokens / 2), 1)} words."
    fixed = count_tokens(f"{writer.instructions}{wish}") + 40  # 40 for the prompt's tags
    room = max(max_input_tokens - max_summary_tokens - fixed, max_input_tokens / 4)
    summary = clip(summary, max_summary_tokens, count_tokens)
    for piece in _pieces(messages, room, count_tokens):
        result = await writer.run(
            f"<summary>\n{summary}\n</summary>\n<transcript>\n{piece}</transcript>\n{wish}"
        )
        if result.finish_reason == "refusal" or not result.output.strip():
            raise AgentloopError(
                "The model gave no summary.",
                code="no_summary",
                next_action="Give CompactHistory another model.",
            )
        summary = clip(result.output.strip(), max_summary_tokens, count_tokens)
    return summary


class Summaries:
    """Each summary is kept only while the caller keeps every message that it covers."""

    def __init__(self) -> None:
        self._by_last: dict[int, tuple[_Refs, str]] = {}

    def keep(self, covered: Sequence[Message], summary: str, *, replaces: int) -> None:
        """`replaces` is how many of the messages the summary before this one covered."""
        entries, key = self._by_last, id(covered[-1])

        def forget(_: object) -> None:
            entries.pop(key, None)

        if replaces:
            entries.pop(id(covered[replaces - 1]), None)
        entries[key] = tuple(weakref.ref(message, forget) for message in covered), summary

    def find(self, messages: Sequence[Message]) -> tuple[int, str]:
        """How many of the first messages have a summary, and its text."""
        for count in range(len(messages) - 1, 0, -1):
            refs, summary = self._by_last.get(id(messages[count - 1]), ((), ""))
            # All of them, by identity: no conversation may be given another's summary.
            if len(refs) == count and all(r() is m for r, m in zip(refs, messages, strict=False)):
                return count, summary
        return 0, ""
