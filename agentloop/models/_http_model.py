"""What every model behind an HTTP API shares: its options, and the making of one attempt."""

import abc
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import EllipsisType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypedDict, Unpack

import attrs

from .._hosts.crossings import either_loop
from .._hosts.threads import in_own_thread
from .._http.connections import Connections, out_of_descriptors
from .._http.values import split_url
from .._values import json
from .._values.checks import require, require_count, require_seconds
from .._values.errors import AgentloopError, ConfigError, ModelError, too_large
from .._values.messages import UserMessage
from .._values.secrets import Secrets
from .._wire.fitting import fit_request
from .._wire.format import Settings, load_format
from .._wire.found_tools import FoundTools, has_search
from .._wire.history_cache import HistoryCache, MediaMemory
from .._wire.request import FORMATS_WITHOUT_SEARCH, Request, no_web_search
from .._wire.slips import require_answer
from .._wire.think_tags import VENDORS_WITHOUT_TAGS
from ._credentials import KeyFunction, ask_for_key
from ._endpoint import (
    SERVICES,
    Endpoint,
    clean_header,
    clean_headers,
    configured_url,
    find_key,
    key_rule,
    make_endpoint,
    parse_base_url,
    public_url,
)
from ._prices import Price, require_price
from ._protocol import Reply, require_reply
from ._rate_limits import NotesOwnRequests, QueuedCall, current_call
from ._retry import Retry

if TYPE_CHECKING:
    import httpx

    from .._http.values import URL
    from ._http_call import HTTPCall

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_CACHE_TTLS = {None: None, False: None, True: "5m", "5m": "5m", "1h": "1h"}
_KEY_HEADERS = {"authorization", "api-key", "x-api-key", "x-goog-api-key"}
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
        copy: Any = json.plain_copy({} if body is None else body)
    except TypeError:
        copy = None
    wanted = 'a dict of plain values, such as {"top_p": 0.9}'
    require(isinstance(copy, dict), "extra_body", body, wanted)
    return dict(copy)


def _has_secrets(client: "httpx.AsyncClient") -> bool:
    headers = {*client.headers} - {"accept", "accept-encoding", "connection", "user-agent"}
    cookies = [each for each in client.cookies.jar if not each.domain]  # a server's go back to it
    return bool(headers or client.auth or client.params or cookies or client.event_hooks["request"])


class ModelOptions(TypedDict, total=False):
    """Those of `OpenAIChat`, and from `cache` on, those that only some classes add."""

    base_url: str | None
    api_key: str | KeyFunction | EllipsisType | None
    retry: Retry
    price: Price | None
    client: "httpx.AsyncClient | None"
    connect_timeout: float
    idle_timeout: float
    progress_timeout: float
    max_tokens: int | None
    temperature: float | None
    reasoning_effort: str | None
    tool_choice: str | None
    extra_body: Mapping[str, Any] | None
    extra_headers: Mapping[str, str] | None
    cache: bool | Literal["5m", "1h"] | None
    credentials: Any
    region: str | None
    project: str | None
    location: str | None
    quota_project: str | None


class _Changes(ModelOptions, total=False):
    name: str
    provider: str | None


_MANY_MESSAGES = 2500


@attrs.frozen(repr=False, eq=False)
class Signed:
    """A request's final headers, the secrets behind them, and what to do if those are refused."""

    headers: Mapping[str, str]
    secrets: Sequence[str] = ()
    on_refusal: Callable[[], None] = lambda: None


@attrs.frozen(eq=False, repr=False)  # each model gets its own, and they are slow to make
class HTTPModel(NotesOwnRequests, abc.ABC):
    """A subclass names its wire format, and gives the path and the key's header."""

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
    _parsed: "tuple[str, Endpoint, URL] | None" = attrs.field(
        default=None, init=False, repr=False, eq=False
    )

    def __attrs_post_init__(self) -> None:
        def check(setting: str, is_right: object, wanted: str) -> None:
            require(is_right, setting, getattr(self, setting), wanted)

        check("name", isinstance(self.name, str) and self.name.strip(), "the model's name")
        require_price(self.price)
        check("retry", isinstance(self.retry, Retry), "a Retry, such as Retry(attempts=5)")
        for setting, choices in ("provider", self._providers()), ("reasoning_effort", _EFFORTS):
            is_known = getattr(self, setting) in (None, *choices)
            check(setting, is_known, f"one of {', '.join(choices)}")
        check("tool_choice", isinstance(self.tool_choice, str | None), _TOOL_CHOICES)
        for setting in ("connect_timeout", "idle_timeout", "progress_timeout"):
            require_seconds(setting, getattr(self, setting))
        if self.base_url is not None:
            parse_base_url(self.base_url, "base_url=")
        if self.max_tokens is not None:
            require_count("max_tokens", self.max_tokens)
        if (heat := self.temperature) is not None:
            is_right = isinstance(heat, int | float) and 0 <= heat < 1e6
            check("temperature", is_right, "a number from 0 up")
        if self.client is not None:
            import httpx

            check("client", isinstance(self.client, httpx.AsyncClient), "an httpx.AsyncClient")
        require(self._cache in [*_CACHE_TTLS], "cache", self._cache, 'True, False, "5m" or "1h"')

    def replace(self, **options: Unpack[_Changes]) -> Self:
        """A copy with these options changed. `api_key=` and `credentials=` replace each other.

        Raises:
            ConfigError: `base_url` or `provider` changes, and a key, credentials, `extra_body`,
                `extra_headers` or a `client` with secrets would follow. Or the key changes, and the
                last two hold one that could be used in its place. Give each again, or `None`.
        """
        if "credentials" in options:  # a tenant who has none must not get the environment's
            options.setdefault("api_key", None if options["credentials"] is None else ...)
        elif "api_key" in options and hasattr(self, "credentials"):
            options["credentials"] = None
        new, client = attrs.evolve(self, **options), self.client  # type: ignore[misc]
        follows: dict[str, object] = {}
        if (new.base_url, provider_of(new)) != (self.base_url, provider_of(self)):
            gains_variable = self.base_url is not None and new.base_url is None
            follows = {
                "api_key": gains_variable if self.api_key is ... else self.api_key != "",
                "credentials": getattr(self, "credentials", None) is not None,
                "extra_headers": self.extra_headers,
                "extra_body": self.extra_body,  # as with a hosted MCP server's token
                "client": client and _has_secrets(client),
            }
        elif "api_key" in options:
            follows = {
                "extra_headers": _KEY_HEADERS & {*self.extra_headers},
                "client": client and (client.auth or _KEY_HEADERS & {*client.headers}),
            }
        if names := ", ".join(f"{x}=" for x in follows if follows[x] and x not in options):
            raise ConfigError(
                f"A copy for another server or key cannot keep the secrets in this one's {names}.",
                next_action=f"Pass {names} to replace() too. None means none.",
            )
        return new

    @property
    def _cache(self) -> Any:
        """`cache=`, which only some classes take."""
        return getattr(self, "cache", False)

    def _is_sure_to_cache(self, endpoint: Endpoint) -> bool:
        """Whether this model, on this host, is known to take cache marks."""
        return endpoint.vendor == "anthropic"

    def _cache_ttl(self, request: Request, endpoint: Endpoint) -> str | None:
        """A write costs a quarter more, so by default only where another request is likely."""
        if self._cache is not None:
            return _CACHE_TTLS[self._cache]
        if not (request.tools or len(request.messages) > 1) or not self._is_sure_to_cache(endpoint):
            return None
        # Beside the user's own marks, ours could be too many or have their lifetimes out of order.
        extra = json.dumps(self.extra_body)
        return None if b'"cache_control"' in extra or b'"cachePoint"' in extra else "5m"

    def _providers(self) -> list[str]:
        """What `provider=` may be."""
        return [name for name, service in SERVICES.items() if self._format in service.formats]

    @abc.abstractmethod
    def _path(self) -> str:
        """What follows the base URL, with no leading slash. It may have a query."""

    def _headers(self, key: str) -> dict[str, str]:
        """The format's own headers, named in lower case. `key` is empty if there is none."""
        return {"authorization": f"Bearer {key}"} if key else {}

    @either_loop
    async def respond(self, request: Request, reply: Reply) -> None:
        """Make one attempt, streaming into `reply`. Cancelling it closes the connection."""
        require_reply(reply)
        reply.is_sent = False
        if request.web_search and self._format in FORMATS_WITHOUT_SEARCH:  # inside another model
            raise no_web_search(self.name)
        try:
            endpoint, url = await self._locate()
            memory = reply.history_cache.media if reply.history_cache else MediaMemory()
            if (attachments := memory.attachments(request.messages)) is None:
                await self._attempt(request, reply, endpoint, url)
                return
            from ._media import send_what_it_takes  # most programs never need it

            await send_what_it_takes(
                partial(self._attempt, reply=reply, endpoint=endpoint, url=url),
                request,
                reply,
                attachments,
                memory,
                wire_format=load_format(self._format),
                vendor=endpoint.vendor,
                model=(self._format, endpoint.root, self.name),
            )
        except (OSError, ImportError, ConfigError) as error:  # modules and certificates are files
            if (explained := out_of_descriptors(error)) is None:
                raise
            raise explained from None

    async def _attempt(
        self, request: Request, reply: Reply, endpoint: Endpoint, url: "URL"
    ) -> None:
        key = find_key(provider_of(self), endpoint, self.base_url, await self._given_key())
        await self._send(request, reply, endpoint, url, self._all_headers(endpoint, key), key)

    async def _send(
        self,
        request: Request,
        reply: Reply,
        endpoint: Endpoint,
        url: "URL",
        headers: Mapping[str, str],
        key: str,
    ) -> None:
        from ._http_call import HTTPCall, hidden_from_logs  # not loaded until a request is made

        reply.origin = f"{self._format}:{endpoint.site}"
        if endpoint.vendor not in VENDORS_WITHOUT_TAGS:
            reply.expect_think_tags()
        if len(request.messages) > _MANY_MESSAGES:  # encoding them all would hold up the loop
            body = await in_own_thread(partial(self._body, request, endpoint, reply))
        else:
            body = self._body(request, endpoint, reply)
        signed = await self._sign(url, headers, body)
        connections = reply.connections or Connections()
        sending = HTTPCall(
            url=url,
            headers=signed.headers,
            body=body,
            via=self.client or connections,
            reply=reply,
            decoder=load_format(self._format).decoder(reply),
            max_bytes=request.limits.max_response_bytes,
            connect_timeout=self.connect_timeout,
            idle_timeout=self.idle_timeout,
            progress_timeout=self.progress_timeout,
        )
        del body  # it is freed once it is sent
        find_secrets = partial(_secrets, sending, key, signed, endpoint, self.extra_headers)
        call = QueuedCall(self, key if callable(self.api_key) else "")
        try:
            with hidden_from_logs(find_secrets), call:
                call.note_sent()
                await sending.run()
                call.note_success()
            require_answer(request, reply)
        except AgentloopError as error:
            if isinstance(error, ModelError):
                self._advise(error, url, key or "".join(signed.secrets))
                if error.kind == "auth":
                    signed.on_refusal()
            find_secrets().scrub(error)
            raise
        finally:
            if reply.credentials is not None:
                reply.credentials.update(_secrets(sending, key, signed, endpoint, {}))
            if connections is not reply.connections:
                await connections.aclose()

    def _advise(self, error: ModelError, url: "URL", key: str) -> None:
        """Add to an error's remedy what only the model knows."""
        if error.status in (404, 405):
            error.next_action += f" The request went to {public_url(split_url(str(url)))}."
        if error.kind == "auth" and not key:
            error.next_action += f" No key was sent. {key_rule(provider_of(self))}"

    async def _sign(self, url: "URL", headers: Mapping[str, str], body: bytes) -> Signed:
        """Add what a provider's own credentials give, where a key is not all that it takes."""
        return Signed(headers)

    async def _given_key(self) -> str | EllipsisType:
        """`api_key`, or what it gives now if it is a function."""
        if not callable(self.api_key):
            return self.api_key
        key = await ask_for_key(self.api_key, self.connect_timeout)
        # Providers limit each key by itself, so each has its own queue.
        if (call := current_call.get()()) and await call.move_to(key):
            key = await ask_for_key(self.api_key, self.connect_timeout)  # it may have expired
            await call.move_to(key)
        return key

    async def _locate(self) -> "tuple[Endpoint, URL]":
        """Where requests go. It is worked out again only if the base URL changes."""
        base_url, parsed = await self._base_url(), self._parsed
        if parsed is None or parsed[0] != base_url:
            from ._http_call import parse_url

            endpoint = self._endpoint_at(base_url)
            parsed = base_url, endpoint, parse_url(endpoint.url(self._path()))
            object.__setattr__(self, "_parsed", parsed)
        return parsed[1:]

    async def _base_url(self) -> str:
        return configured_url(provider_of(self), self.base_url)

    def _endpoint_at(self, base_url: str) -> Endpoint:
        return make_endpoint(provider_of(self), base_url, is_argument=self.base_url is not None)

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
        require(choice in ("required", *names), "tool_choice", choice, _TOOL_CHOICES)
        # Forced at every step, the model could never answer.
        is_first = request.step == 1 and isinstance(request.messages[-1], UserMessage)
        return choice if is_first or request.tool_choice else None

    def _extra_body(self) -> Mapping[str, Any]:
        return self.extra_body

    def _body(self, request: Request, endpoint: Endpoint, reply: Reply) -> bytes:
        wire = load_format(self._format)
        cache, choice = reply.history_cache or HistoryCache(), self._tool_choice(request)
        reply.has_search = has_search(request)
        if reply.has_search:
            cache.found = cache.found or FoundTools(cache.untrimmed)
            request = cache.found.rewrite(request, choice)
        request, reply.original_keys = fit_request(request, wire.tool_schemas(self.name))
        settings = Settings(
            model=self.name,
            vendor=endpoint.vendor,
            origin=reply.origin,
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            reasoning_effort=self.reasoning_effort,
            tool_choice=choice,
            extra_body=self._extra_body(),
            cache_ttl=self._cache_ttl(request, endpoint),
        )
        cache.address(self._format.removeprefix("openai-"), endpoint.vendor, self.name)
        body = wire.encode(request, settings, cache)
        size = len(body)
        if size > request.limits.max_request_bytes:
            del body  # the traceback keeps this frame
            error = too_large(
                "The request",
                max_bytes=request.limits.max_request_bytes,
                observed_bytes=size,
                next_action="Add the hook agentloop.hooks.TrimHistory, send a shorter history=, "
                "or raise Limits(max_request_bytes=...).",
            )
            error.details["setting"] = "max_request_bytes"
            raise error
        return body


def _secrets(
    sending: "HTTPCall", key: str, signed: Signed, endpoint: Endpoint, headers: Mapping[str, str]
) -> Secrets:
    credentials = sending.route_secrets().add(key, *signed.secrets).add_url(endpoint.base)
    return credentials.add_headers(headers)


def provider_of(model: HTTPModel) -> str:
    return model.provider or model._default_provider  # noqa: SLF001
