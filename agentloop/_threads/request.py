"""What a client asks of a thread, in no protocol's terms, and the checks of its parts."""

from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import attrs
import msgspec

from .._tools.definition import untrusted_client_tool
from .._turn.agent import Agent, team_of
from .._values import json
from .._values.errors import ConfigError
from .._values.messages import Content
from .._values.pausing import Answer, Approve, PendingCall
from ..store import TurnRecord
from .errors import Conflict, Invalid, TooLarge, invalid_request
from .records import Json, notes_of

MAX_NEW_MESSAGES = 32
_MAX_METADATA_BYTES = 64 * 1024  # the store's limit on a turn's metadata, with tools and state
_MAX_BYTES = {"tools": _MAX_METADATA_BYTES, "state": 32 * 1024, "context": 256 * 1024}
# Reading a schema holds up the event loop, for some microseconds a value.
_MAX_SCHEMA_VALUES = 5000
# In these, mending makes a schema even of a bare "int".
_HOLDERS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}
_HOLDERS |= {"dependencies", "dependentRequired", "allOf", "anyOf", "oneOf", "items", "prefixItems"}


class ClientTool(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None


class ClientContext(msgspec.Struct):
    description: str = ""
    value: Any = ""


class ClientMessage(NamedTuple):
    id: str
    read: Callable[[], list[Content]]


class ClientAnswer(NamedTuple):
    call_id: str  # as it was shown, with its branch
    read: Callable[[], Answer]
    message_id: str = ""


@attrs.frozen(kw_only=True)
class Request:
    """Clients resend what the thread has, so a message or an answer is read only if it is new.

    Attributes:
        run_id: The same in a copy of this request, and in no other.
        messages: The user's, since the last reply, oldest first.
        results: Of the client's own tools. Those for calls that are not pending are passed over.
        approvals: Each must be for a pending call.
        last_call_id: Of the result with which the conversation ends, if it does.
        replace: Cut at the last message, even if this could be taken for another try of it.
        is_edit: The client takes it that the thread has the last message.
        state: The client's shared state, as JSON data; `None` if it is empty.
    """

    thread_id: str
    run_id: str
    messages: Sequence[ClientMessage] = ()
    results: Sequence[ClientAnswer] = ()
    approvals: Sequence[ClientAnswer] = ()
    last_call_id: str | None = None
    tools: Sequence[ClientTool] = ()
    context: Sequence[ClientContext] = ()
    replace: bool = False
    is_edit: bool = False
    state: object = None

    def __attrs_post_init__(self) -> None:
        if self.replace and self.messages and self.approvals:
            problem = "The request answers calls that its replace would drop."
            raise invalid_request(problem, "Leave out either replace or resume.")
        for name, most in _MAX_BYTES.items():
            if len(json.dumps(getattr(self, name))) > most:
                problem = f"The request has over {most:,} bytes of {name}."
                raise TooLarge(f"{name}_too_large", problem, f"Send less in {name}.")

    def results_for(self, pending: Sequence[PendingCall]) -> dict[str, ClientAnswer]:
        its_own = {call.id for call in pending if call.kind == "client"}
        return {each.call_id: each for each in self.results if each.call_id in its_own}

    def answers_for(self, pending: Sequence[PendingCall]) -> dict[str, Answer]:
        answers = {call_id: each.read() for call_id, each in self.results_for(pending).items()}
        asked = {call.id: call for call in pending if call.kind == "approval"}
        for each in self.approvals:
            if (call := asked.pop(each.call_id, None)) is None:
                raise Conflict(
                    "unknown_interrupt",
                    f"Interrupt {each.call_id[:100]!r} is not open, or is answered twice.",
                    "Load the thread's messages, and answer each of turn.interrupts once.",
                )
            answer = each.read()
            is_unedited = isinstance(answer, Approve) and _is_same(answer.arguments, call.arguments)
            answers[call.id] = Approve() if is_unedited else answer
        return answers


def require_storable(callers: Mapping[str, Any], ours: Json) -> None:
    """Refuse a turn whose metadata the client has made too large. The server's own is its fault."""
    if len(json.dumps(callers)) <= _MAX_METADATA_BYTES < len(json.dumps({**callers, **ours})):
        problem = f"The tools, with the state and ids, are over {_MAX_METADATA_BYTES:,} bytes."
        raise TooLarge("tools_too_large", problem, "Send fewer tools, or shorter schemas.")


def _is_same(given: object, asked: object) -> bool:
    """As JSON values: a browser sends 1.0 back as 1, but `true` is not 1."""
    if isinstance(given, dict) and isinstance(asked, Mapping):
        return given.keys() == asked.keys() and all(_is_same(given[x], asked[x]) for x in asked)
    if isinstance(given, list) and isinstance(asked, list):
        return len(given) == len(asked) and all(map(_is_same, given, asked))
    if type(asked) is int and type(given) in (int, float) and given != asked:
        # JavaScript rounds a long id to a double, and writes that in its shortest form.
        return Decimal(repr(given)) == Decimal(repr(float(Decimal(asked))))
    return given == asked and isinstance(given, bool) == isinstance(asked, bool)


def tools_of(record: TurnRecord) -> list[ClientTool]:
    return msgspec.convert(notes_of(record)["tools"], list[ClientTool])


def _count_values(schemas: list[Any]) -> float:
    count = 0.0
    values = [(each, False, False) for each in schemas]
    while values and count <= _MAX_SCHEMA_VALUES:
        value, is_schema, holds = values.pop()
        # Other text is quick to read.
        count += 1 if is_schema or isinstance(value, dict | list | bool) else 0.02
        if isinstance(value, dict):
            values += [(each, holds, key in _HOLDERS) for key, each in value.items()]
        elif isinstance(value, list):
            values += [(each, holds, False) for each in value]
    return count


def with_client_tools(agent: Agent[Any, Any], tools: Sequence[ClientTool]) -> Agent[Any, Any]:
    if not tools:
        return agent
    if _count_values([each.parameters for each in tools]) > _MAX_SCHEMA_VALUES:
        problem = f"The schemas of the client's tools hold over {_MAX_SCHEMA_VALUES:,} parts."
        raise Invalid("invalid_tool", problem, "Send fewer tools, or simpler schemas.")
    made = {}
    # With those that the library adds, and those of each agent that a handoff can reach.
    taken = {name for plan in team_of(agent).plans for name in plan.current().tools}
    for each in tools:
        is_taken = each.name in made or each.name in taken
        problem = "has the name of another tool" if is_taken else ""
        try:
            made[each.name] = untrusted_client_tool(
                each.name, description=each.description or "", schema=each.parameters or None
            )
        except ConfigError as error:
            problem = f"has an invalid name or schema ({error.message[:400].removesuffix('.')})"
        if problem:
            raise Invalid(
                "invalid_tool",
                f"The client's tool {each.name[:100]!r} {problem}.",
                "Give it a name of its own (up to 64 letters, digits, _ or -), and an "
                "object's JSON Schema as parameters.",
            )
    return agent.replace(tools=[*agent.tools, *made.values()])
