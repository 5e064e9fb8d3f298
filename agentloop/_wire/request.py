"""What a model is asked."""

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

import attrs

from .._values import json
from .._values.limits import Limits
from .._values.messages import Message
from .replay import ANY_ID, Replay

if TYPE_CHECKING:
    from .._http.leases import Lease


@attrs.frozen(kw_only=True)
class ToolSpec:
    """A tool as the model sees it.

    Attributes:
        name: What the model calls it by.
        description: What it does; may be empty.
        schema: The JSON Schema of its arguments.
    """

    name: str
    description: str
    schema: Mapping[str, Any] = attrs.field(hash=False)


def _messages(messages: Iterable[Message]) -> tuple[Message, ...]:
    return tuple(messages)


def _tools(tools: Iterable[ToolSpec]) -> tuple[ToolSpec, ...]:
    return tuple(tools)


@attrs.frozen(kw_only=True)
class Request:
    """One question to a model.

    Attributes:
        messages: The history to send. Every call in it has its result.
        instructions: The agent's instructions; may be empty.
        tools: The tools that the model may call.
        output_schema: The JSON Schema, of an object, that the final reply's text should fit.
        tool_choice: `"auto"`, `"none"`, `"required"` or a tool's name. Overrides the model's.
        step: Which of its turn's model calls this is, from 1.
        limits: The turn's limits.
    """

    messages: tuple[Message, ...] = attrs.field(converter=_messages)
    instructions: str = ""
    tools: tuple[ToolSpec, ...] = attrs.field(default=(), converter=_tools)
    output_schema: Mapping[str, Any] | None = attrs.field(default=None, hash=False)
    tool_choice: str | None = None
    step: int = 1
    limits: Limits = attrs.field(default=Limits(), repr=False)
    # What a turn keeps from step to step: its connections, and its history as already encoded.
    _lease: "Lease | None" = attrs.field(default=None, init=False, eq=False, repr=False)
    _replay: Replay = attrs.field(factory=Replay, init=False, eq=False, repr=False)

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        changed = attrs.evolve(self, **changes)
        attach_to_turn(changed, self._lease, self._replay)
        return changed


def attach_to_turn(request: Request, lease: "Lease | None", replay: Replay) -> None:
    """Give a new request what its turn keeps from step to step."""
    object.__setattr__(request, "_lease", lease)
    object.__setattr__(request, "_replay", replay)


def lease_of(request: Request) -> "Lease | None":
    return request._lease


def encoded_messages(request: Request, dialect: object) -> dict[int, Any]:
    """What a format has already made of prepared messages, by their `id`. It may add more."""
    return request._replay.encoded(dialect)


def prepared_history(
    request: Request, origin: str, valid_id: re.Pattern[str] = ANY_ID
) -> list[Message]:
    """The request's messages as the provider at `origin` will accept them."""
    return request._replay.prepare(request.messages, origin, valid_id)


def instructions_with_schema(request: Request) -> str:
    """The instructions, asking in words for `output_schema`."""
    schema = json.dumps(request.output_schema).decode()
    wish = f"Give your final answer as JSON alone, fitting this JSON Schema:\n{schema}"
    return f"{request.instructions}\n\n{wish}".lstrip()
