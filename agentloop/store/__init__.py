"""Durable conversations: their messages, a journal of each turn's events, and recovery."""

from ._reads import ConversationRecord, StoredEvent, StoredMessage, TurnRecord
from ._store import Store, open_store
from ._usage import UsageRecord

__all__ = [
    "ConversationRecord",
    "Store",
    "StoredEvent",
    "StoredMessage",
    "TurnRecord",
    "UsageRecord",
    "open_store",
]
