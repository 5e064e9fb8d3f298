"""Text from bytes, in whichever encoding they were saved."""

import codecs
from json import detect_encoding
from typing import NamedTuple


class Decoded(NamedTuple):
    text: str
    encoding: str  # as `codecs.lookup` names it
    is_damaged: bool  # no encoding fitted, so U+FFFD stands for some bytes


def decode_text(data: bytes, legacy: str | None = None) -> Decoded:
    """Read `data` as Unicode if it is that, or else as `legacy`, or else as Windows-1252."""
    from bs4 import UnicodeDammit  # slow to import, and most programs never get here

    encodings = [detect_encoding(data), legacy or "cp1252", "cp1252"]
    # bs4 logs a warning for empty bytes, but not for an empty string.
    read = UnicodeDammit(data or "", user_encodings=encodings)  # type: ignore[arg-type]
    text = read.unicode_markup or ""
    encoding = codecs.lookup(read.original_encoding or "utf-8").name
    return Decoded(text, encoding, bool(text) and read.contains_replacement_characters)
