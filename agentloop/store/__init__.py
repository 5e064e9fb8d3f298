"""Durable conversations: their messages, a journal of each turn's events, and recovery."""

from ._opening import open_store
from ._records import ConversationRecord, StoredEvent, StoredMessage, TurnRecord
from ._store import Store

__all__ = [
    "ConversationRecord",
    "Store",
    "StoredEvent",
    "StoredMessage",
    "TurnRecord",
    "open_store",
]
