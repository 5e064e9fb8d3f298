"""An agent as the loop needs it, worked out once and shared by all its turns."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import attrs

from .._tools.output import OutputReader
from .._tools.tools import Tool, spec_of
from .._tools.toolsets import Catalog, Listing
from .._values.limits import Limits
from .._values.results import TurnResult
from .._wire.request import FORMATS_WITHOUT_SEARCH, ToolSpec, WebSearch, no_web_search
from ..models._fallback import candidates_of
from ..models._protocol import Model
from .guards import Guard
from .hooks import methods_of, model_methods
from .state import ModelContext


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Plan:
    """One agent's model, tools and hooks, in the form that each step reads.

    Attributes:
        required_deps: The type of the deps, if a turn cannot do without them.
        listing: What its `catalog` held when this was made. `current` reads that again.
        output: `None` for plain text.
        asks: Its own `ask=`, and then its root's.
        list_targets: Gives the plans that it may hand off to, if there are any.
        transfers: By the name of each handoff's tool, that of its agent.
        marks_results: Its model is a program, which must know each result's `form`.
        watchers: Told as a turn starts; what each returns is told how it ended. For tracing.
        is_selective: Some steps may offer only some of its tools.
        starts_early: It has a read-only tool, and no hook that could change a reply.
        needs_nursery: A call may run outside its step.
    """

    name: str | None
    description: str
    model: Model
    limits: Limits
    required_deps: type | None
    instructions: str | Callable[[Any], str | Awaitable[str]]
    catalog: Catalog
    listing: Listing
    output: OutputReader | None
    validate: Callable[[ModelContext[Any], Any], object] | None
    asks: tuple[Any, ...]
    raises_tool_errors: bool
    hooks: tuple[Any, ...]
    list_targets: Callable[[], Sequence["Plan"]] | None
    transfers: Mapping[str, str] = {}
    marks_results: bool = False

    tools: Mapping[str, Tool] = attrs.field(init=False)
    specs: tuple[ToolSpec, ...] = attrs.field(init=False)
    model_hooks: tuple[Any, ...] = attrs.field(init=False)
    tool_hooks: tuple[Any, ...] = attrs.field(init=False)
    guards: tuple[Guard, ...] = attrs.field(init=False)
    watchers: tuple[Callable[[ModelContext[Any]], Callable[[TurnResult[Any]], None]], ...] = (
        attrs.field(init=False)
    )
    is_selective: bool = attrs.field(init=False)
    has_final_tools: bool = attrs.field(init=False)
    web_search: bool = attrs.field(init=False)
    sees_whole_results: bool = attrs.field(init=False)
    starts_early: bool = attrs.field(init=False)
    needs_nursery: bool = attrs.field(init=False)
    _newer: list["Plan"] = attrs.field(init=False, factory=list)

    def __attrs_post_init__(self) -> None:
        tools = self.listing.tools.values()
        hooks = with_others(self.hooks, self.catalog.toolsets)
        derived = {
            "tools": self.listing.tools,
            "specs": tuple(map(spec_of, tools)),
            "model_hooks": (model_hooks := model_methods(hooks)),
            "starts_early": any(tool.read_only for tool in tools)
            and all(getattr(each, "keeps_reply", False) for each in model_hooks),
            "needs_nursery": bool(self.catalog.toolsets)
            or any(tool.read_only or tool.background_after is not None for tool in tools),
            "tool_hooks": (tool_hooks := methods_of(hooks, "around_tool")),
            "sees_whole_results": bool(tool_hooks) or self.marks_results,
            "guards": tuple(hook for hook in self.hooks if isinstance(hook, Guard)),
            "watchers": methods_of(self.hooks, "_turn_started"),
            "is_selective": any(tool.deferred or tool.enabled for tool in tools),
            "has_final_tools": any(tool.final for tool in tools),
            "web_search": any(isinstance(each, WebSearch) for each in self.catalog.toolsets),
        }
        for name, value in derived.items():
            object.__setattr__(self, name, value)
        for model in candidates_of(self.model) if self.web_search else ():
            if getattr(model, "_format", None) in FORMATS_WITHOUT_SEARCH:
                raise no_web_search(model.name)

    def current(self) -> "Plan":
        """This plan, with what its toolsets hold now."""
        if (listing := self.catalog.read()) is self.listing:
            return self
        if not self._newer or (newer := self._newer[0]).listing is not listing:
            self._newer[:] = [newer := attrs.evolve(self, listing=listing)]
        return newer


def with_others(hooks: Sequence[object], others: Sequence[object]) -> tuple[object, ...]:
    """The hooks, and then those of `others` that are not among them, each once."""
    return *hooks, *{id(x): x for x in others if not any(x is each for each in hooks)}.values()
