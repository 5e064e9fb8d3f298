"""An agent as the loop needs it, worked out once and shared by all its turns."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import attrs

from .._tools.output import OutputReader
from .._tools.tools import Tool, spec_of
from .._values.limits import Limits
from .._values.results import TurnResult
from .._wire.request import ToolSpec
from ..models._protocol import Model
from .guards import Guard
from .hooks import ModelContext, methods_of


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Plan:
    """One agent's model, tools and hooks, in the form that each step reads.

    Attributes:
        required_deps: The type of the deps, if a turn cannot do without them.
        tools: All that it could ever offer, with those that we add.
        output: `None` for plain text.
        list_targets: Gives the plans that it may hand off to, if there are any.
        transfers: By the name of each handoff's tool, that of its agent.
        watchers: Told as a turn starts; what each returns is told how it ended. For tracing.
        is_selective: Some steps may offer only some of its tools.
    """

    name: str | None
    description: str
    model: Model
    limits: Limits
    required_deps: type | None
    instructions: str | Callable[[Any], str | Awaitable[str]]
    tools: Mapping[str, Tool]
    output: OutputReader | None
    validate: Callable[[ModelContext[Any], Any], object] | None
    raises_tool_errors: bool
    hooks: tuple[Any, ...]
    list_targets: Callable[[], Sequence["Plan"]] | None
    transfers: Mapping[str, str] = {}

    specs: tuple[ToolSpec, ...] = attrs.field(init=False)
    model_hooks: tuple[Any, ...] = attrs.field(init=False)
    tool_hooks: tuple[Any, ...] = attrs.field(init=False)
    guards: tuple[Guard, ...] = attrs.field(init=False)
    watchers: tuple[Callable[[ModelContext[Any]], Callable[[TurnResult[Any]], None]], ...] = (
        attrs.field(init=False)
    )
    is_selective: bool = attrs.field(init=False)
    has_final_tools: bool = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        tools = self.tools.values()
        derived = {
            "specs": tuple(map(spec_of, tools)),
            "model_hooks": methods_of(self.hooks, "around_model"),
            "tool_hooks": methods_of(self.hooks, "around_tool"),
            "guards": tuple(hook for hook in self.hooks if isinstance(hook, Guard)),
            "watchers": methods_of(self.hooks, "_turn_started"),
            "is_selective": any(tool.deferred or tool.enabled for tool in tools),
            "has_final_tools": any(tool.final for tool in tools),
        }
        for name, value in derived.items():
            object.__setattr__(self, name, value)
