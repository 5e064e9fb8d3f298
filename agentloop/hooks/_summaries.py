"""Writing a summary in bounded pieces, and finding it again in a later turn."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence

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


def _digests(messages: Sequence[Message]) -> Iterator[bytes]:
    """For each message, a digest of it and of all the messages before it."""
    running = hashlib.sha256()
    for message in messages:
        media = [part.data for part in message.content if isinstance(part, ImagePart | FilePart)]
        for data in _as_text(message).encode(errors="surrogatepass"), *media:
            running.update(hashlib.sha256(data).digest())
        yield running.digest()


class Summaries:
    """The most recently used summaries, each under a digest of all the messages that it covers.

    A digest finds a history again after a store or a dump has rebuilt it, and keeps no message
    alive. A history finds a summary only if it holds everything that the summariser read.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._by_digest: OrderedDict[bytes, str] = OrderedDict()  # the next to be dropped first

    def keep(self, covered: Sequence[Message], summary: str, *, replaces: int) -> None:
        """`replaces` is how many of the messages the summary before this one covered."""
        digests = list(_digests(covered))
        # The older summary goes first, but not yet: another branch of the history may need it.
        if replaces and digests[replaces - 1] in self._by_digest:
            self._by_digest.move_to_end(digests[replaces - 1], last=False)
        self._by_digest[digests[-1]] = summary
        if len(self._by_digest) > self._capacity:
            self._by_digest.popitem(last=False)

    def find(self, messages: Sequence[Message]) -> tuple[int, str]:
        """How many of the first messages have a summary, and its text."""
        for count, digest in reversed(list(enumerate(_digests(messages[:-1]), 1))):
            if digest in self._by_digest:
                self._by_digest.move_to_end(digest)
                return count, self._by_digest[digest]
        return 0, ""
