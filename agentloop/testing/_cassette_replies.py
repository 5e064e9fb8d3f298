"""Between a cassette's exchanges and a turn's reply.

While recording, the model writes into a reply of its own, which reaches the turn by the same path
as a replay does. So a test sees the same either way.
"""

import contextlib
from collections.abc import Iterable, Iterator

import attrs
import msgspec

from .._values import json
from .._values.errors import AgentloopError, ModelError, PayloadTooLargeError
from .._values.events import Event, MediaLeftOut, ReasoningDelta, TextDelta, ToolCallDelta
from .._values.messages import AssistantMessage, ProviderPart, ReasoningPart, ToolCall
from ..models._streamed import StreamedReply
from ._cassette_file import Called, Delta, Exchange, Failure, LeftOut, Reasoned


class Relay:
    """Passes deltas to a turn's reply as they come, and the whole message at the end.

    Attributes:
        deltas: Those passed on so far.
        is_ending: Deltas are taken without waiting; the turn sends them.
    """

    def __init__(self, reply: StreamedReply) -> None:
        self.deltas: list[Delta] = []
        self.is_ending = False
        self._reply = reply
        self._ids: dict[str, str] = {}
        self._taken: Event | None = None
        self._has_waited = False

    def offer(self, event: Event) -> bool:
        """Takes a delta at once, but admits it only after a wait, to keep the pace of a replay."""
        if event is not self._taken:
            self._taken, self._has_waited = event, False
            self.add(_as_delta(event))
        return self._has_waited or self.is_ending

    async def wait_for_room(self) -> None:
        await self._reply.send_unsent()
        await self._reply.flush()  # the consumer gets at least the chance to act that replay gives
        self._has_waited = True

    def add(self, delta: Delta) -> None:
        self.deltas.append(delta)
        event: Event
        match delta:
            case str():
                event = TextDelta(text=delta)
            case Reasoned():
                event = ReasoningDelta(text=delta.text)
            case Called():
                call_id = self._own_id(delta.call_id)
                event = ToolCallDelta(call_id=call_id, name=delta.name, text=delta.text)
            case LeftOut():
                event = MediaLeftOut(**msgspec.structs.asdict(delta))
        self._reply.unsent.append(event)

    def end(self, exchange: Exchange) -> None:
        reply = self._reply
        message, usage = exchange.read_reply()
        reply.response_id, reply.response_model = exchange.response_id, exchange.response_model
        reply.origin = message.origin
        if message.finish_reason != "interrupted":
            reply.finish_reason = message.finish_reason
        with self._without_deltas():
            for part in message.content:
                if isinstance(part, ToolCall):
                    draft = reply.start("call")
                    draft.name, draft.call_id = part.name, self._own_id(part.id)
                    draft.append(part.arguments_json)
                elif isinstance(part, ProviderPart):
                    draft = reply.start("provider")
                else:
                    draft = reply.start("reasoning" if isinstance(part, ReasoningPart) else "text")
                    draft.signature = getattr(part, "signature", None)
                    draft.append(part.text)
                if part.provider_data is not None:
                    draft.keep(part.provider_data)
        # Last, since writing the parts would change an estimate.
        reply.usage, reply.is_usage_given = usage, "is_given" in exchange.usage

    def cut(self) -> None:
        """End with only the text and reasoning that were passed on."""
        with self._without_deltas():
            for delta in self.deltas:
                if isinstance(delta, str):
                    self._reply.add_text(delta)
                elif isinstance(delta, Reasoned):
                    self._reply.add_reasoning(delta.text)

    @contextlib.contextmanager
    def _without_deltas(self) -> Iterator[None]:
        count = len(self._reply.unsent)
        try:
            yield
        finally:
            del self._reply.unsent[count:]

    def _own_id(self, call_id: str) -> str:
        """The turn may hold calls that a hook kept out of the request, and ids must not clash."""
        if call_id not in self._ids:
            self._ids[call_id] = self._reply.unique_id(call_id)
        return self._ids[call_id]


def _as_delta(event: Event) -> Delta:
    match event:
        case TextDelta():
            return event.text
        case ReasoningDelta():
            return Reasoned(event.text)
        case ToolCallDelta():
            return Called(event.call_id, event.name, event.text)
    assert isinstance(event, MediaLeftOut)
    return LeftOut(event.media_type, event.reason, event.name, event.call_id)


def whole_deltas(message: AssistantMessage) -> Iterable[Delta]:
    """One delta for each part."""
    for part in message.content:
        if isinstance(part, ToolCall):
            yield Called(part.id, part.name, part.arguments_json)
        elif not isinstance(part, ProviderPart) and part.text:
            yield Reasoned(part.text) if isinstance(part, ReasoningPart) else part.text


def plain_usage(reply: StreamedReply) -> dict[str, float]:
    counts = attrs.asdict(reply.usage, filter=lambda field, _: field.name != "by_model")
    if reply.is_usage_given and not (reply.usage.input_tokens and reply.usage.output_tokens):
        counts["is_given"] = True  # a true zero, which is not to be estimated
    return {name: n for name, n in counts.items() if n or (name == "cost" and n is not None)}


def as_failure(error: AgentloopError) -> Failure:
    details = json.loads(json.dumps(error.details, lambda value: type(value).__name__))
    failure = Failure(error.message, error.next_action, details)
    if isinstance(error, ModelError):
        failure.kind, failure.status = error.kind, error.status
        failure.retry_after, failure.retryable = error.retry_after, error.retryable
    return failure


def as_error(failure: Failure) -> AgentloopError:
    fields = msgspec.to_builtins(failure)
    if failure.kind is None:
        return PayloadTooLargeError(
            failure.message, details=fields["details"], next_action=failure.next_action
        )
    return ModelError(**{"retryable": False, **fields})
