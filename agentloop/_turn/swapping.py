"""The walk of `Agent.replace_models`, which copies whatever leads to a model.

An object that holds a model or an agent joins in with a method `_with_models(swap)`, which gives
its copy.
"""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import attrs

from .._tools.tools import Tool, subagent_of
from .._tools.toolsets import ChangedToolset, is_toolset
from .._wire.request import WebSearch
from ..models._fallback import Fallback, candidates_of
from ..models._protocol import Model
from ..models._providers import resolve_model

T = TypeVar("T")


class Swap:
    """What was shared still is, so circles close, and a toolset's hook methods run once."""

    def __init__(self, model: Model | str | Callable[[Any], Model | str]) -> None:
        is_function = callable(model) and not isinstance(model, Model | type)
        self._new: Any = model if is_function else resolve_model(model)  # type: ignore[arg-type]
        # Weak, since a toolset may make new agents for as long as it lives.
        self._copies = weakref.WeakKeyDictionary[Any, Any]()
        self._toolsets = weakref.WeakValueDictionary[int, ChangedToolset]()
        self._later: list[Callable[[], object]] | None = []
        self._made: list[tuple[Model, Model]] = []
        self._seen: set[object] = set()

    def start(self, agent: T) -> T:
        """Ask for all the models now: later, the function's variables may be another tenant's."""
        copy: T = self(agent)
        for make in self._later or ():
            make()
        self._later = None
        return copy

    def model(self, old: Model) -> Model:
        if isinstance(self._new, Model):
            return self._new
        # An agent that is made anew for the first turn gets what its like got at the start.
        for seen, new in self._made if self._later is None else ():
            if seen == old:
                return new
        is_many = isinstance(old, Fallback)
        new = Fallback(*map(self._new, candidates_of(old))) if is_many else self._new(old)
        new = resolve_model(new)
        if self._later is not None:
            self._made.append((old, new))
        return new

    def __call__(self, item: Any) -> Any:
        """The copy of an agent, a hook, a tool or its function; or itself, if it has no model."""
        if make := getattr(type(item), "_with_models", None):
            if item not in self._copies:
                self._copies[item] = make(item, self)
            return self._copies[item]
        if isinstance(item, Tool):
            if (function := self(item.function)) is not item.function:
                return attrs.evolve(item, function=function, subagent=self(subagent_of(item)))
        elif isinstance(item, types.MethodType):
            if hasattr(type(owner := item.__self__), "_with_models"):
                return types.MethodType(item.__func__, self(owner))
        elif isinstance(item, functools.partial):
            if (function := self(item.func)) is not item.func:
                return functools.partial(function, *item.args, **item.keywords)
        elif is_toolset(item) and not isinstance(item, WebSearch):
            return self._toolsets.setdefault(id(item), ChangedToolset(item, self))
        return item

    def later(self, agent: Any) -> Callable[[], Any]:
        """Gives the copy of an agent that may lead back to the one that is being copied."""
        get = functools.cache(lambda: self(agent))
        if self._later is not None:
            self._later.append(get)
        return get

    def handoffs(self, name: str | None, given: Any) -> Any:
        def copies() -> Any:
            agents = given() if callable(given) else given
            return list(map(self, agents)) if isinstance(agents, Sequence) else agents

        def try_early() -> None:
            agents = []
            with contextlib.suppress(Exception):  # it names a later agent, or the first turn says
                agents = list(given())
            for each in agents:
                self(each)

        if not callable(given):
            return copies()
        # A function that makes new agents each time could lead on for ever.
        key = name, getattr(given, "__code__", type(given))
        if self._later is not None and key not in self._seen:
            self._seen.add(key)
            self._later.append(try_early)
        return copies
