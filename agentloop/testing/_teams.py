"""Copying an agent together with all that it can hand off to."""

from collections.abc import Callable, Sequence
from typing import Any

from .._tools.definition import tool
from .._tools.tools import Tool
from .._tools.toolsets import Toolset
from .._turn.agent import Agent
from ..models._fallback import Fallback
from ..models._protocol import Model
from . import _cassette, _model


class _Changed:
    """A toolset whose tools go through `change`, whenever they come."""

    def __init__(self, toolset: Toolset, change: Callable[[Tool], Tool]) -> None:
        self._toolset, self._change = toolset, change

    @property
    def tools(self) -> list[Tool]:
        return [self._change(x if isinstance(x, Tool) else tool(x)) for x in self._toolset.tools]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._toolset, name)


def copy_team(root: Agent[Any, Any], change: Callable[[Tool], Tool]) -> Agent[Any, Any]:
    """Each tool goes through `change`, and each script or cassette starts again.

    What was shared still is.
    """
    copies: dict[Agent[Any, Any], Agent[Any, Any]] = {}
    models: dict[Model, Model] = {}

    def rewound(model: Model) -> Model:
        if isinstance(model, _model.ScriptedModel):
            return models.setdefault(model, _model.rewound(model))
        if isinstance(model, _cassette.Cassette):
            return models.setdefault(model, _cassette.rewound(model))
        return Fallback(*map(rewound, model.models)) if isinstance(model, Fallback) else model

    def copy(agent: Agent[Any, Any]) -> Agent[Any, Any]:
        def copy_targets() -> Sequence[Agent[Any, Any]]:  # called later, so a cycle ends
            listed = agent.handoffs() if callable(agent.handoffs) else agent.handoffs
            return [copy(each) for each in listed]

        if agent not in copies:
            copies[agent] = agent.replace(
                model=rewound(agent.model),
                tools=[
                    change(x) if isinstance(x, Tool) else _Changed(x, change) for x in agent.tools
                ],
                handoffs=copy_targets if agent.handoffs else (),
            )
        return copies[agent]

    return copy(root)
