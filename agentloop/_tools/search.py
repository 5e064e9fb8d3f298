"""Finding tools by what they do, with SQLite's full-text search."""

import re
import threading
import weakref
from collections.abc import Sequence

from .tools import Tool

_MAX_QUERY_WORDS = 32


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text))


class ToolIndex:
    def __init__(self, tools: Sequence[Tool]) -> None:
        import sqlite3

        self._tools = tools
        self._lock = threading.Lock()  # an agent may serve several threads
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self._db.execute("CREATE VIRTUAL TABLE tools USING fts5(name, about, tokenize=porter)")
        self._db.executemany(
            "INSERT INTO tools VALUES (?, ?)",
            [(" ".join(_words(tool.name)), " ".join(_words(tool.description))) for tool in tools],
        )
        weakref.finalize(self, self._db.close)

    def search(self, query: str) -> list[Tool]:
        """Those that share a word with the query, the best first."""
        # Quoted, so that no word of the model's is read as search syntax.
        terms = " OR ".join(f'"{word}"' for word in _words(query)[:_MAX_QUERY_WORDS])
        if not terms:
            return []
        sql = "SELECT rowid FROM tools WHERE tools MATCH ? ORDER BY bm25(tools, 3, 1), rowid"
        with self._lock:
            return [self._tools[row[0] - 1] for row in self._db.execute(sql, [terms])]
