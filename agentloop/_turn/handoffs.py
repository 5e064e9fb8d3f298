"""Handoffs: the agents that a root can reach, and which of them a history leaves active."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from .._tools.definition import tool
from .._tools.tools import Tool, subagent_of
from .._tools.toolsets import Catalog
from .._values.errors import ConfigError
from .._values.messages import AssistantMessage, Message, ToolCall, ToolResultMessage
from ..models._fallback import candidates_of
from ..models._protocol import Model
from .hooks import methods_of
from .plan import Plan, with_others

_PREFIX = "transfer_to_"
_NOW_WITH = "The conversation is now with "
_NAME = re.compile(r"[A-Za-z0-9_-]{1,52}")  # with the prefix, a tool's name


def require_name(name: object) -> None:
    if name is not None and not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ConfigError(
            f"An agent cannot be named {name!r}.",
            next_action='Set name= to at most 52 letters, digits, "_" or "-", such as "billing".',
        )


class Team:
    """A root and all that it can reach, each planned as it runs under that root."""

    def __init__(self, root: Plan) -> None:
        self.root = root
        self._by_transfer: dict[str, Plan] = {}
        if root.list_targets is not None:
            self._gather(root)
        self.plans = (self.root, *(x for x in self._by_transfer.values() if x is not self.root))
        self.required_deps = next(filter(None, (x.required_deps for x in self.plans)), None)
        toolsets = [each for plan in self.plans for each in plan.catalog.toolsets]
        self.needs_nursery = any(plan.needs_nursery for plan in self.plans)
        self.turn_hooks = methods_of(with_others(root.hooks, toolsets), "around_turn")
        self.watchers = tuple(dict.fromkeys(each for x in self.plans for each in x.watchers))

    @functools.cached_property
    def models(self) -> list[Model]:
        """Every model that a turn may ask, those of its sub-agents too."""
        teams = [self]
        for team in teams:
            tools = (each for plan in team.plans for each in plan.tools.values())
            children = {get_team(): None for get_team in filter(None, map(subagent_of, tools))}
            teams += [child for child in children if child not in teams]
        return [x for team in teams for plan in team.plans for x in candidates_of(plan.model)]

    def active_after(self, messages: Sequence[Message], before: Plan | None = None) -> Plan:
        """`before` is the one that was active where these messages begin."""
        if self._by_transfer:
            for message in reversed(messages):
                if (
                    isinstance(message, ToolResultMessage)
                    and message.status == "ok"
                    and message.name.startswith(_PREFIX)
                    # Its agent may have left the team. Or it is no handoff: transfer_to_savings.
                    and (message.name in self._by_transfer or message.text.startswith(_NOW_WITH))
                ):
                    return self._by_transfer.get(message.name, self.root)
        return before or self.root

    def author_of_last_reply(self, messages: Sequence[Message]) -> Plan:
        """That reply's calls run with this plan, even if one of them is a handoff."""
        end = len(messages) if self._by_transfer else 0
        while end and not isinstance(messages[end - 1], AssistantMessage):
            end -= 1
        return self.active_after(messages[:end])

    def author_of(self, call: ToolCall, messages: Sequence[Message]) -> Plan:
        ids = ([x.id for x in getattr(each, "calls", ())] for each in messages)
        return self.active_after(messages[: next(i for i, x in enumerate(ids) if call.id in x)])

    def _gather(self, root: Plan) -> None:
        found, targets_of = {root.name: root}, dict[str | None, list[Plan]]()
        queue = [root]
        for plan in queue:
            targets = targets_of[plan.name] = []
            for target in plan.list_targets() if plan.list_targets else ():
                if target.name is None:
                    raise ConfigError(
                        "An agent in handoffs= has no name.", next_action="Give it a name=."
                    )
                if target.name not in found:
                    queue.append(found.setdefault(target.name, target))
                # The root's name always means the root, which may be a copy of this target.
                elif found[target.name] is not target and target.name != root.name:
                    raise ConfigError(
                        f"Two agents that handoffs can reach are named {target.name!r}.",
                        next_action="Give each its own name=.",
                    )
                targets.append(found[target.name])
        transfers = {_transfer_name(each) for targets in targets_of.values() for each in targets}
        if clashes := transfers & {name for plan in queue for name in plan.tools}:
            raise ConfigError(
                f"The tool {min(clashes)!r} has the name of a handoff.",
                next_action="Rename the tool with tool(fn, name=...), or rename the agent.",
            )
        planned = [_under(root, plan, targets_of[plan.name]) for plan in queue]
        self.root = planned[0]
        self._by_transfer = {_transfer_name(plan): plan for plan in planned if plan.name}


class LazyTeam:
    """Gathers a root's team when it is first called."""

    def __init__(self, root: Plan) -> None:
        self._root = root
        self._team: Team | None = None

    def __call__(self) -> Team:
        if self._team is None:
            self._team = Team(self._root)
        return self._team


def _transfer_name(plan: Plan) -> str:
    return f"{_PREFIX}{plan.name}"


def _under(root: Plan, plan: Plan, targets: Iterable[Plan]) -> Plan:
    transfers = Transfers(targets)
    shared = [x for x in root.catalog.entries if isinstance(x, Tool) and x.runs_on_client]
    entries = [*plan.catalog.entries, *(x for x in shared if x.name not in plan.current().tools)]
    catalog = Catalog([*entries, transfers], plan.catalog)
    return attrs.evolve(
        root,
        name=plan.name,
        description=plan.description,
        model=plan.model,
        instructions=plan.instructions,
        required_deps=plan.required_deps,
        asks=with_others(plan.asks, root.asks),
        catalog=catalog,
        listing=catalog.read(),
        hooks=with_others(root.hooks, plan.hooks),
        transfers=transfers.agents,
    )


class Transfers:
    """The toolset with which an agent hands off. `agents` names each tool's target."""

    def __init__(self, targets: Iterable[Plan]) -> None:
        by_name = {_transfer_name(target): target for target in targets}
        self.agents = {name: str(target.name) for name, target in by_name.items()}
        self.tools = [_transfer_tool(name, target) for name, target in by_name.items()]


def _transfer_tool(name: str, target: Plan) -> Tool:
    answer = f"{_NOW_WITH}{target.name}."

    async def transfer(**_: Any) -> str:  # models sometimes make up arguments
        return answer

    return tool(
        transfer,
        name=name,
        description=f"Hand the conversation to {target.name}. {target.description}".strip(),
        schema={"type": "object", "properties": {}},
        idempotent=True,
    )
