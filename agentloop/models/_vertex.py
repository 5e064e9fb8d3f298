"""Gemini and Claude on Google Cloud's Vertex AI."""

import functools
import os
import re
import weakref
from typing import Any, Literal
from urllib.parse import quote

import attrs

from .._http.values import URL
from .._values.checks import require
from .._values.errors import AgentloopError, ConfigError, ModelError
from .._wire.request import Request
from ._anthropic import add_beta
from ._credentials import Credential, silence_during_refresh
from ._endpoint import (
    Endpoint,
    checked_name,
    clean_header,
    is_trusted,
    make_endpoint,
    parse_base_url,
)
from ._http_model import HTTPModel
from ._protocol import Reply

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_FILE_VARIABLE = "GOOGLE_APPLICATION_CREDENTIALS"
# What decides which credentials google-auth finds, and their projects.
_VARIABLES = (
    _FILE_VARIABLE,
    "CLOUDSDK_CONFIG",
    "GCLOUD_PROJECT",
    "GOOGLE_CLOUD_PROJECT",
    "GOOGLE_CLOUD_QUOTA_PROJECT",
)
_LOGGERS = (
    "google.auth._default",
    "google.auth.compute_engine._metadata",
    "google.auth.transport.requests",
    "google.oauth2._client",
    "urllib3.connectionpool",
)
_OAUTH_CODE = re.compile(r"\b(invalid|unauthorized|access|disabled|deleted)_[a-z]{4,7}\b")
_SIGN_IN = (
    f"Run `gcloud auth application-default login`, or set {_FILE_VARIABLE} to the path of a "
    "service account's key file, or pass an access token as api_key=."
)


@attrs.frozen(kw_only=True, repr=False, eq=False)
class Access:
    """A token, and the google-auth credentials that gave it."""

    token: str
    source: Any
    project: str | None = None
    quota_project: str | None = None


@functools.lru_cache(maxsize=1)
def _default_access(*_variables: str | None) -> Credential[Access]:
    """The application's default credentials, which all models share while these hold."""
    return _new_access(None)


# Models that were given the same credentials share tokens. An entry holds those, so their id is
# not reused while it lasts.
_in_use: weakref.WeakValueDictionary[int, Credential[Access]] = weakref.WeakValueDictionary()


def _new_access(credentials: object) -> Credential[Access]:
    """Tokens from these google-auth credentials, or with `None` from the default ones."""
    last_token = None

    def fetch() -> Access:
        nonlocal last_token
        access = _fetch(credentials, last_token)
        last_token = access.token
        return access

    return Credential(
        fetch=fetch,
        is_fresh=lambda access: access.source.valid and access.source.token == access.token,
        what="Google's credentials",
        next_action=_SIGN_IN,
    )


def _fetch(given: Any, spent_token: str | None) -> Access:
    try:
        import google.auth
        from google.auth.credentials import with_scopes_if_required
        from google.auth.exceptions import GoogleAuthError
        from google.auth.transport.requests import Request
    except ImportError:
        raise ConfigError(
            "Vertex AI needs google-auth and requests, to use Google's credentials.",
            next_action="Run pip install 'path/to/agentloop[vertex]', "
            "or pass an access token as api_key=.",
        ) from None

    silence_during_refresh(*_LOGGERS)
    request = Request()
    try:
        with request.session:
            if given is None:
                source, project = google.auth.default(scopes=_SCOPES, request=request)
            else:
                source = with_scopes_if_required(given, _SCOPES)  # type: ignore[no-untyped-call]
                project = getattr(given, "project_id", None)
            if not source.valid or source.token == spent_token:
                source.refresh(request)  # type: ignore[no-untyped-call]
    except GoogleAuthError as error:
        raise _explain(error) from None
    return Access(
        token=clean_header(source.token, "Google's access token"),
        source=source,
        project=project,
        quota_project=source.quota_project_id,
    )


def _explain(error: Any) -> AgentloopError:
    """In our own words, since google-auth's may quote a key file or a token server's reply."""
    from google.auth.exceptions import DefaultCredentialsError, TransportError

    if isinstance(error, DefaultCredentialsError):
        problem = "No Google credentials were found."
        if os.environ.get(_FILE_VARIABLE):
            problem = f"The file that {_FILE_VARIABLE} names is missing, or holds no credentials."
        return ModelError(problem, kind="auth", next_action=_SIGN_IN)
    # The metadata server's credentials wrap their transport's error.
    if isinstance(error, TransportError) or isinstance(error.__cause__, TransportError):
        return ModelError(
            "Could not reach the server that issues Google's access tokens.",
            kind="network",
            next_action="Check the network, HTTPS_PROXY and REQUESTS_CA_BUNDLE.",
        )
    if error.retryable:
        return ModelError("The server that issues Google's access tokens failed.", kind="server")
    code = found[0] if (found := _OAUTH_CODE.search(str(error))) else type(error).__name__
    return ModelError(
        f"Google's credentials gave no access token ({code}).", kind="auth", next_action=_SIGN_IN
    )


_LOCATION = r"[a-z][a-z0-9-]{0,40}", '"global", "us", "eu" or a region such as "us-east5"'
# Older ones have "example.com:" in front.
_PROJECT = r"[A-Za-z0-9][\w.:-]*", "the id or number of a Google Cloud project"
# Whole names, since anyone can own one under googleapis.com, such as a bucket's.
_OWN_HOSTS = re.compile(
    r"(([a-z0-9-]+-)?aiplatform(\.mtls|-[a-z0-9]+\.p)?|aiplatform\.[a-z0-9-]+\.rep)"
    r"\.googleapis\.com"
)
_CLAUDE = re.compile(r"claude|(.*/)?anthropic/")
_REMEDIES = {
    401: f"The access token was refused. {_SIGN_IN}",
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
            name, such as a tuned model's `"projects/P/locations/L/endpoints/ID"`. One that
            begins with `claude` or has the publisher `anthropic/` uses Anthropic's format.
        project: By default `GOOGLE_CLOUD_PROJECT`, or else that of the credentials.
        location: `"us"`, `"eu"` or a region. By default `GOOGLE_CLOUD_LOCATION`, or `"global"`.
        quota_project: The project whose quota is used. By default that of the credentials, or
            `GOOGLE_CLOUD_QUOTA_PROJECT` for the default ones.
        credentials: From google-auth. By default the application's default credentials.
            They are refreshed with `requests`, so `client=` does not apply to that.
        api_key: An OAuth access token, or a function that gives one, in place of credentials.
        base_url: A private endpoint or a gateway. The default credentials go only to Vertex AI's
            own hosts and its variable's URL, so another needs `credentials=` or `api_key=`.
            It has `/v1` only for Claude.
        cache: For Claude, as in `Anthropic`. Gemini caches by itself.
    """

    _default_provider = "vertex"

    project: str | None = attrs.field(default=None, kw_only=True)
    location: str | None = attrs.field(default=None, kw_only=True)
    quota_project: str | None = attrs.field(default=None, kw_only=True, repr=False)
    credentials: Any = attrs.field(default=None, kw_only=True, repr=False)
    cache: bool | Literal["5m", "1h"] | None = attrs.field(default=None, kw_only=True, repr=False)
    _own_access: Credential[Access] | None = attrs.field(
        default=None, init=False, repr=False, eq=False
    )

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        require(
            not {"", ".", ".."} & {*self.name.split("/")}, "name", self.name, "the model's name"
        )
        checked_name(self.project, "project=", _PROJECT)
        checked_name(self.quota_project, "quota_project=", _PROJECT)
        checked_name(self.location, "location=", _LOCATION)
        if self.credentials is not None:
            require(
                hasattr(self.credentials, "refresh") and self.api_key is ...,
                "credentials",
                self.credentials,
                "a Credentials object from google-auth, and leave api_key= out",
            )
            access = _in_use.setdefault(id(self.credentials), _new_access(self.credentials))
            object.__setattr__(self, "_own_access", access)

    @property
    def _is_claude(self) -> bool:
        return bool(_CLAUDE.match(self.name))

    @property
    def _format(self) -> str:  # type: ignore[override]
        return "anthropic" if self._is_claude else "gemini"

    def _providers(self) -> list[str]:
        return ["vertex"]

    def _variable(self, google: str, claude: str, form: tuple[str, str]) -> str:
        """For Claude, the variable that Anthropic's SDK reads comes before Google's."""
        for name in (claude, google) if self._is_claude else (google,):
            if value := os.environ.get(name, "").strip():
                return checked_name(value, name, form)
        return ""

    def _location(self) -> str:
        if named := re.match(r"projects/[^/]+/locations/([^/]+)/", self.name):
            return checked_name(named[1], "the location in its name", _LOCATION)
        return (
            self.location
            or self._variable("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION", _LOCATION)
            or "global"
        )

    def _project(self, of_credentials: str | None) -> str:
        project = (
            self.project
            or self._variable("GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID", _PROJECT)
            or checked_name(of_credentials or None, "the credentials' project", _PROJECT)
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

    async def _base_url(self) -> str:
        if self.base_url is not None:
            return self.base_url
        if url := os.environ.get(self._url_variable, "").strip():
            parse_base_url(url, self._url_variable)
            return url
        location = self._location()
        if location in ("us", "eu"):
            return f"https://aiplatform.{location}.rep.googleapis.com"
        return f"https://{'' if location == 'global' else f'{location}-'}aiplatform.googleapis.com"

    def _endpoint_at(self, base_url: str) -> Endpoint:
        endpoint = make_endpoint("vertex", base_url, is_argument=True)
        return attrs.evolve(endpoint, vendor="vertex" if self._is_claude else "google")

    def _is_sure_to_cache(self, endpoint: Endpoint) -> bool:
        return self._is_claude and bool(_OWN_HOSTS.fullmatch(endpoint.base.hostname or ""))

    def _path(self) -> str:
        return ""  # the project in it may have to wait for the credentials

    def _resource(self, project_of_credentials: str | None) -> str:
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

    async def _attempt(self, request: Request, reply: Reply, endpoint: Endpoint, url: URL) -> None:
        token = await self._given_key()
        if token is not ... or not (
            self._own_access or is_trusted(self.base_url, self._url_variable, _OWN_HOSTS)
        ):
            access = Access(token="" if token is ... else token, source=None)
            await self._send_as(access, request, reply, endpoint)
            return
        credential = self._own_access or _default_access(*map(os.environ.get, _VARIABLES))
        for is_last in (False, True):
            access = await credential.get(self.connect_timeout)
            try:
                await self._send_as(access, request, reply, endpoint)
                return
            except ModelError as error:
                if error.status != 401 or is_last or reply.size:
                    raise
            credential.discard(access)  # a token can be revoked before it expires

    async def _send_as(
        self, access: Access, request: Request, reply: Reply, endpoint: Endpoint
    ) -> None:
        from ._http_call import parse_url

        url = parse_url(endpoint.url(self._version(endpoint) + self._resource(access.project)))
        headers = self._all_headers(endpoint, access.token)
        if request.web_search and self._is_claude:
            add_beta(headers, "web-search-2025-03-05")  # users report that this host needs it
        if quota_project := self.quota_project or access.quota_project:
            checked_name(quota_project, "the quota project", _PROJECT)
            headers.setdefault("x-goog-user-project", quota_project)
        await self._send(request, reply, endpoint, url, headers, access.token)

    def _advise(self, error: ModelError, url: URL, key: str) -> None:
        if error.kind in ("auth", "not_found"):
            error.next_action = _REMEDIES.get(error.status or 0, error.next_action)
        if error.kind == "auth" and not key:
            error.next_action = (
                "No token was sent. Pass one as api_key=, or pass credentials=. The default "
                "credentials are used only without api_key=, and only for Vertex AI's own hosts."
            )
        else:
            super()._advise(error, url, key)
