"""Durable conversations: their messages, a journal of each turn's events, and recovery."""

from ._records import StoredEvent, StoredMessage, TurnRecord
from ._store import Store, open_store

__all__ = ["Store", "StoredEvent", "StoredMessage", "TurnRecord", "open_store"]
