"""What `DefaultChatTransport` posts. Only its new messages and answers are believed."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import attrs
import msgspec

from ..._threads.callers import check_id, digest_of
from ..._threads.errors import Conflict
from ..._threads.matching import find_or_start
from ..._threads.records import Json, branch_of, notes_of, pending_of
from ..._threads.request import (
    MAX_NEW_MESSAGES,
    ClientAnswer,
    ClientContext,
    ClientMessage,
    Request,
)
from ..._threads.turns import ThreadTurns
from ..._values import json
from ..._values.errors import ToolError
from ..._values.messages import Content, TextPart
from ..._values.pausing import Answer, Provide
from ...store import TurnRecord
from .._input import (
    UNKNOWN_PART,
    Tools,
    check_thread_id,
    convert,
    read_approval,
    read_each,
    read_media,
    read_text,
    require_few_messages,
    require_whole,
)
from .history import reply_id, turns_up_to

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
    tools: Tools | None = None
    context: list[ClientContext] | None = None
    replace: bool | None = None


@attrs.frozen(kw_only=True)
class ChatRequest(Request):
    reply_id: str | None = None  # the assistant message that holds the answers


def read_request(body: object) -> ChatRequest:
    require_few_messages(body)
    chat = convert(body, _Body, "The body", _REMEDY)
    spoken = [each for each in chat.messages if each.role != "system"]
    prompts = list(itertools.takewhile(lambda each: each.role == "user", reversed(spoken)))[::-1]
    reply = spoken[-len(prompts) - 1] if len(spoken) > len(prompts) else None
    # A model may use an id again, and then only its last call can be pending.
    calls = {x.tool_call_id: x for x in reply.read_parts() if x.tool_call_id} if reply else {}
    outputs = [x for x in calls.values() if x.state in ("output-available", "output-error")]
    approvals = [x for x in calls.values() if x.state == "approval-responded"]
    if prompts:
        run_id = "message-" + digest_of(prompts[-1].id)
        approvals = []  # The user moved on. The client would resend a refused one for ever.
    else:
        run_id = _answers_id(reply, outputs, approvals)
    is_again = chat.trigger == "regenerate-message" or chat.message_id in [
        x.id for x in prompts[-1:]
    ]
    request = ChatRequest(
        thread_id=check_thread_id(check_id("id", chat.id)),
        run_id=run_id,
        # One over the limit is enough to refuse them. Any before that are old, or too many.
        messages=[_prompt(each) for each in prompts[-MAX_NEW_MESSAGES - 1 :]],
        results=[ClientAnswer(x.tool_call_id, partial(_read_result, x)) for x in outputs],
        approvals=[
            ClientAnswer(x.tool_call_id, partial(read_approval, _verdict(x))) for x in approvals
        ],
        tools=chat.tools or (),
        context=chat.context or (),
        reply_id=reply.id if reply else None,
        replace=bool(chat.replace),
        is_edit=bool(prompts and (is_again or chat.replace)),
    )
    require_whole([chat.tools, chat.context])
    return request


def _answers_id(reply: _Message | None, outputs: list[_Part], approvals: list[_Part]) -> str:
    """Stores hold these ids, so what is digested must not change, even in its order."""
    results = [
        {"role": "tool", "id": "", "content": text, "toolCallId": x.tool_call_id, "error": error}
        for x in outputs
        for text, error in [_text_or_error(x)]
    ]
    verdicts = [
        {"interruptId": x.tool_call_id, "status": "resolved", "payload": _verdict(x)}
        for x in approvals
    ]
    return ANSWERS + digest_of([reply and [reply.id, len(reply.parts)], results, verdicts])


def _prompt(message: _Message) -> ClientMessage:
    parts = [x for x in message.read_parts() if not x.type.startswith("data-")]
    return ClientMessage(message.id, partial(read_each, parts, _read_part))


def _read_part(part: _Part) -> Content:
    if part.type != "file":
        return TextPart(part.text) if part.type == "text" else UNKNOWN_PART
    kind = "image" if part.media_type.startswith("image/") else "document"
    return read_media(kind, "url", part.url, part.media_type, part.filename)


def _text_or_error(part: _Part) -> tuple[str | None, str | None]:
    if part.state == "output-error":
        return None, part.error_text or "The tool failed."
    return part.output if isinstance(part.output, str) else json.dumps(part.output).decode(), None


def _read_result(part: _Part) -> Answer:
    text, error = _text_or_error(part)
    return Provide(ToolError(error) if error else read_text(text or ""))


def _verdict(part: _Part) -> Json:
    given = part.approval or _Approval()
    # The user said yes to what the page holds, so another input is an edit.
    edit = {"arguments": part.input} if given.approved else {}
    return {"approved": given.approved, "reason": given.reason or "", **edit}


async def find_or_start_chat(turns: ThreadTurns, run: ChatRequest) -> TurnRecord:
    latest = await turns.latest()
    standing = await turns.standing(latest)
    reply = await turns_up_to(turns, standing) if standing else []
    if run.run_id.startswith(ANSWERS):
        for record in reply:
            if notes_of(record)["run_id"] == run.run_id:
                return record
    # An answer in another message was meant for another call, even if their ids are the same.
    is_current = bool(reply) and reply_id(reply[0]) == run.reply_id and not run.is_edit
    kinds = {call.id: call.kind for call in pending_of(standing)} if is_current else {}

    def still_open(answers: Sequence[ClientAnswer], kind: str) -> list[ClientAnswer]:
        # Tied to the branch that was checked here, in case another process edits it meanwhile.
        fitting = (x for x in answers if kinds.get(x.call_id) == kind)
        return [ClientAnswer(branch_of(standing) + x.call_id, x.read) for x in fitting]

    results, approvals = still_open(run.results, "client"), still_open(run.approvals, "approval")
    if run.approvals and not (approvals or results):
        raise Conflict(
            "unknown_interrupt",
            "That approval is no longer open. It may have been answered elsewhere.",
            "Load the chat's messages, to see what became of the call.",
        )
    last_call_id = results[-1].call_id if results and not run.messages else None
    run = attrs.evolve(run, results=results, approvals=approvals, last_call_id=last_call_id)
    if run.is_edit and latest is not None:
        # The client's requests to regenerate are all alike, so one counts as a repeat only while
        # the turn that it started is live.
        notes = notes_of(latest)
        is_repeat = latest.outcome is None and notes["message_id"] == run.messages[-1].id
        is_repeat &= bool(notes["replaces"]) or not run.replace
        run = attrs.evolve(run, run_id=notes["run_id"] if is_repeat else f"after-{latest.id}")
    return await find_or_start(turns, run)
