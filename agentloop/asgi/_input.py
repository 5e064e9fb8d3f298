"""The little that is taken from a client's RunAgentInput. The rest of it is never believed."""

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Annotated, Any, Literal

import msgspec

from .._values import json
from .._values.errors import ToolError
from .._values.messages import text_of
from .._values.pausing import Answer, Approve, Deny, PendingCall, Provide
from ._callers import check_id, check_thread_id
from ._http import Json, Refusal
from ._parts import convert, read_parts, require_whole
from ._shapes import result_id

_MAX_METADATA_BYTES = 64 * 1024  # the store's limit on a turn's metadata, which holds the tools
_MAX_CONTEXT_BYTES = 256 * 1024


class ClientMessage(msgspec.Struct, rename="camel"):
    role: str
    id: str = ""
    content: Any = None
    tool_call_id: str | None = None
    error: str | None = None


class ClientTool(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None


class ClientContext(msgspec.Struct):
    description: str = ""
    value: Any = ""


class Resume(msgspec.Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class RunInput(msgspec.Struct, rename="camel"):
    thread_id: str
    run_id: str
    messages: list[ClientMessage] = []
    tools: Annotated[list[ClientTool], msgspec.Meta(max_length=128)] | None = None
    context: list[ClientContext] | None = None
    resume: list[Resume] | None = None

    def spoken_backwards(self) -> Iterator[ClientMessage]:
        """The conversation's own messages, newest first, without system or activity messages."""
        return (m for m in reversed(self.messages) if m.role in ("user", "assistant", "tool"))

    @property
    def last_message(self) -> ClientMessage | None:
        return next(self.spoken_backwards(), None)


class _Approval(msgspec.Struct, forbid_unknown_fields=True):
    # Strict, since an edit under a misspelt name would run the call unedited.
    approved: bool
    arguments: Json | None = None
    reason: str = ""


def read_input(body: object) -> RunInput:
    remedy = "Send an AG-UI RunAgentInput, with threadId, runId and messages."
    run = convert(body, RunInput, "The body", remedy)
    check_thread_id(run.thread_id)
    check_id("runId", run.run_id)
    for name, most in (("tools", _MAX_METADATA_BYTES), ("context", _MAX_CONTEXT_BYTES)):
        if len(encoded := json.dumps(getattr(run, name))) > most:
            problem = f"The request has over {most:,} bytes of {name}."
            raise Refusal(
                413, f"{name}_too_large", problem, f"Send fewer or shorter {name} entries."
            )
        require_whole(encoded.decode())
    return run


def require_storable(callers: Mapping[str, Any], ours: Json) -> None:
    """Refuse a turn whose metadata the client has made too large. The server's own is its fault."""
    if len(json.dumps(callers)) <= _MAX_METADATA_BYTES < len(json.dumps({**callers, **ours})):
        problem = f"The tools, with the run's ids, are over {_MAX_METADATA_BYTES:,} bytes."
        raise Refusal(413, "tools_too_large", problem, "Send fewer tools, or shorter schemas.")


def result_ids_of(run: RunInput, pending: Sequence[PendingCall]) -> dict[str, str]:
    """For each call that the client has answered itself, the id of its own tool message."""
    its_own = {call.id for call in pending if call.kind == "client"}
    return {
        call_id: message.id[:256] or result_id(call_id)
        for message in run.messages
        if message.role == "tool" and (call_id := message.tool_call_id or "") in its_own
    }


def read_answers(run: RunInput, pending: Sequence[PendingCall]) -> dict[str, Answer]:
    """The answers to what the store says is pending."""
    kinds = {call.id: call.kind for call in pending}
    arguments = {call.id: call.arguments for call in pending}
    answers: dict[str, Answer] = {}
    results = {each.tool_call_id or "": each for each in run.messages if each.role == "tool"}
    for call_id, message in results.items():
        if kinds.get(call_id) == "client":
            answers[call_id] = _read_result(message)
    for entry in run.resume or ():
        if kinds.pop(entry.interrupt_id, None) != "approval":
            raise Refusal(
                409,
                "unknown_interrupt",
                f"Interrupt {entry.interrupt_id[:100]!r} is not open, or is answered twice.",
                "Load the thread's messages, and answer each of turn.interrupts once.",
            )
        answers[entry.interrupt_id] = _read_approval(entry, arguments[entry.interrupt_id])
    return answers


def _read_result(message: ClientMessage) -> Answer:
    content = [] if message.content is None else read_parts(message.content)
    if message.error is None:
        return Provide(content or "")
    # What a tool did before it failed matters too. A reloaded message has one text in both.
    texts = dict.fromkeys(filter(None, [message.error, text_of(content)]))
    return Provide(ToolError("\n\n".join(texts)))


def _read_approval(entry: Resume, asked: Mapping[str, Any]) -> Answer:
    if entry.status == "cancelled":
        return Deny()
    remedy = 'Set payload to {"approved": true} or {"approved": false}; "arguments" is optional.'
    approval = convert(entry.payload, _Approval, "The approval", remedy)
    require_whole(json.dumps(approval).decode())
    if not approval.approved:
        return Deny(approval.reason)
    return Approve(None if _is_same(approval.arguments, asked) else approval.arguments)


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
