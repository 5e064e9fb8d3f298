"""A model that records another's replies in a file, and plays them back."""

import copy
import math
import os
from pathlib import Path
from typing import Any, Literal

import trio

from .._hosts.crossings import either_loop, resolve
from .._turn.family import current_parent, enclosing_calls, fail_outermost
from .._values.errors import ConfigError, ModelError, PayloadTooLargeError
from .._values.groups import lone_errors, without_cancelled
from .._values.messages import AssistantMessage
from .._wire.request import Request
from ..models._fallback import Fallback
from ..models._http_model import HTTPModel, provider_of
from ..models._prices import Price
from ..models._protocol import Model, Reply
from ..models._providers import resolve_model
from ..models._retry import Retry
from ..models._streamed import StreamedReply, as_streamed
from ._cassette_file import (
    RECORD_AGAIN,
    CassetteError,
    Contents,
    Exchange,
    ModelFacts,
    cassette_error,
    read_file,
)
from ._cassette_keys import keys_of, request_without, without_keys
from ._cassette_replies import Relay, as_error, as_failure, plain_usage
from ._cassette_requests import mark_of, plain_message, plain_request
from ._cassette_tape import tape_for

# Seconds to wait for a recorded stop, beyond what the recording took.
_STOP_MARGIN = 5


class Cassette:
    """A model that records `model`'s replies once, and then replays them with no key or network.

    Each reply is found by its request, so turns may come in any order. Equal requests are told
    apart by their turns' deps, and then by order. One that was not recorded raises
    `CassetteError`, which fails the outermost turn if a sub-agent made it.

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
        _check_arguments(path, model, mode)
        self._path = Path(path).resolve()
        self._model = None if model is None else resolve_model(model)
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
        streamed = as_streamed(reply)
        try:
            play = self._record if self._tape.contents is None else self._replay
            await play(request, streamed)
        except CassetteError as error:
            # Or a sub-agent's failure would become a tool's result, and the test might pass.
            if fail_outermost(copy.copy(error)):
                await trio.lowlevel.checkpoint()  # the inner turns just stop
            raise

    async def _replay(self, request: Request, reply: StreamedReply) -> None:
        asked, inside, deps = plain_request(request), enclosing_calls(), _deps_mark()
        if (exchange := self._tape.take(self.name, asked, inside, deps, self._played)) is None:
            asked = request_without(asked, keys_of(self._model))
            exchange = self._tape.take(self.name, asked, inside, deps, self._played)
        if exchange is None:
            await trio.lowlevel.checkpoint()  # a request that is being stopped needs no reply
            if not os.path.exists(self._path):  # noqa: ASYNC240
                raise self._missing()
            raise self._tape.explain_miss(self.name, asked)
        relay = Relay(reply)
        try:
            await trio.lowlevel.checkpoint()
            for delta in exchange.deltas:
                await reply.flush()
                relay.add(delta)
                await reply.send_unsent()
            if exchange.stopped_after is not None:
                await trio.sleep(exchange.stopped_after + _STOP_MARGIN)
        except BaseException:
            if exchange.stopped_after is None:
                relay.cut()
            else:  # with all that was recorded, which the next request may hold
                relay.end(exchange)
            raise
        relay.end(exchange)
        if exchange.stopped_after is not None:
            problem = "has only the start of this reply: it was stopped there, and now is not."
            raise cassette_error(self._path, CassetteError.code, problem, RECORD_AGAIN)
        if exchange.error is not None:
            raise _noting_replay(as_error(exchange.error), self._path)

    async def _record(self, request: Request, reply: StreamedReply) -> None:
        assert self._model is not None
        relay, started, ticket = Relay(reply), trio.current_time(), self._tape.next_ticket()
        deps = _deps_mark()
        earlier = (each for each in request.messages if isinstance(each, AssistantMessage))
        own = StreamedReply(
            max_bytes=request.limits.max_response_bytes,
            sink=relay,
            taken_ids={call.id for message in earlier for call in message.calls},
            connections=reply.connections,
            history_cache=reply.history_cache,
        )
        own.note_resend = reply.note_resend  # type: ignore[method-assign]
        own.credentials = sent = self._tape.credentials

        def finish(message: AssistantMessage | None, error: BaseException | None = None) -> None:
            self._tape.seconds += trio.current_time() - started
            relay.is_ending = True
            own.flush_nowait()
            plain = plain_message(message or AssistantMessage((), finish_reason="interrupted"))
            del plain["type"], plain["model"]
            exchange = Exchange(self.name, plain_request(request), plain, relay.deltas)
            exchange.usage, exchange.inside_calls = plain_usage(own), enclosing_calls()
            exchange.response_id, exchange.response_model = own.response_id, own.response_model
            exchange.deps = deps
            relay.end(exchange)
            if _lacks_credentials(self._model, error):
                return  # or the next run, with the key set, would replay the complaint
            if isinstance(error, ModelError | PayloadTooLargeError):
                exchange.error = as_failure(error)
            elif error is not None:
                if without_cancelled(error) is not None:
                    return  # a bug or Ctrl-C is nothing that the model said
                exchange.stopped_after = math.ceil(self._tape.seconds)
            # Not in a thread: a stopped reply must be saved too, and virtual time would jump.
            self._tape.save(ticket, without_keys(exchange, self._model, sent), self._facts)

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


def _noting_replay(error: Exception, path: Path) -> Exception:
    error.add_note(f"This error was replayed from {path}. {RECORD_AGAIN}")
    return error


def _check_arguments(path: object, model: Any, mode: object) -> None:
    if not isinstance(path, str | os.PathLike):
        problem = f"A Cassette's path cannot be a {type(path).__name__}."
        remedy = "Pass the file first: Cassette(path, model)."
    elif mode not in ("once", "replay", "record"):
        problem, remedy = f"mode={mode!r} cannot work.", 'Set it to "once", "replay" or "record".'
    elif mode == "record" and model is None:
        problem, remedy = 'mode="record" needs a model.', "Pass Cassette(path, model)."
    elif isinstance(model, Fallback):
        problem = "A Cassette cannot hold a Fallback."
        remedy = "Put it outermost: Fallback(Cassette(path, first), Cassette(path, second))."
    else:
        return
    raise ConfigError(problem, next_action=remedy)
