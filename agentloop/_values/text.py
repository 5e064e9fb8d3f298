"""Text from bytes, in whichever encoding they were saved."""

from json import detect_encoding
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bs4 import UnicodeDammit


def decode_text(data: bytes, legacy: str | None = None, *, only: str = "") -> "UnicodeDammit":
    """Read `data` by its byte order mark, or else as `only`, or as Unicode, `legacy` or cp1252."""
    from bs4 import UnicodeDammit  # slow to import, and most programs never get here

    encodings = [only] if only else [detect_encoding(data), legacy or "cp1252", "cp1252"]
    return UnicodeDammit(data, user_encodings=encodings)
