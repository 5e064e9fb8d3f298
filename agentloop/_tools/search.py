"""The toolset that hides deferred tools until they are found, by SQLite's full-text search."""

import functools
import itertools
import re
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from .._wire.found_tools import SEARCH as SEARCH
from .._wire.found_tools import DeferredSpec, SearchSpec, names_found
from .._wire.request import ToolSpec
from .context import ToolContext, model_context
from .definition import tool
from .tools import Tool, is_enabled

_MAX_QUERY_WORDS = 32
_MAX_MATCHES = 8
_MAX_SUMMARY = 200
# A match on one of these alone would put a useless tool on offer for the whole conversation.
_FILLER = {"a", "an", "the", "to", "of", "at", "for", "from", "with", "and", "or", "is", "are"}
_FILLER |= {"it", "this", "that", "my", "i", "me", "what", "which", "how"}
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")


class ToolSearch:
    """The deferred tools, each enabled only once it is found, and the tool that finds them."""

    def __init__(self, deferred: Sequence[Tool]) -> None:
        self._deferred = deferred
        self._index = functools.cache(lambda: _Index(deferred))

    @property
    def tools(self) -> list[Tool]:
        hidden = [
            _marked(each, DeferredSpec, enabled=functools.partial(_is_found, each))
            for each in self._deferred
        ]
        return [*hidden, _marked(tool(self.search, name=SEARCH, idempotent=True), SearchSpec)]

    async def search(self, ctx: ToolContext, query: str) -> str:
        """Find more tools. Many are hidden until found: search before you say that you cannot.

        Args:
            query: Keywords for what the tool does, such as "create calendar event". Spell out
                abbreviations. If no result fits, search again with synonyms.
        """
        context = model_context(ctx)
        enabled = (each for each in self._index().search(query) if is_enabled(each, context))
        lines = [
            f"- {each.name}: {' '.join(each.description.split())[:_MAX_SUMMARY]}"
            for each in itertools.islice(enabled, _MAX_MATCHES)
        ]
        if not lines:
            return "No tool matches. Try other words."
        return "\n".join(["You can now call these tools:", *lines])


def _marked(each: Tool, kind: type[ToolSpec], **changes: Any) -> Tool:
    spec = kind(name=each.name, description=each.description, schema=each.schema)
    return attrs.evolve(each, spec=spec, **changes)


def _is_found(each: Tool, ctx: Any) -> bool:
    step, found = ctx.scratch.get(ToolSearch, (None, ()))
    if step != ctx.step:  # once for each step, and not for each of hundreds of tools
        found = {name for message in ctx.messages for name in names_found(message)}
        ctx.scratch[ToolSearch] = ctx.step, found
    return each.name in found and is_enabled(each, ctx)


def _words(text: str) -> list[str]:
    """A word in camel case counts whole and in parts: "github" finds GitHub, "user" getUser."""
    words = []
    for word in re.findall(r"[^\W_]+", text):
        parts = _HUMP.split(word)
        words += [word, *parts] if len(parts) > 1 else parts
    return [word for word in words if word.lower() not in _FILLER]


def _parameters(each: Tool) -> Iterator[str]:
    """Their names, descriptions and choices, which often say what a terse description does not."""
    properties = each.schema.get("properties")
    for name, schema in properties.items() if isinstance(properties, Mapping) else ():
        yield name
        if isinstance(schema, Mapping):
            yield f"{schema.get('description', '')} {schema.get('enum', '')}"


class _Index:
    def __init__(self, tools: Sequence[Tool]) -> None:
        import sqlite3

        self._tools = tools
        self._lock = threading.Lock()  # an agent may serve several threads
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self._db.execute(
            "CREATE VIRTUAL TABLE tools USING fts5(name, about, parameters, tokenize=porter)"
        )
        rows = ((each.name, each.description, " ".join(_parameters(each))) for each in tools)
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
