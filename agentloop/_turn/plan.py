"""An agent as the loop needs it, worked out once and shared by all its turns."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import attrs

from .._tools.output import OutputReader
from .._tools.tools import Tool
from .._values.limits import Limits
from .._values.results import TurnResult
from .._wire.request import ToolSpec
from ..models._protocol import Model
from .hooks import ModelContext


@attrs.frozen(kw_only=True)
class Plan:
    """
    Attributes:
        required_deps: The type of the deps, if a turn cannot do without them.
        output: `None` for plain text.
        watchers: Told as a turn starts; what each returns is told how it ended. For tracing.
    """

    model: Model
    limits: Limits
    required_deps: type | None
    instructions: str | Callable[[Any], str | Awaitable[str]]
    tools: Mapping[str, Tool]
    specs: tuple[ToolSpec, ...]
    output: OutputReader | None
    model_hooks: tuple[Any, ...]
    tool_hooks: tuple[Any, ...]
    watchers: tuple[Callable[[ModelContext[Any]], Callable[[TurnResult[Any]], None]], ...]
