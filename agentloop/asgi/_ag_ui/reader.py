"""The little that is taken from a client's RunAgentInput. The rest of it is never believed."""

import itertools
from functools import partial
from typing import Any, Literal

import msgspec

from ..._threads.callers import check_id
from ..._threads.records import T
from ..._threads.request import ClientAnswer, ClientContext, ClientMessage, Request
from ..._values.errors import ToolError
from ..._values.messages import Content, TextPart, text_of
from ..._values.pausing import Answer, Deny, Provide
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


class _Message(msgspec.Struct, rename="camel"):
    role: str
    id: str = ""
    content: Any = None
    tool_call_id: str | None = None
    error: str | None = None


class _Resume(msgspec.Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class _RunInput(msgspec.Struct, rename="camel"):
    thread_id: str
    run_id: str
    messages: list[_Message] = []
    tools: Tools | None = None
    context: list[ClientContext] | None = None
    resume: list[_Resume] | None = None
    state: Any = None
    forwarded_props: Any = None


class _Props(msgspec.Struct):
    replace: bool | None = None


class _Kind(msgspec.Struct):
    type: str


class _Text(msgspec.Struct):
    text: str = ""


class _Source(msgspec.Struct, rename="camel"):
    type: str
    value: str = ""
    mime_type: str | None = None


class _Media(msgspec.Struct):
    source: _Source
    metadata: Any = None


class _Binary(msgspec.Struct, rename="camel"):
    """How clients sent every attachment before AG-UI 1.0."""

    mime_type: str
    data: str | None = None
    url: str | None = None
    filename: str | None = None


def read_request(body: object) -> Request:
    remedy = "Send an AG-UI RunAgentInput, with threadId, runId and messages."
    require_few_messages(body)
    run = convert(body, _RunInput, "The body", remedy)
    props = run.forwarded_props if isinstance(run.forwarded_props, dict) else {}
    replace = convert(props, _Props, "forwardedProps", "Set replace to true or false.").replace
    spoken = [each for each in run.messages if each.role in ("user", "assistant", "tool")]
    said = list(itertools.takewhile(lambda each: each.role == "user", reversed(spoken)))[::-1]
    request = Request(
        thread_id=check_thread_id(run.thread_id),
        run_id=check_id("runId", run.run_id),
        messages=[ClientMessage(x.id, partial(_read_parts, x.content)) for x in said],
        results=[
            ClientAnswer(x.tool_call_id or "", partial(_read_result, x), x.id)
            for x in spoken
            if x.role == "tool"
        ],
        approvals=[
            ClientAnswer(x.interrupt_id, partial(_read_resume, x)) for x in run.resume or ()
        ],
        last_call_id=spoken[-1].tool_call_id if spoken else None,
        tools=run.tools or (),
        context=run.context or (),
        replace=bool(replace),
        is_edit=bool(replace),
        state=None if run.state == {} else run.state,  # which stock clients send for none
    )
    require_whole([run.tools, run.context, run.state])
    return request


def _read_resume(entry: _Resume) -> Answer:
    return Deny() if entry.status == "cancelled" else read_approval(entry.payload)


def _read_result(message: _Message) -> Answer:
    content = [] if message.content is None else _read_parts(message.content)
    if message.error is None:
        return Provide(content or "")
    # What a tool did before it failed matters too. A reloaded message has one text in both.
    texts = dict.fromkeys(filter(None, [message.error, text_of(content)]))
    return Provide(ToolError("\n\n".join(texts)))


def _read_parts(content: object) -> list[Content]:
    if isinstance(content, str):
        return read_text(content)
    return read_each(_as(content, list[object]), _read_part)


def _as(value: object, kind: type[T]) -> T:
    remedy = "Set content to a string, or a list of text, image, audio, video and document parts."
    return convert(value, kind, "A message's content", remedy)


def _read_part(part: object) -> Content:
    kind = _as(part, _Kind).type
    if kind == "text":
        return TextPart(_as(part, _Text).text)
    if kind == "binary":
        old = _as(part, _Binary)
        kind = "image" if old.mime_type.startswith("image/") else "document"
        where = "data" if old.data else "url" if old.url else "file"
        return read_media(kind, where, old.data or old.url or "", old.mime_type, old.filename)
    if kind not in ("image", "audio", "video", "document"):
        return UNKNOWN_PART
    media = _as(part, _Media)
    name = media.metadata.get("filename") if isinstance(media.metadata, dict) else None
    source, name = media.source, name if isinstance(name, str) else None
    return read_media(kind, source.type, source.value, source.mime_type or "", name)
