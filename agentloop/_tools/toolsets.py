"""What `tools=` takes: tools, and toolsets whose tools may change from step to step."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple, Protocol

from .._hosts.blocks import Block
from .._values.checks import require
from .._values.errors import ConfigError, ToolDefinitionError
from .._values.log import logger
from .context import stop_call
from .definition import tool
from .search import SEARCH, ToolSearch
from .tools import Tool, lacks_instance


class Toolset(Protocol):
    """Any object with `tools`, as an entry of `tools=`.

    It may also have `instructions`, a `str` that follows its agent's own, and any hook method.
    """

    @property
    def tools(self) -> Sequence[Tool | Callable[..., Any]]:
        """Read before each step, and before a paused or recovered call runs. It must do no I/O."""


def is_toolset(item: object) -> bool:
    if callable(item) or hasattr(item, "as_tool"):
        return False
    # The class first, or an AttributeError inside a `tools` property would be hidden.
    return hasattr(type(item), "tools") or hasattr(item, "tools")


class ChangedToolset:
    """A toolset whose tools and plain functions go through `change`. All else is the original's."""

    def __init__(self, toolset: Toolset, change: Callable[[Any], Any]) -> None:
        self._toolset, self._change = toolset, change
        self._last: tuple[list[Any], list[Any]] = [], []

    @property
    def tools(self) -> list[Any]:
        _require_list(f"{type(self._toolset).__name__}.tools", now := self._toolset.tools)
        if (last := self._last)[0] != (now := list(now)):
            self._last = last = now, [*map(self._change, now)]
        return last[1]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_toolset"), name)


def _owner_id(toolset: object) -> int:
    is_changed = isinstance(toolset, ChangedToolset)
    return _owner_id(vars(toolset)["_toolset"]) if is_changed else id(toolset)


def _as_tool(item: Any) -> Tool:
    if item is None:  # which `tool` would take for its decorator form
        raise ToolDefinitionError("None cannot be a tool.", next_action="Remove it from tools=.")
    if isinstance(item, type) and isinstance(getattr(item, "tools", None), list | tuple | property):
        raise ToolDefinitionError(
            f"{item.__name__} is a toolset's class.",
            next_action=f"Pass an instance: tools=[{item.__name__}()].",
        )
    _require_entered(item)
    made: Tool = item if isinstance(item, Tool) else tool(item)
    if lacks_instance(made):
        raise ToolDefinitionError(
            f"Tool {made.name!r} is a method without its object.",
            next_action=f"Take it from an instance: tools=[instance.{made.name}].",
        )
    return made


def _require_entered(item: object) -> None:
    if isinstance(item, Block):
        raise ConfigError(
            f"tools= got a block of {item.name} that has not been entered.",
            next_action=f"Build the agent inside `async with {item.name}(...) as tools:`.",
        )


def _require_list(setting: str, items: object) -> None:
    _require_entered(items)
    is_list = isinstance(items, Sequence) and not isinstance(items, str | bytes)
    require(is_list, setting, items, "a list, such as [first, second]")


@functools.cache
def _stop_tool() -> Tool:
    return tool(stop_call)


class Listing(NamedTuple):
    """An agent's tools at one moment, and its toolsets' instructions.

    Attributes:
        owners: By the name of each toolset's tool, the toolset's `id`.
        left_out: Names that a toolset brought when they were taken already.
        read: What each toolset held.
        made: The tools of their plain functions, since a schema is slow to build.
    """

    tools: Mapping[str, Tool] = {}
    instructions: tuple[str, ...] = ()
    owners: Mapping[str, int] = {}
    left_out: frozenset[str] = frozenset()
    read: Sequence[tuple[list[Any], Any]] = ()
    made: Mapping[object, Tool] = {}


class Catalog:
    """The entries of one `tools=`, with plain functions wrapped.

    Args:
        earlier: The catalog that this one is a changed copy of. A clash that came late to that
            one is no mistake in this one.
        adapt: Changes each tool as it is listed.
    """

    def __init__(
        self,
        items: Any,
        earlier: "Catalog | None" = None,
        adapt: Callable[[Tool], Tool] | None = None,
    ) -> None:
        self._adapt = adapt
        items = [items] if is_toolset(items) else items
        _require_list("tools", items)
        self.entries = tuple(each if is_toolset(each) else _as_tool(each) for each in items)
        self.toolsets: tuple[Any, ...] = tuple(x for x in self.entries if not isinstance(x, Tool))
        before = earlier.read() if earlier else Listing()
        self._listing = self._list(self._look(), before, may_clash=before.left_out.__contains__)

    def read(self) -> Listing:
        """The same object, for as long as no toolset has changed."""
        if self.toolsets and (now := self._look()) != self._listing.read:
            self._listing = self._list(now, self._listing, may_clash=lambda _: True)
        return self._listing

    def _look(self) -> list[tuple[list[Any], Any]]:
        looks = []
        for each in self.toolsets:
            tools, text = each.tools, getattr(each, "instructions", None)
            _require_list(f"{type(each).__name__}.tools", tools)
            require(
                isinstance(text, str | None), f"{type(each).__name__}.instructions", text, "a str"
            )
            looks.append((list(tools), text))
        return looks

    def _list(
        self, read: list[tuple[list[Any], Any]], before: Listing, may_clash: Callable[[str], bool]
    ) -> Listing:
        found, made = list[tuple[Tool, int]](), dict[object, Tool]()
        for item, owner in self._with_owners(read):
            if isinstance(item, FunctionType | MethodType):
                made[item] = before.made.get(item) or _as_tool(item)
                item = made[item]
            elif owner:
                item = _as_tool(item)
            found.append((self._adapt(item) if self._adapt else item, owner))
        kept: dict[str, int] = {}
        left_out: set[str] = set()

        def is_newcomer(index: int) -> bool:
            each, owner = found[index]
            return bool(owner) and before.owners.get(each.name) != owner

        is_taken = SEARCH in before.tools and not any(x.deferred for x in before.tools.values())
        if is_taken and any(each.name == SEARCH for each, _ in found):
            # A deferred newcomer would bring the search, in place of the tool that has its name.
            left_out = {x.name for x, _ in found if x.deferred and may_clash(x.name)}
            found = [(x, owner) for x, owner in found if not (x.deferred and x.name in left_out)]
        has_search = any(each.deferred for each, _ in found)
        has_stop = any(each.background_after is not None for each, _ in found)
        ours = [SEARCH] * has_search + [stop_call.__name__] * has_stop
        # A newcomer must never replace a tool that is in use, which may need approval.
        for index in sorted(range(len(found)), key=is_newcomer):
            name = found[index][0].name
            if name not in kept and name not in ours:
                kept[name] = index
            elif not may_clash(name):
                raise ConfigError(
                    f"Two tools are named {name!r}."
                    if name in kept
                    else f"This agent needs the name {name!r} for a tool of its own.",
                    next_action="Rename one with tool(fn, name=...).",
                )
            else:
                left_out.add(name)
        for name in sorted(left_out - before.left_out):
            logger.warning("A toolset's new tool %r is left out: the name is taken.", name)
        chosen = [found[index] for index in sorted(kept.values())]
        tools = {each.name: each for each, _ in chosen}
        if has_search:
            search = ToolSearch([each for each in tools.values() if each.deferred])
            tools |= {each.name: each for each in search.tools}
        if has_stop:
            tools[stop_call.__name__] = _stop_tool()
        return Listing(
            tools=tools,
            instructions=tuple(text for _, text in read if text),
            owners={each.name: owner for each, owner in chosen if owner},
            left_out=frozenset(left_out),
            read=read,
            made=made,
        )

    def _with_owners(self, read: list[tuple[list[Any], Any]]) -> Iterable[tuple[Any, int]]:
        held = iter(read)
        for entry in self.entries:
            if isinstance(entry, Tool):
                yield entry, 0
            else:
                yield from ((item, _owner_id(entry)) for item in next(held)[0])
