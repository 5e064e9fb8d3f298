"""Hooks that ship: guards, and two that keep a long history within a model's context."""

from .._turn.guards import Guard
from ._allowance import CountTokens
from ._compact import CompactHistory
from ._cutting import TrimHistory

__all__ = ["CompactHistory", "CountTokens", "Guard", "TrimHistory"]
