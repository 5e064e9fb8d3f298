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
    """A tool as the model sees it. `schema` is the JSON Schema of its arguments."""

    name: str
    description: str
    schema: Mapping[str, Any] = attrs.field(hash=False)


def _messages(messages: Iterable[Message]) -> tuple[Message, ...]:
    return tuple(messages)


def _tools(tools: Iterable[ToolSpec]) -> tuple[ToolSpec, ...]:
    return tuple(tools)


@attrs.frozen(kw_only=True)
class Request:
    """One question to a model. Every call in `messages` has its result.

    Attributes:
        output_schema: The JSON Schema, of an object, that the final reply's text should fit.
        tool_choice: `"auto"`, `"none"`, `"required"` or a tool's name. Overrides the model's.
        step: Which of its turn's model calls this is, from 1.
    """

    messages: tuple[Message, ...] = attrs.field(converter=_messages)
    instructions: str = ""
    tools: tuple[ToolSpec, ...] = attrs.field(default=(), converter=_tools)
    output_schema: Mapping[str, Any] | None = attrs.field(default=None, hash=False)
    tool_choice: str | None = None
    step: int = 1
    limits: Limits = attrs.field(default=Limits(), repr=False)
    # The turn's connections, so that they survive from step to step.
    _lease: "Lease | None" = attrs.field(default=None, eq=False, repr=False)
    _replay: Replay = attrs.field(factory=Replay, eq=False, repr=False)

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        return attrs.evolve(self, **changes)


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
