"""Durable conversations: their messages, a journal of each turn's events, and recovery."""

from ._reads import ConversationRecord, StoredEvent, StoredMessage, TurnRecord
from ._store import Store, open_store

__all__ = [
    "ConversationRecord",
    "Store",
    "StoredEvent",
    "StoredMessage",
    "TurnRecord",
    "open_store",
]
