"""Finding tools by what they do, with SQLite's full-text search."""

import re
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence

from .tools import Tool

_MAX_QUERY_WORDS = 32


# A match on one of these alone would put a useless tool on offer for the whole conversation.
_FILLER = {"a", "an", "the", "to", "of", "at", "for", "from", "with", "and", "or", "is", "are"}
_FILLER |= {"it", "this", "that", "my", "i", "me", "what", "which", "how"}
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")


def _words(text: str) -> list[str]:
    """A word in camel case counts whole and in parts: "github" finds GitHub, "user" getUser."""
    words = []
    for word in re.findall(r"[^\W_]+", text):
        parts = _HUMP.split(word)
        words += [word, *parts] if len(parts) > 1 else parts
    return [word for word in words if word.lower() not in _FILLER]


def _parameters(tool: Tool) -> Iterator[str]:
    """Their names, descriptions and choices, which often say what a terse description does not."""
    properties = tool.schema.get("properties")
    for name, schema in properties.items() if isinstance(properties, Mapping) else ():
        yield name
        if isinstance(schema, Mapping):
            yield f"{schema.get('description', '')} {schema.get('enum', '')}"


class ToolIndex:
    def __init__(self, tools: Sequence[Tool]) -> None:
        import sqlite3

        self._tools = tools
        self._lock = threading.Lock()  # an agent may serve several threads
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self._db.execute(
            "CREATE VIRTUAL TABLE tools USING fts5(name, about, parameters, tokenize=porter)"
        )
        rows = ((tool.name, tool.description, " ".join(_parameters(tool))) for tool in tools)
        self._db.executemany(
            "INSERT INTO tools VALUES (?, ?, ?)",
            ([" ".join(_words(text)) for text in row] for row in rows),
        )
        weakref.finalize(self, self._db.close)

    def search(self, query: str) -> list[Tool]:
        """Those that share a word with the query, the best first."""
        # Quoted, so that no word of the model's is read as search syntax.
        terms = " OR ".join(f'"{word}"' for word in _words(query)[:_MAX_QUERY_WORDS])
        if not terms:
            return []
        sql = "SELECT rowid FROM tools WHERE tools MATCH ? ORDER BY bm25(tools, 3, 1, 0.3), rowid"
        with self._lock:
            return [self._tools[row[0] - 1] for row in self._db.execute(sql, [terms])]
