"""Access tokens from google-auth, which is imported only in a refresh's thread."""

import functools
import os
import re
import weakref
from typing import Any

import attrs

from .._values.errors import AgentloopError, ConfigError, ModelError
from ._credentials import Credential, silence_during_refresh
from ._endpoint import clean_header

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
SIGN_IN = (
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


def default_access() -> Credential[Access]:
    """The application's default credentials, which all models share."""
    return _default_access(*map(os.environ.get, _VARIABLES))


@functools.lru_cache(maxsize=1)
def _default_access(*_variables: str | None) -> Credential[Access]:
    return _new_access(None)


# An entry holds its credentials, so their id is not reused while it lasts.
_in_use: weakref.WeakValueDictionary[int, Credential[Access]] = weakref.WeakValueDictionary()


def access_from(credentials: object) -> Credential[Access]:
    """Tokens from these google-auth credentials, shared by the models that were given them."""
    return _in_use.setdefault(id(credentials), _new_access(credentials))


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
        next_action=SIGN_IN,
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
        return ModelError(problem, kind="auth", next_action=SIGN_IN)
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
        f"Google's credentials gave no access token ({code}).", kind="auth", next_action=SIGN_IN
    )
