"""What a paused turn waits for, and the answers that let it go on."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import attrs

from .messages import ToolCall

PendingKind: TypeAlias = Literal["approval", "client", "waiting"]
"""What a call waits for, as in `PendingCall.kind`."""


@attrs.frozen(kw_only=True)
class PendingCall:
    """A tool call for which a turn has paused, as in `TurnResult.pending`.

    Attributes:
        id: The call's id, and its key in `answers=`.
        kind: `"approval"` needs `Approve` or `Deny`, and `"client"` needs `Provide` or `Deny`.
            `"waiting"` needs no answer: a sequential tool holds it behind one that does, or its
            sub-agent waits for one.
    """

    id: str
    name: str
    arguments: Mapping[str, Any] = attrs.field(hash=False)
    kind: PendingKind


@attrs.frozen
class Approve:
    """The answer that lets a pending call run.

    `arguments` replace the model's, are validated, and enter the history.
    """

    arguments: Mapping[str, Any] | None = attrs.field(default=None, hash=False)


@attrs.frozen
class Deny:
    """The answer that refuses a pending call. The model is told `reason`."""

    reason: str = ""


@attrs.frozen
class Provide:
    """The answer that gives a client tool's result: what a tool may return, or a `ToolError`."""

    value: Any = attrs.field(hash=False)


Answer: TypeAlias = Approve | Deny | Provide
"""What `answers=` takes for a pending call."""


def pending_call(call: ToolCall, kind: PendingKind) -> PendingCall:
    return PendingCall(id=call.id, name=call.name, arguments=call.arguments, kind=kind)


def nested_id(call_id: str, inner_id: str) -> str:
    """What a paused sub-agent's call goes by in its parent, whose call `call_id` runs it."""
    return f"{call_id}/{inner_id}"


def is_nested(pending_id: str, call_id: str) -> bool:
    """Whether that pending call is inside the call `call_id`, at any depth."""
    return pending_id.startswith(nested_id(call_id, ""))
