"""Which tools a step has: those that are enabled, and of the deferred ones, those found so far."""

import functools
import inspect
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from .._tools.definition import tool
from .._tools.search import ToolIndex
from .._tools.tools import Tool
from .._values.errors import ConfigError
from .._values.messages import Message, ToolResultMessage
from ..models._protocol import Model
from .family import current_parent
from .hooks import ModelContext

_SEARCH = "search_tools"
_MAX_MATCHES = 8
_MAX_SUMMARY = 200
# A search's result is the only record of what it found, so this is a stored format.
_FOUND = re.compile(r"^- ([\w-]+):", re.MULTILINE)


def offered_tools(tools: Mapping[str, Tool], context: ModelContext[Any]) -> Mapping[str, Tool]:
    found = _found_in(context.messages)
    return {
        name: each
        for name, each in tools.items()
        if (name in found or not each.deferred) and _is_enabled(each, context)
    }


def _found_in(messages: Iterable[Message]) -> set[str]:
    return {
        name
        for message in messages
        if isinstance(message, ToolResultMessage) and message.name == _SEARCH
        if message.status == "ok"
        for name in _FOUND.findall(message.text)
    }


def _is_enabled(each: Tool, context: ModelContext[Any]) -> bool:
    verdict: object = each.enabled is None or each.enabled(context)
    if inspect.iscoroutine(verdict):  # which would always count as true
        verdict.close()
        raise ConfigError(
            f"The enabled= of tool {each.name!r} is async.",
            next_action="Make it a plain function, and put what it needs to know in the deps.",
        )
    return bool(verdict)


class _Search:
    def __init__(self, deferred: list[Tool], model: Model) -> None:
        self._model = model
        self._index = functools.cache(lambda: ToolIndex(deferred))

    async def search(self, query: str) -> str:
        """Find more tools. Many are hidden until found: search before you say that you cannot.

        Args:
            query: Keywords for what the tool does, such as "create calendar event". Spell out
                abbreviations. If no result fits, search again with synonyms.
        """
        link = current_parent()
        assert link is not None
        assert link.state is not None
        context = ModelContext[Any](link.state, self._model)
        enabled = (each for each in self._index().search(query) if _is_enabled(each, context))
        lines = [
            f"- {each.name}: {' '.join(each.description.split())[:_MAX_SUMMARY]}"
            for each in itertools.islice(enabled, _MAX_MATCHES)
        ]
        if not lines:
            return "No tool matches. Try other words."
        return "\n".join(["You can now call these tools:", *lines])


def with_search(tools: Mapping[str, Tool], model: Model) -> Mapping[str, Tool]:
    """These tools, with one that searches the deferred ones if there are any."""
    if not (deferred := [each for each in tools.values() if each.deferred]):
        return tools
    if (
        _SEARCH in tools
        and getattr(tools[_SEARCH].function, "__func__", None) is not _Search.search
    ):
        raise ConfigError(
            f"An agent with deferred tools gets its own {_SEARCH!r}, but it has one already.",
            next_action="Rename yours with tool(fn, name=...).",
        )
    return {**tools, _SEARCH: tool(_Search(deferred, model).search, name=_SEARCH, idempotent=True)}
