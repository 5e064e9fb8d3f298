"""The one way to make a turn, whether it is new or goes on from a store."""

import functools
import os
from typing import Any

import attrs
import trio

from .._hosts.errands import tell_trio
from .._values.errors import ConfigError
from .._values.progress import TurnStart
from .approvals import apply_answers
from .budget import Budget
from .driver import Driver
from .family import Escort, ParentLink
from .handoffs import Team
from .lifecycle import Lifecycle
from .outbox import Outbox
from .state import ActiveAgent, TurnResources, TurnState
from .transcript import Transcript, first_messages


def new_turn_id() -> str:
    return f"turn_{os.urandom(12).hex()}"


def build_turn(team: Team, start: TurnStart, deps: Any, parent: ParentLink | None) -> Driver:
    """Check a turn's arguments and put its pieces together. Nothing starts."""
    plan = team.root
    if deps is None and team.required_deps is not None:
        raise ConfigError(
            f"This agent has deps_type={team.required_deps.__name__}, but the turn has no deps.",
            next_action="Pass deps=... to open_turn or run.",
        )
    if start.id is not None and not (isinstance(start.id, str) and start.id):
        raise ConfigError(
            f"turn_id= cannot be this {type(start.id).__name__}.",
            next_action="Pass a str that is not empty as turn_id=.",
        )
    turn_id, key_prefix = start.id or new_turn_id(), os.urandom(12).hex()
    progress = start.progress
    if start.last_seq:
        transcript = Transcript.resumed(
            start.history,
            progress,
            lambda messages: team.author_of_last_reply(messages).current().tools,
            key_prefix,
        )
        # The last owner counted the open calls, and the loop will count them again as it runs them.
        counted = max(0, progress.calls_made - len(transcript.open_indexes()))
        progress = attrs.evolve(progress, calls_made=counted)
    elif start.has_unreported_answers:
        transcript = Transcript.of_subagent(start.history, key_prefix)
        transcript.take_unreported_answers()
    else:
        transcript = Transcript(start.history, first_messages(start.prompt), key_prefix)
        apply_answers(transcript, start.answers, team, has_deps=deps is not None)
        transcript.require_question()

    ancestors = ().__iter__ if parent is None else parent.lineage
    is_in_tool = parent is not None and parent.call_id is not None
    token, escort = trio.lowlevel.current_trio_token(), Escort.if_needed(parent)
    lenders = ancestors() if parent is not None and parent.token is token else ()  # of one run
    resources = TurnResources(deps, next((each.resources.pool for each in lenders), None))
    outbox = Outbox(turn_id, plan.limits.event_buffer, progress.step, start.last_seq)
    outbox.set_listener(escort or (parent if is_in_tool else None))
    lifecycles = tuple if parent is None else lambda: [each.lifecycle for each in ancestors()]
    budgets = tuple if parent is None else lambda: [each.budget for each in ancestors()]
    lifecycle = Lifecycle(turn_id, outbox, lifecycles, resources.note_change)

    def fail(error: Exception) -> None:  # a child on another thread may reach this turn's limit
        tell_trio(token, functools.partial(lifecycle.fail, error))

    budget = Budget(plan.limits, progress, budgets, fail)
    # A model hook's own turn, such as a summary, may go one deeper than a sub-agent.
    budget.check_depth(extra=parent is not None and not is_in_tool)
    state = TurnState(
        id=turn_id,
        conversation_id=next((each.conversation_id for each in ancestors()), start.conversation_id),
        key_prefix=key_prefix,
        limits=plan.limits,
        ancestors=ancestors,
        is_in_tool=is_in_tool,
        active=ActiveAgent(plan.model),
        resources=resources,
        budget=budget,
        lifecycle=lifecycle,
        outbox=outbox,
        transcript=transcript,
    )
    driver = Driver(team, state, was_asking=progress.is_asking)
    if escort is not None:
        escort.start(lifecycle)
    return driver
