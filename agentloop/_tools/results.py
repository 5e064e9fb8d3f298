"""From what a tool returned to the parts that the model is sent."""

from typing import Any

import attrs

from .._values import json
from .._values.errors import ToolError, format_size
from .._values.limits import Limits
from .._values.log import logger
from .._values.messages import Content, TextPart


class PartsWithData(list[Content]):
    """Parts for a model, and the same as plain `data` for a program."""

    data: object


def to_content(value: object, limits: Limits) -> tuple[Content, ...]:
    """Raises `ToolError` if it has no JSON form, or if binary parts pass their cap."""
    if type(value) is str and value.isascii() and len(value) <= limits.max_tool_result_bytes:
        return (TextPart(value),)  # the usual result, which needs none of the work below
    parts = _as_parts(value, limits.max_tool_result_bytes)
    size = sum([len(part.data) for part in parts if not isinstance(part, TextPart)])
    if size > limits.max_tool_binary_bytes:
        raise ToolError(
            f"The tool ran, but its images and files came to {format_size(size)}, "
            f"past the cap of {format_size(limits.max_tool_binary_bytes)}.",
            code="max_tool_binary_bytes_exceeded",
            details={"max_bytes": limits.max_tool_binary_bytes, "observed_bytes": size},
            next_action="Ask for less, or raise Limits(max_tool_binary_bytes=...).",
        )
    return _shortened(parts, limits.max_tool_result_bytes)


def uncut(value: object, limits: Limits) -> tuple[Content, ...]:
    """What tool hooks see of a value: far more than a history keeps, but still within a cap."""
    cap = max(limits.max_tool_result_bytes * 2, limits.max_response_bytes)
    return _shortened(_as_parts(value, cap), cap)


def form_of(value: object, content: tuple[Content, ...], limits: Limits) -> Any:
    """The `form` of a result whose `uncut` content is this."""
    if (
        sum(_size(x.text) for x in content if isinstance(x, TextPart))
        > limits.max_tool_result_bytes
    ):
        return "cut"
    items = value if isinstance(value, list | tuple) else ()
    is_text = isinstance(value, str | Content) or any(isinstance(x, Content) for x in items)
    return None if is_text else "json"


def _as_parts(value: object, cap: int) -> tuple[Content, ...]:
    if isinstance(value, list | tuple) and any(isinstance(item, Content) for item in value):
        return tuple([_as_part(item, cap) for item in value])
    return (_as_part(value, cap),)


def _as_part(value: object, cap: int) -> Content:
    if isinstance(value, Content):
        return value
    if isinstance(value, str):
        return TextPart(str.__str__(value))  # a subclass's plain text, such as a StrEnum's value
    try:
        return TextPart(json.dumps_abridged(value, cap).decode())
    except TypeError as error:
        logger.error("A tool returned a value that has no JSON form", exc_info=error)
        raise ToolError(
            "The tool ran, but its result could not be encoded as JSON (TypeError). "
            "Do not repeat it; tell the user."
        ) from None


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _head(text: str, size: int) -> str:
    return text[:size].encode()[:size].decode(errors="ignore") if size > 0 else ""


def _tail(text: str, size: int) -> str:
    return text[-size:].encode()[-size:].decode(errors="ignore") if size > 0 else ""


def _shortened(parts: tuple[Content, ...], cap: int) -> tuple[Content, ...]:
    """Cut the middle out of the text, taken as one across all parts."""
    sizes = [_size(part.text) if isinstance(part, TextPart) else 0 for part in parts]
    total = sum(sizes)
    if total <= cap:
        return parts
    marker = f"\n[... middle left out: the whole text is {total:,} bytes ...]\n"
    marker = marker if len(marker) <= cap else ""
    room = cap - len(marker)
    head_end, tail_start = room - room // 2, total - room // 2
    kept: list[Content] = []
    end = 0
    for part, size in zip(parts, sizes, strict=True):
        start, end = end, end + size
        if not isinstance(part, TextPart) or end <= head_end or start >= tail_start:
            kept.append(part)
            continue
        text = _head(part.text, head_end - start) + marker + _tail(part.text, end - tail_start)
        marker = ""
        if text:
            kept.append(attrs.evolve(part, text=text))
    return tuple(kept)
