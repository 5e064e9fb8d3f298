"""A model that records another's replies in a file, and plays them back.

While recording, the model writes into a reply of its own, which reaches the turn by the same path
as a replay does. So a test sees the same either way.
"""

import contextlib
import copy
import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import attrs
import msgspec
import trio

from .._hosts.crossings import either_loop, resolve
from .._turn.family import current_parent, enclosing_calls, fail_outermost
from .._values import json
from .._values.checks import require
from .._values.errors import AgentloopError, ConfigError, ModelError, PayloadTooLargeError
from .._values.events import (
    Event,
    HostedToolCalled,
    MediaLeftOut,
    ReasoningDelta,
    Steered,
    TextDelta,
    ToolCallDelta,
)
from .._values.groups import lone_errors, without_cancelled
from .._values.messages import AssistantMessage, ProviderPart, TextPart, ToolCall
from .._values.notices import is_mark, is_notice
from .._wire.request import Request
from ..models._fallback import Fallback
from ..models._http_model import HTTPModel, provider_of
from ..models._prices import Price
from ..models._protocol import Model, Reply, require_reply
from ..models._providers import resolve_model
from ..models._retry import Retry
from ._cassette_file import (
    RECORD_AGAIN,
    Called,
    CassetteError,
    Contents,
    Delta,
    Failure,
    Hosted,
    LeftOut,
    ModelFacts,
    Reasoned,
    Recording,
    Remarked,
    cassette_error,
    read_file,
    tape_for,
)
from ._cassette_keys import keys_of, request_without, save_without_keys
from ._cassette_matching import digest_of, mark_of, notices_in, plain_message, plain_request

# Seconds to wait for a recorded stop or notice, beyond what the recording took.
_MARGIN = 5
_OPTIONS = ("max_tokens", "temperature", "reasoning_effort", "tool_choice")


class Cassette:
    """A model that records `model`'s replies once, and then replays them with no key or network.

    Each reply is found by its request, so turns may come in any order. Equal requests are told
    apart by their turns' deps, and then by order. One that was not recorded raises
    `CassetteError`, which fails the outermost turn if a sub-agent made it.

    A background call's notice may come at another step in a replay: a reply waits for those that it
    had followed, and one that only waited for a notice that is already there is skipped. A reply
    that was stopped waits to be stopped again, until 5 s after the time that the recording took.
    A missing key, or a bug in a model of your own, is raised and not recorded.

    Args:
        path: The file, which is JSON. It and its folder are made as needed.
        model: A model or a `"provider:name"` string. Replay needs it only to choose among the
            models of a file that has several.
        mode: `"once"` records if the file is missing now, and otherwise replays. `"replay"` never
            calls the model. `"record"` always does, and its first reply replaces the file.

    Attributes:
        name: The model's name.
        retry: The model's `Retry`, if it has one.
        price: The model's `Price`, if it has one.
        priced_by: The provider whose listed price counts under `max_cost`, if there is no `price`.

    Raises:
        CassetteError: The file is damaged, or there is neither a file nor a model.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: Model | str | None = None,
        *,
        mode: Literal["once", "replay", "record"] = "once",
    ) -> None:
        require(isinstance(path, str | os.PathLike), "path", path, "the file, which comes first")
        require(mode in ("once", "replay", "record"), "mode", mode, '"once", "replay" or "record"')
        require(mode != "record" or model is not None, "model", model, "the model to record")
        outermost = "one model, with the Fallback outermost: Fallback(Cassette(path, first), ...)"
        require(not isinstance(model, Fallback), "model", model, outermost)
        self._path = Path(path).resolve()
        self._model = None if model is None else resolve_model(model)
        self._format = getattr(self._model, "_format", None)  # by which a search is refused early
        self._options = _options_of(self._model)
        self._played: set[int] = set()
        contents = None
        if mode != "record" and os.path.exists(self._path):
            contents = read_file(self._path)
        elif self._model is None:
            raise self._missing()
        elif mode == "replay":  # not yet an error: a model that is never asked records nothing
            contents = Contents({}, [])
        self.name, self._facts = self._identify(contents.models if contents else {})
        self.retry, self.price = self._facts.retry, self._facts.price
        self.priced_by = self._facts.provider
        self._tape = tape_for(self._path, contents)

    def __repr__(self) -> str:
        return f"Cassette({str(self._path)!r}, name={self.name!r})"

    @either_loop
    async def respond(self, request: Request, reply: Reply) -> None:
        """Ask the model and save what it says, or play what it said."""
        require_reply(reply)
        try:
            play = self._record if self._tape.contents is None else self._replay
            await play(request, reply)
        except CassetteError as error:
            # Or a sub-agent's failure would become a tool's result, and the test might pass.
            if fail_outermost(copy.copy(error)):
                await trio.lowlevel.checkpoint()  # the inner turns just stop
            raise

    async def _replay(self, request: Request, reply: Reply) -> None:
        recording = await self._find(plain_request(request))
        relay = Relay(reply)
        try:
            await trio.lowlevel.checkpoint()
            for delta in recording.deltas:
                await reply.flush()
                relay.add(delta)
                await reply.send_unsent()
            if recording.stopped_after is not None:
                await trio.sleep(recording.stopped_after + _MARGIN)
        except BaseException:
            if recording.stopped_after is None:
                relay.cut()
            else:  # with all that was recorded, which the next request may hold
                relay.end(recording)
            raise
        relay.end(recording)
        if recording.stopped_after is not None:
            problem = "has only the start of this reply: it was stopped there, and now is not."
            raise cassette_error(self._path, CassetteError.code, problem, RECORD_AGAIN)
        if recording.error is not None:
            error = _as_error(recording.error)
            error.add_note(f"This error was replayed from {self._path}. {RECORD_AGAIN}")
            raise error

    async def _find(self, asked: dict[str, Any]) -> Recording:
        inside, deps, model = enclosing_calls(), _deps_mark(), (self.name, self._options)
        while True:
            if (found := self._tape.take(*model, asked, inside, deps, self._played)) is None:
                asked = request_without(asked, keys_of(self._model))
                found = self._tape.take(*model, asked, inside, deps, self._played)
            if found is None:
                await trio.lowlevel.checkpoint()  # a request that is being stopped needs no reply
                if not os.path.exists(self._path):  # noqa: ASYNC240
                    raise self._missing()
                raise self._tape.explain_miss(*model, asked)
            if found.heard_after is None or not (missing := found.notices - notices_in(asked)):
                return found
            asked = await self._hear(asked, missing, found.heard_after + _MARGIN)
            if found.suits(notices_in(asked)):  # or others came first, and a later reply is due
                return found

    async def _hear(
        self, asked: dict[str, Any], missing: Counter[str], seconds: float
    ) -> dict[str, Any]:
        """A replay outruns the tools, so wait for these notices, and add them to this step."""
        keys, link = keys_of(self._model), current_parent()
        asked = request_without(asked, keys)
        wanted, had = notices_in(asked) + missing, asked["messages"]
        with trio.move_on_after(seconds):
            while link is not None and (state := link.state) is not None:
                # From the history's end, since an earlier attempt may have waited for some.
                transcript = state.transcript
                last = [*itertools.takewhile(is_notice, reversed(transcript.to_send()))][::-1]
                heard = request_without({"messages": [*map(plain_message, last)]}, keys)
                known = len([*itertools.takewhile(lambda x: "source" in x, reversed(had))])
                now = {**asked, "messages": had + heard["messages"][known:]}
                if wanted <= notices_in(now):
                    return now
                while not (transcript.steers and is_notice(transcript.steers[0])):
                    await state.resources.wait_for_change()
                if (notice := transcript.take_steer()) and not is_mark(notice):
                    await state.outbox.send(Steered(content=notice.content, source="notice"))
        problem = "has a reply that followed a notice, which now has not come or says otherwise."
        raise cassette_error(self._path, CassetteError.code, problem, RECORD_AGAIN)

    async def _record(self, request: Request, reply: Reply) -> None:
        assert self._model is not None
        relay, started, ticket = Relay(reply), trio.current_time(), self._tape.next_ticket()
        deps = _deps_mark()
        earlier = (each for each in request.messages if isinstance(each, AssistantMessage))
        own = Reply(
            max_bytes=request.limits.max_response_bytes,
            sink=relay,
            taken_ids={call.id for message in earlier for call in message.calls},
            connections=reply.connections,
            history_cache=reply.history_cache,
        )
        own.note_resend = reply.note_resend  # type: ignore[method-assign]
        own.credentials = self._tape.credentials

        def finish(message: AssistantMessage | None, error: BaseException | None = None) -> None:
            self._tape.seconds += trio.current_time() - started
            relay.is_ending = True
            own.flush_nowait()
            plain = plain_message(message or AssistantMessage((), finish_reason="interrupted"))
            del plain["type"], plain["model"]
            recording = Recording(self.name, {}, plain, relay.deltas)
            recording.usage, recording.inside_calls = _plain_usage(own), enclosing_calls()
            recording.response_id, recording.response_model = own.response_id, own.response_model
            recording.deps, recording.options = deps, self._options
            relay.end(recording)
            if _lacks_credentials(self._model, error):
                return  # or the next run, with the key set, would replay the complaint
            if isinstance(error, ModelError | PayloadTooLargeError):
                recording.error = _as_failure(error)
            elif error is not None:
                if without_cancelled(error) is not None:
                    return  # a bug or Ctrl-C is nothing that the model said
                recording.stopped_after = math.ceil(self._tape.seconds)
            # Not in a thread: a stopped reply must be saved too, and virtual time would jump.
            save_without_keys(self._tape, ticket, request, recording, self._model, self._facts)

        try:
            with lone_errors():
                responding: object = self._model.respond(request, own)
                if await resolve(responding) is not None:
                    raise ConfigError(
                        f"The respond method of model {self.name!r} yields or returns a value.",
                        next_action="Have it write its answer with reply.add_text(...).",
                    )
            message = own.to_message()
        except BaseException as error:
            finish(own.to_partial_message(""), error)
            raise
        finish(message)

    def _identify(self, recorded: dict[str, ModelFacts]) -> tuple[str, ModelFacts]:
        if (model := self._model) is None:
            if len(recorded) != 1:
                problem = f"holds the models {list(recorded)}."
                remedy = "Say which one to play: Cassette(path, model). It needs no key."
                raise cassette_error(self._path, CassetteError.code, problem, remedy)
            return next(iter(recorded.items()))
        retry: Retry | None = getattr(model, "retry", None)
        if not isinstance(price := getattr(model, "price", None), Price):
            price = recorded.get(model.name, ModelFacts()).price
        provider = provider_of(model) if isinstance(model, HTTPModel) else None
        return model.name, ModelFacts(provider, retry, price)

    def _missing(self) -> CassetteError:
        remedy = "Record it by running the agent on Cassette(path, model), and commit the file."
        return cassette_error(self._path, "cassette_missing", "does not exist.", remedy)


def rewound(cassette: Cassette) -> Cassette:
    """A cassette that replays the same file from its beginning."""
    return Cassette(cassette._path, cassette._model, mode="replay")  # noqa: SLF001


def _options_of(model: Model | None) -> dict[str, Any] | None:
    if not isinstance(model, HTTPModel):
        return None
    options = {name: getattr(model, name) for name in _OPTIONS}
    if model.extra_body:  # it may hold a secret
        options["extra_body"] = f"sha256 {digest_of(json.loads(json.dumps(model.extra_body)))[:8]}"
    return {name: value for name, value in options.items() if value is not None}


def _deps_mark() -> str | None:
    """What tells the asking turn from others that ask the same: its deps and its ancestors'."""
    link = current_parent()
    deps = [turn.deps for turn in (link.lineage() if link else ()) if turn.deps is not None]
    return mark_of(deps) if deps else None


def _lacks_credentials(model: Model | None, error: BaseException | None) -> bool:
    """Whether a shipped model gave up before it sent anything."""
    if not (isinstance(model, HTTPModel) and isinstance(error, ModelError)):
        return False
    return error.kind == "auth" and error.status is None and "provider_code" not in error.details


class Relay:
    """Passes deltas to a turn's reply as they come, and the whole message at the end.

    Attributes:
        deltas: Those passed on so far.
        is_ending: Deltas are taken without waiting; the turn sends them.
    """

    def __init__(self, reply: Reply) -> None:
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
            case Remarked():
                event = TextDelta(text=delta.text, phase="commentary")
            case Reasoned():
                event = ReasoningDelta(text=delta.text)
            case Called():
                call_id = self._own_id(delta.call_id)
                event = ToolCallDelta(call_id=call_id, name=delta.name, text=delta.text)
            case Hosted():
                event = HostedToolCalled(name=delta.name, arguments=copy.deepcopy(delta.arguments))
            case LeftOut():
                event = MediaLeftOut(**msgspec.structs.asdict(delta))
        self._reply.unsent.append(event)

    def end(self, recording: Recording) -> None:
        reply = self._reply
        message, usage = recording.read_reply()
        reply.response_id, reply.response_model = recording.response_id, recording.response_model
        reply.origin = message.origin
        if message.finish_reason != "interrupted":
            reply.finish_reason = message.finish_reason
        with self._without_deltas():
            for call in message.hosted_calls:
                reply.add_hosted_call(call.name, call.arguments)
            for part in message.content:
                if isinstance(part, TextPart):
                    reply.add_text_part(part)
                    continue
                if isinstance(part, ToolCall):
                    draft = reply.start("call")
                    draft.name, draft.call_id = part.name, self._own_id(part.id)
                    draft.append(part.arguments_json)
                elif isinstance(part, ProviderPart):
                    draft = reply.start("provider")
                else:
                    draft = reply.start("reasoning")
                    draft.signature = part.signature
                    draft.append(part.text)
                if part.provider_data is not None:
                    draft.keep(part.provider_data)
        # Last, since writing the parts would change an estimate.
        reply.usage, reply.is_usage_given = usage, "is_given" in recording.usage

    def cut(self) -> None:
        """End with only the text and reasoning that were passed on."""
        with self._without_deltas():
            for delta in self.deltas:
                if isinstance(delta, str):
                    self._reply.add_text(delta)
                elif isinstance(delta, Remarked):
                    self._reply.add_text(delta.text)
                elif isinstance(delta, Reasoned):
                    self._reply.add_reasoning(delta.text)
                elif isinstance(delta, Hosted):
                    self._reply.add_hosted_call(delta.name, delta.arguments)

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
            return Remarked(event.text) if event.phase else event.text
        case ReasoningDelta():
            return Reasoned(event.text)
        case ToolCallDelta():
            return Called(event.call_id, event.name, event.text)
        case HostedToolCalled():
            return Hosted(event.name, dict(event.arguments))
    assert isinstance(event, MediaLeftOut)
    return LeftOut(event.media_type, event.reason, event.name, event.call_id)


def _plain_usage(reply: Reply) -> dict[str, float]:
    counts = attrs.asdict(reply.usage, filter=lambda field, _: field.name != "by_model")
    if reply.is_usage_given and not (reply.usage.input_tokens and reply.usage.output_tokens):
        counts["is_given"] = True  # a true zero, which is not to be estimated
    return {name: n for name, n in counts.items() if n or (name == "cost" and n is not None)}


def _as_failure(error: AgentloopError) -> Failure:
    details = json.loads(json.dumps(error.details, lambda value: type(value).__name__))
    failure = Failure(error.message, error.next_action, details)
    if isinstance(error, ModelError):
        failure.kind, failure.status = error.kind, error.status
        failure.retry_after, failure.retryable = error.retry_after, error.retryable
    return failure


def _as_error(failure: Failure) -> AgentloopError:
    fields = msgspec.to_builtins(failure)
    if failure.kind is None:
        if "max_request_bytes" in failure.next_action:  # older files name it nowhere else
            fields["details"].setdefault("setting", "max_request_bytes")
        return PayloadTooLargeError(
            failure.message, details=fields["details"], next_action=failure.next_action
        )
    return ModelError(**{"retryable": False, **fields})
