"""From an editor's prompt to content, and from events and stored messages to ACP's updates."""

import base64
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from acp import schema

from .._threads.calls import Moment, OpenCalls
from .._threads.errors import invalid_request
from .._threads.records import Json
from .._values import events, json
from .._values.errors import ConfigError
from .._values.messages import (
    AssistantMessage,
    Citation,
    Content,
    FilePart,
    ImagePart,
    Message,
    ReasoningPart,
    TextPart,
    ToolCall,
    ToolResultMessage,
)
from .._values.pausing import PendingCall, nested_id
from .._wire.media import as_base64
from ._terminal import printable, printable_lines

_ATTACHED = re.compile(r"\[Attached: (\S+)\]\n(.*)", re.DOTALL)
_MARKUP = re.compile(r"[\n\\`*_~<&\[#>]")
# An editor picks an icon by the kind, which we guess from the first word of the tool's name.
_VERBS = {
    "read": "read list view",
    "edit": "edit write create",
    "delete": "delete remove",
    "move": "move rename",
    "search": "search grep glob find",
    "execute": "run bash shell",
    "fetch": "fetch web",
}
_KINDS = {verb: kind for kind, verbs in _VERBS.items() for verb in verbs.split()}


def read_block(block: Any) -> Content:
    name: str | None
    try:
        match getattr(block, "resource", block):
            case schema.TextContentBlock(text=text):
                return TextPart(text)
            case schema.ResourceContentBlock(name=name, uri=uri):
                return TextPart(f"[{name}]({uri})")
            case schema.TextResourceContents(uri=uri, text=text):
                return TextPart(f"[Attached: {uri}]\n{text}")
            case schema.BlobResourceContents(blob=encoded, mime_type=media_type, uri=uri):
                name = uri
            case media:
                encoded, media_type, name = media.data, media.mime_type, None
        data = base64.b64decode(encoded, validate=True)
        if media_type and media_type.startswith("image/"):
            return ImagePart(data, media_type)
        return FilePart(data, media_type or "application/octet-stream", name=name)
    except (ValueError, ConfigError):
        problem = f"The prompt's {block.type} is not base64 data with a media type."
        raise invalid_request(problem, "Attach it again.") from None


def _block(part: Content) -> Json:
    if isinstance(part, TextPart):
        return {"type": "text", "text": part.text}
    if isinstance(part, ImagePart):
        return {"type": "image", "data": as_base64(part), "mimeType": part.media_type}
    file = {"uri": part.name or "attachment:", "blob": as_base64(part), "mimeType": part.media_type}
    return {"type": "resource", "resource": file}


def _shown(parts: Sequence[Content]) -> list[Json]:
    """Editors render text as Markdown, which would garble a file's or a command's lines."""
    blocks = list(map(_block, parts))
    for block in blocks:
        if _MARKUP.search(text := block.get("text", "")):
            fence = max(re.findall("`{2,}", text), key=len, default="``") + "`"
            block["text"] = "\n".join([fence, text.removesuffix("\n"), fence])
    return [{"type": "content", "content": block} for block in blocks]


def _chunk(kind: str, block: Json, message_id: str) -> Json:
    return {"sessionUpdate": f"{kind}_chunk", "content": block, "messageId": message_id}


def remark(text: str) -> Json:
    """A paragraph of our own, among the agent's."""
    return _chunk("agent_message", _block(TextPart(f"\n\n{text}\n\n")), secrets.token_hex(8))


class Translator:
    """Follows one turn, or replays a conversation, and closes each call that it opens.

    A sub-agent has a translator of its own. Its calls are shown beside its parent's.

    Args:
        path: The names of the calls that it is inside, as they go before a title.
        inside: The editor's id for the innermost of them.
    """

    def __init__(self, folder: Path, path: str = "", inside: str | None = None) -> None:
        self._folder, self._path, self._inside = folder, path, inside
        # The editor's id and the name. Ours are random, as a model may use an id again.
        self._calls = OpenCalls[tuple[str, str]]("Not run: the turn or its reply was cut short.")
        self._children: dict[str, tuple[str, Translator]] = {}  # each with the call that runs it
        self._message_id = secrets.token_hex(8)
        self._said: list[str] = []  # in this attempt

    def translate(self, event: events.Event) -> Iterator[Json]:
        match event:
            case events.TextDelta(text=text) if text:
                self._said.append(text)
                yield from self._say("agent_message", _block(TextPart(text)))
            case events.ReasoningDelta(text=text) if text:
                yield from self._say("agent_thought", _block(TextPart(text)))
            case events.ToolCallDelta() if event.call_id not in self._calls.views:
                yield self._show(event.call_id, event.name, None, "pending")
            case events.HostedToolCalled():
                yield self._show("", event.name, event.arguments, "completed")
                self._calls.close("")
            case events.ToolStarted():
                if self._inside and self._said:  # a sub-agent's words go in its call
                    yield _update(self._inside, content=_shown([TextPart("".join(self._said))]))
                    self._said = []
                yield self._show(event.call_id, event.name, event.arguments, "in_progress")
                self._calls.states[event.call_id] = "running"
            case events.ToolBackgrounded() if event.call_id in self._calls.views:
                self._calls.states[event.call_id] = "background"
                content = _shown([TextPart("It goes on in the background.")])
                yield _update(self._calls.views[event.call_id][0], content=content)
            case events.ToolFinished():
                yield from self._finish(event.call_id, event.status, event.content)
            case events.StepStarted():
                yield from self.close("next_step")
            case events.StepFinished():
                yield from self._cite(event.citations)
                yield from self.close("step_end")
            case events.Retrying():
                if self._said and not self._inside:  # ACP cannot take text back
                    yield remark("[That reply failed, and is discarded. Trying again.]")
                yield from self.close("retry")
            case events.MediaLeftOut() if not self._inside:
                yield remark(f"[The model was not given the {event.media_type}: {event.reason}]")
            case events.SubagentEvent(call_id=call_id, event=inner):
                if inner.turn_id not in self._children:
                    id, name = self._calls.views.get(call_id, ("", ""))
                    child = Translator(self._folder, f"{self._path}{name} > ", id or self._inside)
                    self._children[inner.turn_id] = call_id, child
                yield from self._children[inner.turn_id][1].translate(inner)
                if isinstance(inner, events.TurnFinished):
                    del self._children[inner.turn_id]
            case events.TurnFinished():
                yield from self._cite(event.citations)
                yield from self.close("turn_end")

    def question(self, call: PendingCall, outer: str = "") -> tuple[str, Json]:
        """The call's name with those that it is inside, and the update that shows it in full."""
        for call_id, child in self._children.values():
            if call.id.startswith(inner := outer + nested_id(call_id, "")):
                return child.question(call, inner)
        update = self._show(call.id.removeprefix(outer), call.name, call.arguments, "pending")
        lines = [
            f"{key}: {value if isinstance(value, str) else json.dumps(value).decode()}\n"
            for key, value in call.arguments.items()
        ]
        update["content"] = _shown([TextPart(printable_lines(x)) for x in lines])
        return self._path + call.name, update

    def replay(self, message: Message) -> Iterator[Json]:
        if isinstance(message, AssistantMessage):
            yield from self.close("next_step")
            for call in message.hosted_calls:
                hosted = events.HostedToolCalled(name=call.name, arguments=call.arguments)
                yield from self.translate(hosted)
            for part in message.content:
                if isinstance(part, ToolCall):
                    yield self._show(part.id, part.name, part.arguments, "pending")
                    self._calls.states[part.id] = "running"  # if no result follows, it may have run
                elif isinstance(part, TextPart | ReasoningPart) and part.text:
                    kind = "agent_message" if isinstance(part, TextPart) else "agent_thought"
                    yield from self._say(kind, _block(TextPart(part.text)))
            yield from self._cite(message.citations)
        elif isinstance(message, ToolResultMessage):
            if not message.is_background:
                yield from self._finish(message.call_id, message.status, message.content)
            elif message.call_id in self._calls.views:
                self._calls.states[message.call_id] = "background"
        elif message.call_id and message.status:  # a background call's outcome, after its heading
            yield from self._finish(message.call_id, message.status, message.content[1:])
        elif message.source in ("prompt", "steer"):
            yield from self.close("next_step")
            for block in map(_block, message.content):
                if file := _ATTACHED.match(block.get("text", "")):
                    block = {"type": "resource", "resource": {"uri": file[1], "text": file[2]}}
                yield from self._say("user_message", block)

    def close(self, moment: Moment) -> Iterator[Json]:
        self._message_id, self._said = secrets.token_hex(8), []
        for result in self._calls.cut_off_by(moment):
            yield from self._finish(*result)

    def _say(self, kind: str, block: Json) -> Iterator[Json]:
        if not self._path:
            yield _chunk(kind, block, f"{self._message_id}-{kind}")

    def _cite(self, citations: Sequence[Citation]) -> Iterator[Json]:
        for url, title in {each.url: each.title for each in citations}.items():
            link = {"type": "resource_link", "uri": url, "name": title or url}
            yield from self._say("agent_message", link)

    def _show(self, id: str, name: str, arguments: Mapping[str, Any] | None, status: str) -> Json:
        if is_new := id not in self._calls.views:
            self._calls.open(id, (secrets.token_hex(8), name))
        subject = next((x for x in (arguments or {}).values() if isinstance(x, str)), "")
        title = f"{self._path}{name} {subject[:80]}{'…' if subject[80:] else ''}".strip()
        kind = _KINDS.get(name.partition("_")[0], "other")
        update = _update(self._calls.views[id][0], status=status, name=name, kind=kind)
        update["title"] = printable(title)
        if arguments is not None:
            update["rawInput"] = arguments
            if isinstance(path := arguments.get("path"), str):
                update["locations"] = [{"path": str(self._folder / path)}]
        return update | {"sessionUpdate": "tool_call"} if is_new else update

    def _finish(self, id: str, status: str, content: Sequence[Content]) -> Iterator[Json]:
        for turn_id, (call_id, child) in list(self._children.items()):
            if call_id == id:
                del self._children[turn_id]
                yield from child.close("turn_end")
        if view := self._calls.views.get(id):
            self._calls.close(id)
            ending = "completed" if status == "ok" else "failed"
            yield _update(view[0], status=ending, content=_shown(content))


def _update(id: str, **fields: object) -> Json:
    return {"sessionUpdate": "tool_call_update", "toolCallId": id, **fields}
