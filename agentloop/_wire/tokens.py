"""Guessing token counts, where no provider has given them."""

import math
import re
from collections.abc import Callable

from .._values import json
from .._values.messages import (
    Content,
    FilePart,
    ImagePart,
    Message,
    ProviderData,
    ProviderPart,
    ReplyPart,
    ToolCall,
)
from .media import file_as_text, is_image
from .request import Request

FRAME_TOKENS = 4  # a message's role, id and punctuation
_IMAGE_TOKENS = 1600  # providers scale an image down, so its bytes say little
_PAGE_TOKENS = 2500  # a PDF's page is read both as text and as an image
# What a server says about a reply. It is kept for the caller, and no model wrote it or reads it.
_REMARKS = frozenset(("searchEntryPoint", "promptFeedback", "finishReason", "stop_details"))


def is_for_caller(data: ProviderData) -> bool:
    return not _REMARKS.isdisjoint(data)


def tokens_in_bytes(size: int) -> int:
    return math.ceil(size / 3)


def estimate_tokens(text: str) -> int:
    """Overestimates English, and is about right for code, JSON and Chinese."""
    return tokens_in_bytes(len(text.encode()))


def fixed_tokens(request: Request, count: Callable[[str], int]) -> int:
    """What the instructions and the schemas take."""
    tools = [[tool.name, tool.description, tool.schema] for tool in request.tools]
    schemas = [json.dumps(item).decode() for item in (*tools, request.output_schema) if item]
    return sum(map(count, [json.mend_surrogates(request.instructions), *schemas]))


def as_read(part: Content | ReplyPart) -> str | ImagePart | FilePart:
    """The text that a model reads for a part, or the part itself if it is not text."""
    if isinstance(part, ImagePart | FilePart):
        return file_as_text(part) or part
    if isinstance(part, ToolCall):
        return f"{part.name} {part.arguments_json}"
    if isinstance(part, ProviderPart):
        return "" if is_for_caller(part.provider_data) else json.dumps(part.provider_data).decode()
    return part.text


def media_tokens(part: ImagePart | FilePart) -> int:
    if is_image(part):
        return _IMAGE_TOKENS
    # Guess from the size if no page is found: the PDF is compressed, or the file is no PDF.
    pages = sum(1 for _ in re.finditer(rb"/Type\s?/Page\b", part.data))
    return _PAGE_TOKENS * (pages or 1 + len(part.data) // 100_000)


class InputEstimator:
    """Estimates one turn's requests. Of a history that only grew, it reads only what is new."""

    def __init__(self) -> None:
        self._messages: tuple[Message, ...] = ()
        self._tokens = 0

    def estimate(self, request: Request) -> int:
        if request.messages[: len(self._messages)] != self._messages:
            self._messages, self._tokens = (), 0
        for message in request.messages[len(self._messages) :]:
            self._tokens += FRAME_TOKENS + sum(
                estimate_tokens(read) if isinstance(read, str) else media_tokens(read)
                for read in map(as_read, message.content)
            )
        self._messages = request.messages
        return self._tokens + fixed_tokens(request, estimate_tokens)
