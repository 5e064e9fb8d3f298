"""The messages that a run adds to its thread: the client's context, and all that is newly said."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._tools.tools import subagent_of
from .._turn.agent import Agent, team_of
from .._values import json
from .._values.messages import Content, Prompts, TextPart, UserMessage
from .._values.pausing import Answer, PendingCall
from ._callers import check_id, digest_of
from ._edits import OUR_ID
from ._http import Json, Refusal
from ._input import RunInput
from ._notes import ids_sent_in, notes_of, pick_from_turns
from ._parts import read_parts

if TYPE_CHECKING:
    from ..store import Store, TurnRecord

MAX_NEW_MESSAGES = 32
_HEADING = "[Context from the user's application, as it is now. The user did not type this.]"


async def prompts_for_message(
    store: "Store", latest: "TurnRecord | None", run: RunInput, said: Sequence[Content], id: str
) -> tuple[Prompts, Json]:
    """What a turn starts with when the user has spoken, and what to note of it."""
    earlier = await _said_before_last(store, latest, run)
    messages = (*_context_of(run), *earlier, UserMessage(said, client_id=id))
    earlier_ids = [message.client_id for message in earlier]
    return Prompts(messages), {"earlier_ids": earlier_ids, "context": _context_digest(run)}


def prompts_for_answers(
    agent: Agent[Any, Any],
    latest: "TurnRecord | None",
    run: RunInput,
    pending: Sequence[PendingCall],
    answers: Mapping[str, Answer],
) -> tuple[Prompts | None, Json]:
    """The context, if it has changed since the thread paused, and what to note of it."""
    held = notes_of(latest).get("context") if latest else None
    tools = [x.current().tools.get(call.name) for x in team_of(agent).plans for call in pending]
    # A message would abandon a call that is still open, and take a turn past a final tool.
    is_in_the_way = any(call.id not in answers for call in pending) or any(
        tool and (tool.final or subagent_of(tool)) for tool in tools
    )
    if not (answers and run.context) or is_in_the_way or _context_digest(run) == held:
        return None, {"context": held}
    return Prompts(_context_of(run)), {"context": _context_digest(run)}


def _context_digest(run: RunInput) -> str | None:
    return digest_of(run.context, 16) if run.context else None


def _context_of(run: RunInput) -> tuple[UserMessage, ...]:
    """In the user's role, since a client's words must not have the authority of instructions."""
    lines = [
        f"{x.description}: {x.value if isinstance(x.value, str) else json.dumps(x.value).decode()}"
        for x in run.context or ()
    ]
    return (UserMessage("\n".join([_HEADING, *lines]), source="context"),) if lines else ()


async def _said_before_last(
    store: "Store", latest: "TurnRecord | None", run: RunInput
) -> list[UserMessage]:
    """The user's messages straight before the last, back to one that the thread has seen.

    One that it has seen may have no reply because its turn failed, or a guard refused it.
    """
    spoken = run.spoken_backwards()
    last, *earlier = itertools.takewhile(lambda message: message.role == "user", spoken)
    seen: set[str | None] = {"", last.id}  # without an id, a new message looks like an old one
    if earlier and latest:
        numbers = range(1, latest.number + 1)
        seen.update(*await pick_from_turns(store, latest.conversation_id, numbers, ids_sent_in))
    new = list(itertools.takewhile(lambda x: not (x.id in seen or OUR_ID.fullmatch(x.id)), earlier))
    if len(new) >= MAX_NEW_MESSAGES:
        problem = f"The request has over {MAX_NEW_MESSAGES} new user messages."
        raise Refusal(413, "too_many_messages", problem, "Join them, or send fewer at once.")
    messages = [
        UserMessage(read_parts(each.content), client_id=check_id("A message's id", each.id))
        for each in reversed(new)
    ]
    return [
        message
        for message in messages
        if any(not isinstance(part, TextPart) or part.text.strip() for part in message.content)
    ]
