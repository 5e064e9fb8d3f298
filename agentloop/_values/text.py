"""Text from bytes, the same whatever else is installed."""

import codecs

import attrs

# Latin-1, by a name that nobody uses. It fits any bytes, so bs4 never gets as far as asking
# chardet or charset-normalizer, which may or may not be installed.
_NOTHING_FITS = "iso-ir-100"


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


def split_mark(data: bytes) -> tuple[bytes, str | None, bytes]:
    """The byte order mark, the encoding that it names, and the rest."""
    from bs4.dammit import EncodingDetector

    rest, marked = EncodingDetector.strip_byte_order_mark(data[:4].ljust(4))  # it needs four
    return data[: 4 - len(rest)], marked, data[4 - len(rest) :]


def decode_text(data: bytes, charset: str | None = None, *, guess: bool = True) -> DecodedText:
    """Read bytes by their byte order mark, or else as UTF-8, `charset` or Windows-1252.

    Args:
        data: The bytes.
        charset: The encoding that they are said to have.
        guess: If false, bytes with no mark are read only as `charset`, which is UTF-8 by default.
    """
    from bs4 import UnicodeDammit  # slow to import, and most programs never get here

    bom, marked, body = split_mark(data)
    named = marked or charset or "utf-8"
    if not body:  # bs4 would log a warning
        return DecodedText("", marked or charset or "utf-8", bom)
    # Seven-bit bytes are no sign of UTF-8: they may be ISO-2022 or UTF-16.
    first = "utf-8" if guess and not marked and not body.isascii() else named
    encodings = [first, named, "cp1252"] if guess and not marked else [named]
    read = UnicodeDammit(body, [*encodings, _NOTHING_FITS])
    if read.original_encoding == _NOTHING_FITS:
        return DecodedText(body.decode(marked or "utf-8", "replace"), None, bom)
    encoding = codecs.lookup(read.original_encoding or named).name
    return DecodedText(read.unicode_markup or "", encoding, bom)
