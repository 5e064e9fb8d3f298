"""Gemini and Claude on Google Cloud's Vertex AI."""

import os
import re
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import quote

import attrs

from .._values.errors import ConfigError, ModelError
from .._wire import anthropic, gemini
from .._wire.format import Decoder, Settings
from .._wire.history_cache import HistoryCache
from .._wire.reply import ReplyBuffer
from .._wire.request import Request
from .._wire.schemas import SchemaRules
from ._credentials import Credential
from ._endpoint import Endpoint, is_trusted, make_endpoint, parse_base_url
from ._google_auth import SIGN_IN, Access, access_from, default_access
from ._http_model import HTTPModel, cache_ttl, require
from ._streamed import StreamedReply

if TYPE_CHECKING:
    import httpx

# Each is put in a host name, a path or a header as it is.
_LOCATION = re.compile(r"[a-z][a-z0-9-]{0,40}")
_PROJECT = re.compile(r"[A-Za-z0-9][\w.:-]*", re.ASCII)  # older ones have "example.com:" in front
# Whole names, since anyone can own one under googleapis.com, such as a bucket's.
_OWN_HOSTS = re.compile(
    r"(([a-z0-9-]+-)?aiplatform(\.mtls|-[a-z0-9]+\.p)?|aiplatform\.[a-z0-9-]+\.rep)"
    r"\.googleapis\.com"
)
_A_LOCATION = '"global", "us", "eu" or a region such as "us-east5"'
_A_PROJECT = "the id or number of a Google Cloud project"
_CLAUDE = re.compile(r"claude|(.*/)?anthropic/")
_REMEDIES = {
    401: f"The access token was refused. {SIGN_IN}",
    403: "Check that the project has the Vertex AI API turned on, and that the account has the "
    "role roles/aiplatform.user in it.",
    404: "Check the model's name, that it is offered in this location, and for Claude that it is "
    "enabled in the project's Model Garden.",
}


@attrs.frozen(cache_hash=True)
class Vertex(HTTPModel):
    """Gemini or Claude on Vertex AI. Options not listed are as for `Gemini` or `Anthropic`.

    Attributes:
        name: Such as `"gemini-2.5-flash"` or `"claude-sonnet-4-5@20250929"`, or a resource's
            name, such as a tuned model's `"projects/P/locations/L/endpoints/ID"`.
        project: By default `GOOGLE_CLOUD_PROJECT`, or else that of the credentials.
        location: `"us"`, `"eu"` or a region. By default `GOOGLE_CLOUD_LOCATION`, or `"global"`.
        quota_project: The project whose quota is used. By default that of the credentials.
        credentials: From google-auth. By default the application's default credentials.
        api_key: An OAuth access token, or a function that gives one, in place of credentials.
        base_url: A private endpoint or a gateway. The default credentials go only to Vertex AI's
            own hosts and its variable's URL, so another needs `credentials=` or `api_key=`.
        cache: For Claude, as in `Anthropic`. Gemini caches by itself.
    """

    _default_provider = "vertex"

    project: str | None = attrs.field(default=None, kw_only=True)
    location: str | None = attrs.field(default=None, kw_only=True)
    quota_project: str | None = attrs.field(default=None, kw_only=True, repr=False)
    credentials: Any = attrs.field(default=None, kw_only=True, repr=False)
    cache: bool | Literal["5m", "1h"] = attrs.field(default=False, kw_only=True, repr=False)
    _own_access: Credential[Access] | None = attrs.field(
        default=None, init=False, repr=False, eq=False
    )

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        cache_ttl(self.cache)  # which refuses any other value
        require(not {"", ".", ".."} & {*self.name.split("/")}, "name", "the model's name")
        _checked(self.project, "project=", _PROJECT, _A_PROJECT)
        _checked(self.quota_project, "quota_project=", _PROJECT, _A_PROJECT)
        _checked(self.location, "location=", _LOCATION, _A_LOCATION)
        if self.credentials is not None:
            require(
                hasattr(self.credentials, "refresh") and self.api_key is ...,
                "credentials=",
                "a Credentials object from google-auth, and leave api_key= out",
            )
            object.__setattr__(self, "_own_access", access_from(self.credentials))

    @property
    def _is_claude(self) -> bool:
        return bool(_CLAUDE.match(self.name))

    @property
    def _format(self) -> str:  # type: ignore[override]
        return "anthropic" if self._is_claude else "gemini"

    def _providers(self) -> list[str]:
        return ["vertex"]

    def _variable(self, google: str, claude: str, pattern: re.Pattern[str], wanted: str) -> str:
        """For Claude, the variable that Anthropic's SDK reads comes before Google's."""
        for name in (claude, google) if self._is_claude else (google,):
            if value := os.environ.get(name, "").strip():
                return _checked(value, name, pattern, wanted)
        return ""

    def _location(self) -> str:
        if named := re.match(r"projects/[^/]+/locations/([^/]+)/", self.name):
            return _checked(named[1], "the location in its name", _LOCATION, _A_LOCATION)
        return (
            self.location
            or self._variable("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION", _LOCATION, _A_LOCATION)
            or "global"
        )

    def _project(self, of_credentials: str | None) -> str:
        project = (
            self.project
            or self._variable(
                "GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID", _PROJECT, _A_PROJECT
            )
            or _checked(of_credentials or None, "the credentials' project", _PROJECT, _A_PROJECT)
        )
        if not project:
            raise ConfigError(
                "Vertex AI needs a project, and none is set or named by the credentials.",
                next_action="Set GOOGLE_CLOUD_PROJECT, or pass Vertex(NAME, project=...). "
                "The default credentials are not read for a base_url= outside Vertex AI.",
            )
        return project

    @property
    def _url_variable(self) -> str:
        return "ANTHROPIC_VERTEX_BASE_URL" if self._is_claude else "GOOGLE_VERTEX_BASE_URL"

    def _base_url(self) -> str:
        if self.base_url is not None:
            return self.base_url
        if url := os.environ.get(self._url_variable, "").strip():
            parse_base_url(url, self._url_variable)
            return url
        location = self._location()
        if location in ("us", "eu"):
            return f"https://aiplatform.{location}.rep.googleapis.com"
        return f"https://{'' if location == 'global' else f'{location}-'}aiplatform.googleapis.com"

    def _locate(self, provider: str) -> "tuple[Endpoint, httpx.URL]":
        """The URL is only the root, since the path may have to wait for the credentials."""
        configured, parsed = self._base_url(), self._parsed
        if parsed is None or parsed[0] != configured:
            from ._exchange import parse_url

            endpoint = make_endpoint(provider, configured, is_argument=True)
            endpoint = attrs.evolve(endpoint, vendor="vertex" if self._is_claude else "google")
            parsed = configured, endpoint, parse_url(endpoint.root)
            object.__setattr__(self, "_parsed", parsed)
        return parsed[1:]

    def _path(self, project_of_credentials: str | None = None) -> str:
        name = quote(self.name, safe="/@", errors="replace")
        if not name.startswith(("projects/", "publishers/", "models/", "endpoints/")):
            publisher, _, model = name.rpartition("/")
            publisher = publisher or ("anthropic" if self._is_claude else "google")
            name = f"publishers/{publisher}/models/{model}"
        if not name.startswith("projects/"):
            project = self._project(project_of_credentials)
            name = f"projects/{project}/locations/{self._location()}/{name}"
        return (
            f"{name}:{'streamRawPredict' if self._is_claude else 'streamGenerateContent?alt=sse'}"
        )

    def _version(self, endpoint: Endpoint) -> str:
        """Anthropic's SDK takes a base URL with the version in it, and Google's one without."""
        path = endpoint.base.path.rstrip("/")
        if self._is_claude:
            return "" if path else "v1/"
        return "" if path.endswith(("/v1", "/v1beta1")) else "v1beta1/"

    async def _attempt(self, request: Request, reply: StreamedReply) -> None:
        token = await self._given_key()
        if token is not ... or not (
            self._own_access or is_trusted(self.base_url, self._url_variable, _OWN_HOSTS)
        ):
            access = Access(token="" if token is ... else token, source=None)
            await self._send_as(access, request, reply)
            return
        credential = self._own_access or default_access()
        for is_last in (False, True):
            access = await credential.get(self.connect_timeout)
            try:
                await self._send_as(access, request, reply)
                return
            except ModelError as error:
                if error.status != 401 or is_last or reply.size:
                    raise
            credential.discard(access)  # a token can be revoked before it expires

    async def _send_as(self, access: Access, request: Request, reply: StreamedReply) -> None:
        from ._exchange import parse_url

        endpoint, _ = self._locate("vertex")
        url = parse_url(endpoint.url(self._version(endpoint) + self._path(access.project)))
        headers = self._all_headers(endpoint, access.token)
        if quota_project := self.quota_project or access.quota_project:
            _checked(quota_project, "the quota project", _PROJECT, _A_PROJECT)
            headers.setdefault("x-goog-user-project", quota_project)
        await self._send(request, reply, endpoint, url, headers, access.token)

    def _advise(self, error: ModelError, url: "httpx.URL", key: str) -> None:
        if error.kind in ("auth", "not_found"):
            error.next_action = _REMEDIES.get(error.status or 0, error.next_action)
        if error.kind == "auth" and not key:
            error.next_action = (
                "No token was sent. Pass one as api_key=, or pass credentials=. The default "
                "credentials are used only without api_key=, and only for Vertex AI's own hosts."
            )
        else:
            super()._advise(error, url, key)

    def _schema_rules(self) -> SchemaRules:
        return anthropic.TOOL_SCHEMAS if self._is_claude else gemini.TOOL_SCHEMAS

    def _encode(self, request: Request, settings: Settings, cache: HistoryCache) -> bytes:
        if not self._is_claude:
            return gemini.encode(request, settings, cache)
        return anthropic.encode(request, settings, cache, cache_ttl=cache_ttl(self.cache))

    def _decoder(self, reply: ReplyBuffer) -> Decoder:
        return anthropic.AnthropicDecoder(reply) if self._is_claude else gemini.GeminiDecoder(reply)


def _checked(value: object, setting: str, pattern: re.Pattern[str], wanted: str) -> str:
    """The value, or empty for `None`."""
    require(value is None or (isinstance(value, str) and pattern.fullmatch(value)), setting, wanted)
    return str(value or "")
