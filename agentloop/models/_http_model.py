"""What every model behind an HTTP API shares: its options, and the making of one attempt."""

import abc
from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, ClassVar

import attrs

from .._hosts.crossings import either_loop
from .._http.connections import Connections
from .._http.loading import load_httpx
from .._values import json
from .._values.checks import require_count, require_seconds
from .._values.errors import (
    AgentloopError,
    ConfigError,
    ModelError,
    too_large,
)
from .._values.messages import UserMessage
from .._wire.fitting import fit_request
from .._wire.format import Decoder, Settings
from .._wire.history_cache import HistoryCache
from .._wire.media_memory import MediaMemory
from .._wire.reply import ReplyBuffer
from .._wire.request import Request
from .._wire.schemas import SchemaRules
from .._wire.slips import require_answer
from .._wire.think_tags import VENDORS_WITHOUT_TAGS
from ._credentials import KeyFunction, ask_for_key
from ._descriptors import out_of_descriptors
from ._endpoint import (
    Endpoint,
    clean_header,
    clean_headers,
    configured_url,
    find_key,
    key_rule,
    make_endpoint,
    parse_base_url,
    public_url,
    secrets_in,
    split_url,
)
from ._line import NotesOwnRequests, Place, current_place
from ._prices import Price, require_price
from ._protocol import Reply
from ._retry import Retry
from ._secrets import scrub
from ._services import SERVICES
from ._streamed import StreamedReply, as_streamed

if TYPE_CHECKING:
    import httpx

    from .._wire.media_filter import Attachments

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_TOOL_CHOICES = '"auto", "none", "required" or the name of one of the agent\'s tools'


def _clean_key(key: str | KeyFunction | EllipsisType | None) -> str | KeyFunction | EllipsisType:
    if key is ... or callable(key):
        return key
    # None is no key: `api_key=keys.get(tenant)` must never fall back on the operator's.
    return clean_header("" if key is None else key, "api_key=")


def _show_url(url: str | None) -> str:
    return repr(url and public_url(parse_base_url(url, "base_url=")))


def _copy_body(body: Mapping[str, Any] | None) -> Mapping[str, Any]:
    try:
        copy = json.plain_copy({} if body is None else body)
    except TypeError:
        copy = None
    if not isinstance(copy, dict):
        raise ConfigError(
            "extra_body= is not a JSON object.",
            next_action='Set extra_body= to a dict of plain values, such as {"top_p": 0.9}.',
        )
    return copy


@attrs.frozen(repr=False)
class Signed:
    """A request's final headers, the secrets behind them, and what to do if those are refused."""

    headers: Mapping[str, str]
    secrets: Sequence[str] = ()
    on_refusal: Callable[[], None] = lambda: None


@attrs.frozen
class HTTPModel(NotesOwnRequests, abc.ABC):
    """A wire format's subclass gives the path, the key's header, the encoding and the decoder."""

    _format: ClassVar[str]
    _default_provider: ClassVar[str]

    name: str
    provider: str | None = attrs.field(default=None, kw_only=True)
    base_url: str | None = attrs.field(default=None, kw_only=True, repr=_show_url)
    api_key: str | KeyFunction | EllipsisType = attrs.field(
        default=..., kw_only=True, repr=False, converter=_clean_key
    )
    retry: Retry = attrs.field(default=Retry(), kw_only=True, repr=False)
    price: Price | None = attrs.field(default=None, kw_only=True, repr=False)
    client: "httpx.AsyncClient | None" = attrs.field(default=None, kw_only=True, repr=False)
    connect_timeout: float = attrs.field(default=30.0, kw_only=True, repr=False)
    idle_timeout: float = attrs.field(default=300.0, kw_only=True, repr=False)
    progress_timeout: float = attrs.field(default=900.0, kw_only=True, repr=False)
    max_tokens: int | None = attrs.field(default=None, kw_only=True, repr=False)
    temperature: float | None = attrs.field(default=None, kw_only=True, repr=False)
    reasoning_effort: str | None = attrs.field(default=None, kw_only=True, repr=False)
    tool_choice: str | None = attrs.field(default=None, kw_only=True, repr=False)
    extra_body: Mapping[str, Any] = attrs.field(
        default=None, kw_only=True, repr=False, hash=False, converter=_copy_body
    )
    extra_headers: Mapping[str, str] = attrs.field(
        default=None, kw_only=True, repr=False, hash=False, converter=clean_headers
    )
    # Parsing is slow, and a cache that outlived the model would keep its URL's password.
    _parsed: "tuple[str, Endpoint, httpx.URL] | None" = attrs.field(
        default=None, init=False, repr=False, eq=False
    )

    def __attrs_post_init__(self) -> None:
        require(isinstance(self.name, str) and self.name.strip(), "name", "the model's name")
        require_price(self.price)
        require(isinstance(self.retry, Retry), "retry=", "a Retry, such as Retry(attempts=5)")
        speakers = self._providers()
        require(self.provider in (None, *speakers), "provider=", f"one of {', '.join(speakers)}")
        require(
            self.reasoning_effort in (None, *_EFFORTS),
            "reasoning_effort=",
            f"one of {', '.join(_EFFORTS)}",
        )
        require(isinstance(self.tool_choice, str | None), "tool_choice=", _TOOL_CHOICES)
        require_seconds("connect_timeout", self.connect_timeout)
        require_seconds("idle_timeout", self.idle_timeout)
        require_seconds("progress_timeout", self.progress_timeout)
        if self.base_url is not None:
            parse_base_url(self.base_url, "base_url=")
        if self.max_tokens is not None:
            require_count("max_tokens", self.max_tokens)
        if self.temperature is not None:
            is_number = isinstance(self.temperature, int | float)
            require(is_number and 0 <= self.temperature < 1e6, "temperature=", "a number from 0 up")
        if self.client is not None:
            import httpx

            require(isinstance(self.client, httpx.AsyncClient), "client=", "an httpx.AsyncClient")

    def _providers(self) -> list[str]:
        """What `provider=` may be."""
        return [name for name, service in SERVICES.items() if self._format in service.formats]

    @abc.abstractmethod
    def _path(self) -> str:
        """What follows the base URL, with no leading slash. It may have a query."""

    def _headers(self, key: str) -> dict[str, str]:
        """The format's own headers, named in lower case. `key` is empty if there is none."""
        return {"authorization": f"Bearer {key}"} if key else {}

    @abc.abstractmethod
    def _schema_rules(self) -> SchemaRules:
        """What the provider demands of a tool's schema."""

    @abc.abstractmethod
    def _encode(self, request: Request, settings: Settings, cache: HistoryCache) -> bytes:
        """The request's JSON body."""

    @abc.abstractmethod
    def _decoder(self, reply: ReplyBuffer) -> Decoder:
        """A decoder for one response."""

    @either_loop
    async def respond(self, request: Request, reply: Reply) -> None:
        """Make one attempt, streaming into `reply`. Cancelling it closes the connection."""
        try:
            load_httpx()
            streamed = as_streamed(reply)
            streamed.is_sent = False
            memory = streamed.history_cache.media if streamed.history_cache else MediaMemory()
            if (attachments := memory.attachments(request.messages)) is None:
                await self._attempt(request, streamed)
            else:
                await self._attempt_with_media(request, streamed, attachments, memory)
        except (OSError, ImportError, ConfigError) as error:  # modules and certificates are files
            if (explained := out_of_descriptors(error)) is None:
                raise
            raise explained from None

    async def _attempt_with_media(
        self,
        request: Request,
        reply: StreamedReply,
        attachments: "Attachments",
        memory: MediaMemory,
    ) -> None:
        from ._media import send_what_it_takes  # most programs never need it

        endpoint, _ = self._locate(provider_of(self))
        await send_what_it_takes(
            self._attempt,
            request,
            reply,
            attachments,
            memory,
            wire_format=self._format,
            vendor=endpoint.vendor,
            model=(self._format, endpoint.root, self.name),
        )

    async def _attempt(self, request: Request, reply: StreamedReply) -> None:
        provider = provider_of(self)
        endpoint, url = self._locate(provider)
        key = find_key(provider, endpoint, self.base_url, await self._given_key())
        await self._send(request, reply, endpoint, url, self._all_headers(endpoint, key), key)

    async def _send(
        self,
        request: Request,
        reply: StreamedReply,
        endpoint: Endpoint,
        url: "httpx.URL",
        headers: Mapping[str, str],
        key: str,
    ) -> None:
        from ._exchange import Exchange  # httpx is slow to import
        from ._logs import hidden_from_logs

        reply.origin = f"{self._format}:{endpoint.site}"
        if endpoint.vendor not in VENDORS_WITHOUT_TAGS:
            reply.expect_think_tags()
        body = self._body(request, endpoint, reply)
        signed = await self._sign(url, headers, body)
        connections = reply.connections or Connections()
        exchange = Exchange(
            url=url,
            headers=signed.headers,
            body=body,
            via=self.client or connections,
            reply=reply,
            decoder=self._decoder(reply),
            max_bytes=request.limits.max_response_bytes,
            connect_timeout=self.connect_timeout,
            idle_timeout=self.idle_timeout,
            progress_timeout=self.progress_timeout,
        )
        del body  # the exchange frees it once it is sent

        def find_secrets() -> list[str]:
            values = [*self.extra_headers.values(), *signed.secrets]
            tokens = [value.partition(" ")[2] for value in values]  # as in "Bearer TOKEN"
            return [key, *values, *tokens, *secrets_in(endpoint.base), *exchange.route_secrets()]

        place = Place(self, key if callable(self.api_key) else "")
        try:
            with hidden_from_logs(find_secrets), place:
                place.note_sent()
                await exchange.run()
                place.note_success()
            require_answer(request, reply)
        except AgentloopError as error:
            if isinstance(error, ModelError):
                self._advise(error, url, key or "".join(signed.secrets))
                if error.kind == "auth":
                    signed.on_refusal()
            scrub(error, find_secrets())
            raise
        finally:
            if reply.credentials is not None:
                in_urls = [*secrets_in(endpoint.base), *exchange.route_secrets()]
                reply.credentials.update([key], signed.secrets, in_urls)
            if connections is not reply.connections:
                await connections.aclose()

    def _advise(self, error: ModelError, url: "httpx.URL", key: str) -> None:
        """Add to an error's remedy what only the model knows."""
        if error.status in (404, 405):
            error.next_action += f" The request went to {public_url(split_url(str(url)))}."
        if error.kind == "auth" and not key:
            error.next_action += f" No key was sent. {key_rule(provider_of(self))}"

    async def _sign(self, url: "httpx.URL", headers: Mapping[str, str], body: bytes) -> Signed:
        """Add what a provider's own credentials give, where a key is not all that it takes."""
        return Signed(headers)

    async def _given_key(self) -> str | EllipsisType:
        """`api_key`, or what it gives now if it is a function."""
        if not callable(self.api_key):
            return self.api_key
        key = await ask_for_key(self.api_key, self.connect_timeout)
        # Providers limit each key by itself, so each has its own line.
        if (place := current_place.get()()) and await place.move_to(key):
            key = await ask_for_key(self.api_key, self.connect_timeout)  # it may have expired
            await place.move_to(key)
        return key

    def _locate(self, provider: str) -> "tuple[Endpoint, httpx.URL]":
        """Where requests go. It is worked out again only if the URL variable changes."""
        configured, parsed = configured_url(provider, self.base_url), self._parsed
        if parsed is None or parsed[0] != configured:
            from ._exchange import parse_url

            endpoint = make_endpoint(provider, configured, is_argument=self.base_url is not None)
            parsed = configured, endpoint, parse_url(endpoint.url(self._path()))
            object.__setattr__(self, "_parsed", parsed)
        return parsed[1:]

    def _all_headers(self, endpoint: Endpoint, key: str) -> dict[str, str]:
        basic = {"authorization": f"Basic {token}"} if (token := endpoint.basic_token) else {}
        return {**basic, **self._headers(key), **self.extra_headers}

    def _tool_choice(self, request: Request) -> str | None:
        choice = request.tool_choice or self.tool_choice
        if choice is None or not request.tools:
            return None
        if choice in ("auto", "none"):
            return choice
        names = [tool.name for tool in request.tools]
        require(choice in ("required", *names), "tool_choice=", _TOOL_CHOICES)
        # Forced at every step, the model could never answer.
        is_first = request.step == 1 and isinstance(request.messages[-1], UserMessage)
        return choice if is_first or request.tool_choice else None

    def _body(self, request: Request, endpoint: Endpoint, reply: StreamedReply) -> bytes:
        request, reply.original_keys = fit_request(request, self._schema_rules())
        settings = Settings(
            model=self.name,
            vendor=endpoint.vendor,
            origin=reply.origin,
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            reasoning_effort=self.reasoning_effort,
            tool_choice=self._tool_choice(request),
            extra_body=self.extra_body,
        )
        body = self._encode(request, settings, reply.history_cache or HistoryCache())
        size = len(body)
        if size > request.limits.max_request_bytes:
            del body  # the traceback keeps this frame
            raise too_large(
                "The request",
                max_bytes=request.limits.max_request_bytes,
                observed_bytes=size,
                next_action="Add the hook agentloop.hooks.TrimHistory, send a shorter history=, "
                "or raise Limits(max_request_bytes=...).",
            )
        return body


def provider_of(model: HTTPModel) -> str:
    return model.provider or model._default_provider  # noqa: SLF001


def require(holds: object, setting: str, wanted: str) -> None:
    if not holds:
        raise ConfigError(
            f"The model's {setting} cannot work.", next_action=f"Set {setting} to {wanted}."
        )


def cache_ttl(cache: object) -> str | None:
    """How long a model's `cache=` keeps the prompt; `None` if it is off."""
    require(cache in (False, True, "5m", "1h"), "cache=", 'True, False, "5m" or "1h"')
    return "1h" if cache == "1h" else "5m" if cache else None
