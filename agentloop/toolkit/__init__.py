"""Bounded helpers for tool authors: HTTP bodies, paged APIs and commands."""

from .._values.text import DecodedText, decode_text
from ._bodies import read_bytes, read_json
from ._commands import CommandResult, run_command
from ._pages import FetchPage, collect_items, iter_items

__all__ = [
    "CommandResult",
    "DecodedText",
    "FetchPage",
    "collect_items",
    "decode_text",
    "iter_items",
    "read_bytes",
    "read_json",
    "run_command",
]
