"""Hooks that ship: guards, and those that keep a long history within a model's context."""

from .._turn.guards import Guard
from ._allowance import CountTokens
from ._compact import CompactHistory
from ._cutting import TrimHistory
from ._shorten import ShortenResults

__all__ = ["CompactHistory", "CountTokens", "Guard", "ShortenResults", "TrimHistory"]
