"""Text from bytes, the same whatever else is installed."""

import codecs

import attrs

# Latin-1, by a name that nobody uses. It fits any bytes, so bs4 never gets as far as asking
# chardet or charset-normalizer, which may or may not be installed.
_NOTHING_FITS = "iso-ir-100"
# bs4 logs these as undecodable, and misses a mark that has nothing after it.
_EMPTY_FILES = {b"": None} | {
    "\ufeff".encode(name): name
    for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
}


@attrs.frozen
class DecodedText:
    """What `decode_text` read.

    Attributes:
        text: Without its byte order mark.
        encoding: Python's name for it. `None` if none fits; `text` then has U+FFFD for bad bytes.
        bom: The byte order mark, if there was one.
    """

    text: str
    encoding: str | None
    bom: bytes


def decode_text(data: bytes, charset: str | None = None, *, guess: bool = True) -> DecodedText:
    """Read bytes by their byte order mark, or else as UTF-8, `charset` or Windows-1252.

    Args:
        data: The bytes.
        charset: The encoding that they are said to have.
        guess: If false, bytes with no mark are read only as `charset`, which is UTF-8 by default.
    """
    from bs4 import UnicodeDammit  # slow to import, and most programs never get here

    named = charset or "utf-8"
    if data in _EMPTY_FILES:
        return DecodedText("", _EMPTY_FILES[data] or named, data)
    # Seven-bit bytes are no sign of UTF-8: they may be ISO-2022 or UTF-16.
    encodings = [named if data.isascii() else "utf-8", named, "cp1252"] if guess else [named]
    read = UnicodeDammit(data, user_encodings=[*encodings, _NOTHING_FITS])
    bom, marked = data[: len(data) - len(read.markup)], read.detector.sniffed_encoding
    found = read.original_encoding or _NOTHING_FITS
    if found == _NOTHING_FITS or marked not in (None, found):
        return DecodedText(read.markup.decode(marked or "utf-8", "replace"), None, bom)
    return DecodedText(read.unicode_markup or "", codecs.lookup(found).name, bom)
