"""Copying an agent together with all that it can hand off to."""

from collections.abc import Callable, Sequence
from typing import Any

from .._tools.tools import Tool
from .._turn.agent import Agent
from ._model import ScriptedModel, rewound


def copy_team(root: Agent[Any, Any], change: Callable[[Tool], Tool]) -> Agent[Any, Any]:
    """Each tool goes through `change`, and each script starts again. What was shared still is."""
    copies: dict[Agent[Any, Any], Agent[Any, Any]] = {}
    scripts: dict[ScriptedModel, ScriptedModel] = {}

    def copy(agent: Agent[Any, Any]) -> Agent[Any, Any]:
        def copy_targets() -> Sequence[Agent[Any, Any]]:  # called later, so a cycle ends
            listed = agent.handoffs() if callable(agent.handoffs) else agent.handoffs
            return [copy(each) for each in listed]

        if agent not in copies:
            if isinstance(model := agent.model, ScriptedModel):
                model = scripts.setdefault(model, rewound(model))
            copies[agent] = agent.replace(
                model=model,
                tools=[change(tool) for tool in agent.tools],
                handoffs=copy_targets if agent.handoffs else (),
            )
        return copies[agent]

    return copy(root)
