"""AWS's usual credentials and request signing, both botocore's.

botocore is slow to import, and reads files and servers, so only a refresh's thread does either.
"""

import contextvars
import functools
import logging
import os
from collections.abc import Mapping
from typing import Any

import attrs

from .._values.errors import ConfigError, ModelError
from ._credentials import Credential, silence_during_refresh

_SIGN_IN = (
    "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE (after `aws sso login`, if it "
    "uses that). For a Bedrock key, set AWS_BEARER_TOKEN_BEDROCK or pass api_key=."
)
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

    @property
    def can_expire(self) -> bool:
        return hasattr(self.source, "refresh_needed")

    def is_fresh(self) -> bool:
        return not (self.can_expire and self.source.refresh_needed())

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
    """What botocore finds under one setting of the environment, shared by every model."""

    def __init__(self) -> None:
        self._last: Keys | None = None
        self.keys = Credential(
            fetch=self._fetch_keys,
            is_fresh=Keys.is_fresh,
            what="AWS credentials",
            next_action=f"Run `aws sts get-caller-identity` to see why. {_SIGN_IN}",
        )
        self.region = Credential(
            fetch=_fetch_region,
            is_fresh=bool,
            what="the AWS profile's region",
            next_action="Check AWS_PROFILE and AWS's config file, or pass region=.",
        )

    def discard(self, refused: Keys) -> None:
        """Have the next request look again, as after a new sign-in that rewrote a file."""
        if self._last is refused:
            self._last = None
        self.keys.discard(refused)

    def _fetch_keys(self) -> Keys:
        try:
            from botocore.session import Session
        except ModuleNotFoundError:
            raise ConfigError(
                "Signing requests to Bedrock needs botocore.",
                next_action="pip install 'path/to/agentloop[bedrock]'. For a Bedrock key, which "
                "needs no extra, set AWS_BEARER_TOKEN_BEDROCK or pass api_key=.",
            ) from None
        # The same source again, since it keeps its old keys if an early refresh fails.
        source = last.source if (last := self._last) else Session().get_credentials()
        if source is None:
            raise ModelError("No AWS credentials were found.", kind="auth", next_action=_SIGN_IN)
        keys = self._last = Keys(source, source.get_frozen_credentials())
        return keys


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
