"""Text from bytes, in whichever encoding they were saved."""

import codecs
from json import detect_encoding
from typing import NamedTuple


class Decoded(NamedTuple):
    text: str
    encoding: str  # as `codecs.lookup` names it
    is_damaged: bool  # no encoding fitted, so the text is Unicode with U+FFFD for some bytes


def decode_text(data: bytes, legacy: str | None = None) -> Decoded:
    """Read `data` as Unicode if it is that, or else as `legacy`, or else as Windows-1252."""
    return decode_as(data, detect_encoding(data), legacy or "cp1252", "cp1252")


def decode_as(data: bytes, *encodings: str) -> Decoded:
    """Read `data` as its byte order mark says, or else in the first of `encodings` that fits."""
    from bs4 import UnicodeDammit  # slow to import, and most programs never get here

    unicode = detect_encoding(data)
    lossy = data.decode(unicode, "replace")
    # bs4 logs a warning for bytes that hold no text, but not for an empty string. "charmap" fits
    # any bytes, so bs4 never goes on to ask whichever detector happens to be installed.
    read = UnicodeDammit(lossy and data, user_encodings=[*encodings, "charmap"])  # type: ignore[arg-type]
    used = read.original_encoding or "utf-8"
    if used == "charmap" or read.detector.sniffed_encoding not in (None, used):
        return Decoded(lossy, unicode, is_damaged=True)
    return Decoded(read.unicode_markup or "", codecs.lookup(used).name, is_damaged=False)
