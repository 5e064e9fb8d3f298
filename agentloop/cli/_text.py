"""Other people's text, made safe for a terminal."""

import re

# Control codes, line separators, lone surrogates, and the marks that reorder text.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line, with each control character spelled out as its escape."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\t", " "))


def printable_lines(text: str) -> str:
    """As `printable`, but line feeds and tabs stay."""
    return _UNSAFE.sub(
        lambda match: match[0] if match[0] in "\n\t" else printable(match[0]),
        text.replace("\r\n", "\n"),
    )


def printable_json(document: str) -> str:
    """Compact JSON with the same value, and no character that a terminal would obey."""
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", document)
