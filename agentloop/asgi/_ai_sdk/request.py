"""What `DefaultChatTransport` posts, as the input that the app's rules take.

Only new user messages and answers are read. The rest of the client's history is never believed.
"""

import itertools
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from ..._values import json
from .._branches import branch_of
from .._callers import check_id, digest_of
from .._edits import find_message
from .._http import Json, Refusal
from .._input import ClientMessage, Resume, RunInput, read_input
from .._matching import find_or_start, is_unchanged
from .._notes import notes_of
from .._parts import convert, read_parts
from .._prompts import MAX_NEW_MESSAGES
from .._turns import ThreadTurns, pending_of
from .replies import reply_id, turns_up_to

if TYPE_CHECKING:
    from ...store import TurnRecord

ANSWERS = "answers-"
"""Begins the run id of a request that only answers. Run ids are ours: the client sends none."""

_REMEDY = "Send what the AI SDK's DefaultChatTransport does: an id, and messages with parts."


class _Approval(msgspec.Struct):
    approved: bool | None = None
    reason: str | None = None


class _Part(msgspec.Struct, rename="camel"):
    type: str
    text: str = ""
    url: str = ""
    media_type: str = ""
    filename: str | None = None
    tool_call_id: str = ""
    state: str = ""
    input: Any = None
    output: Any = None
    error_text: str | None = None
    approval: _Approval | None = None


class _Message(msgspec.Struct):
    id: str
    role: str
    parts: list[Any]

    def read_parts(self) -> list[_Part]:
        return convert(self.parts, list[_Part], "A message's parts", _REMEDY)


class _Body(msgspec.Struct, rename="camel"):
    id: str
    messages: list[_Message]
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None
    tools: Any = None
    context: Any = None


class _ChatRun(RunInput):
    reply_id: str | None = None  # the assistant message that holds the answers
    is_sent_again: bool = False  # an edit or a regeneration


def read_request(body: object) -> RunInput:
    chat = convert(body, _Body, "The body", _REMEDY)
    spoken = [each for each in chat.messages if each.role != "system"]
    prompts = list(itertools.takewhile(lambda each: each.role == "user", reversed(spoken)))[::-1]
    reply = spoken[-len(prompts) - 1] if len(spoken) > len(prompts) else None
    # A model may use an id again, and then only its last call can be pending.
    calls = {x.tool_call_id: x for x in reply.read_parts() if x.tool_call_id} if reply else {}
    outputs = [
        _output(x) for x in calls.values() if x.state in ("output-available", "output-error")
    ]
    approvals = [_approval(x) for x in calls.values() if x.state == "approval-responded"]
    if prompts:
        run_id = "message-" + digest_of(prompts[-1].id)
        approvals = []  # The user moved on. The client would resend a refused one for ever.
    else:
        run_id = ANSWERS + digest_of([reply and [reply.id, len(reply.parts)], outputs, approvals])
    shared = {"threadId": check_id("id", chat.id), "tools": chat.tools, "context": chat.context}
    run = _ChatRun(**msgspec.structs.asdict(read_input({**shared, "runId": run_id})))
    # One over the limit is enough to refuse them. Any before that are old, or too many.
    run.messages = [*outputs, *map(_prompt, prompts[-MAX_NEW_MESSAGES - 1 :])]
    run.resume = approvals
    run.reply_id = reply.id if reply else None
    run.is_sent_again = bool(prompts) and (
        chat.trigger == "regenerate-message" or chat.message_id == prompts[-1].id
    )
    return run


def _prompt(message: _Message) -> ClientMessage:
    parts = [_content(x) for x in message.read_parts() if not x.type.startswith("data-")]
    return ClientMessage("user", message.id, parts)


def _content(part: _Part) -> Json:
    if part.type != "file":
        return {"type": "text" if part.type == "text" else "unknown", "text": part.text}
    return {
        "type": "image" if part.media_type.startswith("image/") else "document",
        "source": {"type": "url", "value": part.url, "mimeType": part.media_type},
        "metadata": {"filename": part.filename},
    }


def _output(part: _Part) -> ClientMessage:
    if part.state == "output-error":
        error = part.error_text or "The tool failed."
        return ClientMessage("tool", tool_call_id=part.tool_call_id, error=error)
    text = part.output if isinstance(part.output, str) else json.dumps(part.output).decode()
    return ClientMessage("tool", content=text, tool_call_id=part.tool_call_id)


def _approval(part: _Part) -> Resume:
    given = part.approval or _Approval()
    payload: Json = {"approved": given.approved, "reason": given.reason or ""}
    if given.approved:  # The user said yes to what the page holds, so another input is an edit.
        payload["arguments"] = part.input
    return Resume(part.tool_call_id, "resolved", payload)


async def find_or_start_chat(turns: ThreadTurns, run: RunInput) -> "TurnRecord":
    assert isinstance(run, _ChatRun)
    latest = await turns.latest()
    reply = await turns_up_to(turns, latest) if latest else []
    if run.run_id.startswith(ANSWERS):
        for record in reply:
            if notes_of(record)["run_id"] == run.run_id:
                return record
    # An answer in another message was meant for another call, even if their ids are the same.
    is_current = bool(reply) and reply_id(reply[0]) == run.reply_id and not run.is_sent_again
    kinds = {call.id: call.kind for call in pending_of(latest)} if is_current else {}
    run.messages = [
        x for x in run.messages if x.role == "user" or kinds.get(x.tool_call_id or "") == "client"
    ]
    still_open = [x for x in run.resume or () if kinds.get(x.interrupt_id) == "approval"]
    if run.resume and not (still_open or run.messages):
        raise Refusal(
            409,
            "unknown_interrupt",
            "That approval is no longer open. It may have been answered elsewhere.",
            "Load the chat's messages, to see what became of the call.",
        )
    run.resume = still_open
    # Tied to the branch that was checked here, in case another process edits the thread meanwhile.
    for approval in still_open:
        approval.interrupt_id = branch_of(latest) + approval.interrupt_id
    for output in run.messages:
        output.tool_call_id = output.tool_call_id and branch_of(latest) + output.tool_call_id
    if run.is_sent_again and latest is not None:
        if not turns.rules.allow_edits:
            await _refuse_edit(turns, latest, run.messages[-1])
        # The client's requests to regenerate are all alike, so one counts as a repeat only while
        # the turn that it started is live.
        notes = notes_of(latest)
        is_repeat = latest.outcome is None and notes["message_id"] == run.messages[-1].id
        run.run_id = notes["run_id"] if is_repeat else f"after-{latest.id}"
    return await find_or_start(turns, run)


async def _refuse_edit(turns: ThreadTurns, latest: "TurnRecord", prompt: ClientMessage) -> None:
    """The client has dropped what followed the prompt, and must hear that the store has not."""
    if (held := await find_message(turns.store, latest, prompt.id)) is None:
        return
    is_retry = held.is_last and held.last_turn.status not in ("completed", "paused")
    if not (is_retry and is_unchanged(turns.thread, held, read_parts(prompt.content))):
        raise Refusal(
            403,
            "edits_not_allowed",
            "This server does not let a message be edited, or answered again.",
            "Load the chat's messages and send a new one, or set create_app(allow_edits=True).",
        )
