"""Bounded helpers for tool authors: HTTP bodies, paged APIs and commands."""

from ._bodies import read_bytes, read_json
from ._commands import CommandResult, run_command
from ._pages import FetchPage, collect_items, iter_items

__all__ = [
    "CommandResult",
    "FetchPage",
    "collect_items",
    "iter_items",
    "read_bytes",
    "read_json",
    "run_command",
]
