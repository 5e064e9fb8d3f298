"""AWS's usual credentials and request signing, both botocore's.

botocore is slow to import, and reads files and servers, so only a refresh's thread does either.
"""

import contextvars
import functools
import logging
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from .._values.errors import ConfigError, ModelError
from ._credentials import Credential, silence_during_refresh
from ._endpoint import clean_header

_SIGN_IN = (
    "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE (after `aws sso login`, if it "
    "uses that). For a Bedrock key, pass api_key=, or set AWS_BEARER_TOKEN_BEDROCK and leave "
    "out base_url=."
)
_ASK_WHY = f"Run `aws sts get-caller-identity` to see why. {_SIGN_IN}"
_THROTTLED = re.compile("Throttl|TooManyRequests|RequestLimitExceeded")
_is_signing = contextvars.ContextVar("is_signing", default=False)

# At DEBUG these quote the session token, and an issuer's whole answer.
logging.getLogger("botocore.auth").addFilter(lambda _: not _is_signing.get())
silence_during_refresh(
    *(f"botocore.{name}" for name in ("auth", "credentials", "endpoint", "parsers", "utils")),
    *(f"botocore.{name}" for name in ("httpsession", "retryhandler", "tokens")),
)


@attrs.frozen(repr=False, eq=False)
class Keys:
    """`frozen` is what botocore's credentials, `source`, held at one moment."""

    source: Any
    frozen: Any

    def is_fresh(self) -> bool:
        return not (hasattr(self.source, "refresh_needed") and self.source.refresh_needed())

    def sign(
        self, url: str, headers: Mapping[str, str], body: bytes, region: str
    ) -> tuple[dict[str, str], list[str]]:
        """The headers with a signature, and the secrets that a server's error might echo."""
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        request = AWSRequest("POST", url, dict(headers), body)
        token = _is_signing.set(True)
        try:
            SigV4Auth(self.frozen, "bedrock", region).add_auth(request)
        finally:
            _is_signing.reset(token)
        signed = {name.lower(): value for name, value in request.headers.items()}
        signature = signed["authorization"].rpartition("=")[2]
        return signed, [self.frozen.secret_key, self.frozen.token or "", signature]


class Account:
    """The credentials given, or else what botocore finds under one setting of the environment."""

    def __init__(self, given: Any = None) -> None:
        self._given = given
        self._last: Keys | None = None
        self._issuer_region = ""
        self._keys = Credential(
            fetch=self._fetch_keys,
            is_fresh=Keys.is_fresh,
            what="AWS credentials",
            next_action=_ASK_WHY,
        )
        self.region = Credential(
            fetch=_fetch_region,
            is_fresh=bool,
            what="the AWS profile's region",
            next_action="Check AWS_PROFILE and AWS's config file, or pass region=.",
        )

    async def keys(self, region: str, seconds: float) -> Keys:
        """The keys, which suit any region. A role is assumed here if the profile has none."""
        self._issuer_region = region
        return await self._keys.get(seconds)

    def discard(self, refused: Keys) -> None:
        """Have the next request look again, as after a new sign-in that rewrote a file."""
        if self._last is refused:
            self._last = None
        self._keys.discard(refused)

    def _fetch_keys(self) -> Keys:
        try:
            from botocore import exceptions
            from botocore.session import Session
        except ModuleNotFoundError:
            raise ConfigError(
                "Signing requests to Bedrock needs botocore.",
                next_action="pip install 'path/to/agentloop[bedrock]'. For a Bedrock key, which "
                "needs no extra, set AWS_BEARER_TOKEN_BEDROCK or pass api_key=.",
            ) from None
        try:
            # The same source again, since it keeps its old keys if an early refresh fails.
            source = last.source if (last := self._last) else self._find_source(Session)
            keys = self._last = Keys(source, _cleaned(source.get_frozen_credentials()))
        except Exception as error:
            self._last = None  # a role's source holds keys too, which a new sign-in replaces
            if isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
                raise ModelError(
                    "Could not reach the server that issues AWS credentials.",
                    kind="network",
                    next_action="Check the network, HTTPS_PROXY and AWS_CA_BUNDLE.",
                ) from None
            if isinstance(error, exceptions.ClientError):
                raise _explain_refusal(error.response) from None
            raise
        return keys

    def _find_source(self, make_session: Callable[[], Any]) -> Any:
        if hasattr(self._given, "get_frozen_credentials"):
            return self._given
        if (session := self._given) is None:
            session = make_session()
            if not session.get_config_variable("region"):  # botocore does not read AWS_REGION
                session.set_config_variable("region", self._issuer_region)
        if (source := session.get_credentials()) is None:
            raise ModelError("No AWS credentials were found.", kind="auth", next_action=_SIGN_IN)
        return source


def _cleaned(frozen: Any) -> Any:
    """botocore keeps a line break that a file left, and the codec's error would quote a token."""
    return frozen._replace(
        access_key=clean_header(frozen.access_key, "the AWS access key's id"),
        secret_key=frozen.secret_key.strip(),
        token=clean_header(frozen.token or "", "the AWS session token") or None,
    )


def _explain_refusal(response: Mapping[str, Any]) -> ModelError:
    """By its code alone, since the issuer's words may quote a secret."""
    code = str(response.get("Error", {}).get("Code"))
    named = f" ({code})" if re.fullmatch("[A-Za-z]{1,40}", code) else ""
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    if status >= 500 or _THROTTLED.search(code):
        return ModelError(
            f"The server that issues AWS credentials failed{named}.",
            kind="server",
            next_action="Try again later.",
        )
    return ModelError(f"AWS gave no credentials{named}.", kind="auth", next_action=_ASK_WHY)


def _fetch_region() -> str:
    try:
        from botocore.session import Session
    except ModuleNotFoundError:
        return ""
    return Session().get_config_variable("region") or ""


def current_account() -> Account:
    names = sorted(name for name in os.environ if name.startswith("AWS_") or name == "HOME")
    return _account_for(tuple((name, os.environ.get(name)) for name in names))


@functools.lru_cache(maxsize=8)
def _account_for(_variables: object) -> Account:
    return Account()
