"""A history made fit to send, whatever the wire format and however its turns ended.

What is sent for a message depends only on the messages before it, so each request begins as the
last one did and providers' prompt caches keep working. A message that needs no change is reused.
"""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from .._values import json
from .._values.messages import (
    AssistantMessage,
    Content,
    Message,
    ProviderPart,
    ReasoningPart,
    ReplyPart,
    TextPart,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    parse_arguments,
)
from .found_tools import FoundTools
from .media import is_text_file
from .rules import rules_for
from .think_tags import as_written
from .tokens import is_for_caller

if TYPE_CHECKING:  # what judges images and files is imported only if there are any
    from .media_filter import Attachments, PartIndex, Sniffed
    from .media_rules import MediaRules

ANY_ID = re.compile(r".+")
_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_NO_CONTENT = (TextPart("(empty)"),)
_WORK_ON_MESSAGES = (
    *("_rules", "_ids", "_seen", "_prepared", "provider_data", "_latest_round"),
    *("_encoding", "_settled", "_settled_end"),
)


class HistoryCache:
    """Prepares one turn's requests. Each message is worked on once, not at every step.

    Attributes:
        provider_data: That of every `ProviderPart` in the prepared history.
        output_schema: The latest one, as given and as sent.
        called: The name that the turn's replies get now. A wrapper's differs from its model's.
        untrimmed: Gives the turn's history as it is before any hook; empty outside a turn.
        key: What OpenAI is to route the turn's requests by, once it is worked out.
        spent: How many messages, from the start, hold state that the server no longer has.
    """

    def __init__(self) -> None:
        self.media = MediaMemory()
        self.output_schema: tuple[Mapping[str, Any], Mapping[str, Any]] | None = None
        self.found: FoundTools | None = None
        self.untrimmed: Callable[[], tuple[Message, ...]] = tuple
        self.called = self.key = ""
        self.spent = 0
        self._reader = "", "", ""
        self._begin("", ANY_ID)

    def for_next_turn(self, history: tuple[Message, ...]) -> "HistoryCache | None":
        """A cache with only the work done on `history`; `None` if a hook sent something else."""
        if not self._seen or history[: len(self._seen)] != self._seen:
            return None
        work = {name: getattr(self, name) for name in _WORK_ON_MESSAGES}
        vars(following := HistoryCache()).update(work)
        return following

    def address(self, api: str, host: str, model: str) -> None:
        """Say whom the next request is for, as `rules_for` is told."""
        self._reader = api, host, model

    def _may_read(self, writer: str) -> bool:
        api, host, model = self._reader
        if not model or writer in ("", model, self.called):
            return True
        lineage = rules_for(api, host, model).lineage
        return bool(lineage) and lineage == rules_for(api, host, writer).lineage

    def _begin(self, origin: str, valid_id: re.Pattern[str]) -> None:
        self._rules = origin, valid_id, self._reader, self.spent
        self._ids = _CallIds(valid_id)
        self._seen: tuple[Message, ...] = ()
        self._prepared: list[Message] = []
        self.provider_data: list[Mapping[str, Any]] = []
        self._latest_round = 0  # the index at which it begins
        self._encoding: object = None
        self._settled: list[object] = []  # the encoded items of the messages before `_settled_end`
        self._settled_end = 0

    def prepare(
        self, messages: tuple[Message, ...], origin: str, valid_id: re.Pattern[str] = ANY_ID
    ) -> Sequence[Message]:
        """`messages` as a provider will accept them.

        - No text is blank, unless it carries provider data, and no message is empty. A reply that
          is only reasoning is left out.
        - Reasoning, signatures and provider data are kept only in replies from `origin`, by a
          model whose own the addressed one takes.
        - Each call has a legal name, a JSON object as arguments, and an id that is unique and
          matches `valid_id`. A replacement id is nine letters and digits, which suits everyone.
        """
        rules = origin, valid_id, self._reader, self.spent
        if rules != self._rules or messages[: len(self._seen)] != self._seen:
            self._begin(origin, valid_id)  # another model, or a hook has edited the history
        for index in range(len(self._seen), len(messages)):
            message = messages[index]
            if isinstance(message, AssistantMessage) and (
                index < self.spent or not self._may_read(message.model)
            ):
                message = attrs.evolve(message, origin="another model")
            if (prepared := _prepare(message, origin, self._ids)) is not None:
                self._add(prepared)
        self._seen = messages
        return self._prepared

    def _add(self, message: Message) -> None:
        if isinstance(message, AssistantMessage):
            follows_user = self._prepared and not isinstance(self._prepared[-1], AssistantMessage)
            for part in message.content:
                if isinstance(part, ProviderPart):
                    self.provider_data.append(part.provider_data)
                elif follows_user and (
                    isinstance(part, ToolCall)
                    or (isinstance(part, TextPart) and not _is_blank(part.text))
                ):
                    self._latest_round = len(self._prepared)
        self._prepared.append(message)

    def items(self, encode: Callable[..., list[Any]], *options: object) -> list[Any]:
        """The prepared history as a format's items, of which only the last round's may be edited.

        A round begins at a reply with calls or text that follows the user's side. No format
        merges across that point, so `encode(messages, is_start, *options)` may be given the
        history in runs of rounds. The last round may still grow.
        """
        if (encode, options) != self._encoding:
            self._encoding, self._settled, self._settled_end = (encode, options), [], 0
        start, end = self._settled_end, self._latest_round
        if start < end:
            run = encode(self._prepared[start:end], start == 0, *options)
            # Images and files are encoded already, and are too large to copy.
            has_media = any(map(_holds_media, self._prepared[start:end]))
            self._settled += run if has_media else [json.encoded(item) for item in run]
            self._settled_end = end
        return self._settled + encode(self._prepared[end:], end == 0, *options)


def _holds_media(message: Message) -> bool:
    return not isinstance(message, AssistantMessage) and not all(
        isinstance(part, TextPart) or is_text_file(part) for part in message.content
    )


def _prepare(message: Message, origin: str, ids: "_CallIds") -> Message | None:
    if isinstance(message, AssistantMessage):
        is_own = message.origin == origin
        parts = _reply_parts(as_written(message) if is_own else message, is_own, ids)
        if {ReasoningPart}.issuperset(map(type, parts)):
            return None
        return message if parts == message.content else attrs.evolve(message, content=parts)
    if isinstance(message, ToolResultMessage):
        call_id, name = ids.for_result(message.call_id), _legal_name(message.name)
        if call_id != message.call_id or name != message.name:
            message = attrs.evolve(message, call_id=call_id, name=name)
    content = _without_blanks(message.content)
    return message if content == message.content else attrs.evolve(message, content=content)


class _CallIds:
    """Gives each call the id to send, and its result the same."""

    def __init__(self, valid: re.Pattern[str]) -> None:
        self._valid = valid
        self._used: set[str] = set()
        self._unanswered: list[tuple[str, str]] = []

    def for_call(self, given: str) -> str:
        sent, salt = given, len(self._used)
        if given in self._used or not self._valid.fullmatch(given):
            while sent == given or sent in self._used:
                sent = hashlib.sha256(f"{salt}:{given!a}".encode()).hexdigest()[:9]
                salt += 1
        self._used.add(sent)
        self._unanswered.append((given, sent))
        return sent

    def for_result(self, given: str) -> str:
        while self._unanswered:  # results come in call order
            call_id, sent = self._unanswered.pop(0)
            if call_id == given:
                return sent
        return given


def _is_blank(text: str) -> bool:
    return not text or text.isspace()


def _without_blanks(content: tuple[Content, ...]) -> tuple[Content, ...]:
    if len(content) == 1 and type(part := content[0]) is TextPart and not _is_blank(part.text):
        return content
    kept = [part for part in content if not (isinstance(part, TextPart) and _is_blank(part.text))]
    return tuple(kept) or _NO_CONTENT


def _legal_name(name: str) -> str:
    # A model can invent a name that its own provider then refuses to be sent.
    if _TOOL_NAME.fullmatch(name):
        return name
    return re.sub(r"[^A-Za-z0-9_-]", "_", name[:64]) or "unnamed"


def _reply_parts(message: AssistantMessage, is_own: bool, ids: _CallIds) -> tuple[ReplyPart, ...]:
    parts: list[ReplyPart] = []
    gap = ""  # blank text, which may be all that parts two words
    for part in message.content:
        if isinstance(part, ToolCall):
            parts.append(_call(part, is_own, ids))
        elif isinstance(part, TextPart):
            if is_own and part.provider_data:
                parts.append(part)
            elif _is_blank(part.text):
                gap += part.text
                continue
            else:
                parts.append(TextPart(gap + part.text) if gap or part.provider_data else part)
            gap = ""
        elif is_own and not (type(part) is ProviderPart and is_for_caller(part.provider_data)):
            parts.append(part)
    return tuple(parts)


def _call(call: ToolCall, is_own: bool, ids: _CallIds) -> ToolCall:
    call_id, name = ids.for_call(call.id), _legal_name(call.name)
    arguments = "{}" if parse_arguments(call.arguments_json) is None else call.arguments_json
    data = call.provider_data if is_own else None
    is_same = call_id == call.id and name == call.name and arguments == call.arguments_json
    is_same = is_same and data is call.provider_data
    return call if is_same else ToolCall(call_id, name, arguments, provider_data=data)


class MediaMemory:
    """What one turn knows of its images and files. Each message is looked at once.

    Attributes:
        learned: The rules that got a request through after a refusal, by model.
        reported: What the caller has been told of.
    """

    def __init__(self) -> None:
        self.learned: dict[object, MediaRules] = {}
        self.reported: dict[object, None] = {}  # smaller than a set when empty
        self._seen: tuple[Message, ...] = ()
        self._found: dict[PartIndex, Sniffed] = {}

    def attachments(self, messages: tuple[Message, ...]) -> "Attachments | None":
        if messages[: len(self._seen)] != self._seen:  # a hook has edited the history
            self._seen, self._found = (), {}
        for index in range(len(self._seen), len(messages)):
            if not isinstance(message := messages[index], AssistantMessage):
                for position, part in enumerate(message.content):
                    if not (isinstance(part, TextPart) or is_text_file(part)):
                        from .media_filter import sniff

                        self._found[index, position] = sniff(part)
        self._seen = messages
        if not self._found:
            return None
        from .media_filter import Attachments

        return Attachments(messages, dict(reversed(self._found.items())), _open_prompt(messages))


def _open_prompt(messages: tuple[Message, ...]) -> int | None:
    for index in reversed(range(len(messages))):
        if not isinstance(message := messages[index], UserMessage):
            break
        if message.source == "prompt":
            return index if message.client_id is None else None
    return None
