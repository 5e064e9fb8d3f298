"""Amazon Bedrock's ConverseStream and Converse APIs."""

import os
import re
from collections.abc import Mapping
from types import EllipsisType
from typing import Any, Literal
from urllib.parse import quote

import attrs

from .._http.values import URL
from .._values.checks import require
from .._values.errors import ConfigError, ModelError
from .._wire.bedrock.encode import maker_of
from .._wire.request import Request
from .._wire.rules import rules_for
from ._aws import Account, current_account
from ._endpoint import SERVICES, Endpoint, checked_name, is_trusted, parse_base_url
from ._http_model import HTTPModel, Signed
from ._protocol import Reply

_REGION = r"[a-z]+(?:-[a-z]+)+-[0-9]+"
_A_REGION = _REGION, "an AWS region, such as us-east-1"
# Bedrock refuses a cache point for older ones, as users report (pensarai/apex#943).
_CACHING_CLAUDE = re.compile(r"claude-(?!v\d|instant|3-(?!7|5-haiku))")
# Whole names, since anyone can own one under amazonaws.com, such as a bucket's or an API gateway's.
_OWN_HOSTS = re.compile(
    rf"(vpce-[a-z0-9-]+\.)?bedrock-runtime(-fips)?\.{_REGION}\.(?(1)vpce\.)"
    r"(amazonaws\.(com|com\.cn|eu)|api\.aws|api\.amazonwebservices\.(com\.cn|eu))"
)
_REGION_IN_URL = re.compile(rf"\bbedrock-runtime(?:-fips)?\.({_REGION})\.")
_REGION_IN_ARN = re.compile(rf"^arn:[^:]+:[^:]+:({_REGION}):")
_STALE_KEYS = re.compile("security token included in the request is (expired|invalid)")
_NO_STREAMING = re.compile(r"(n't |not |un)support.{0,40}streaming")
_DOMAINS = {"cn": "amazonaws.com.cn", "eusc": "amazonaws.eu"}


@attrs.frozen(cache_hash=True)
class Bedrock(HTTPModel):
    """A model on Amazon Bedrock, named by its id, its inference profile or its ARN.

    It is a frozen value that holds no connection. Options not listed are as in `OpenAIChat`.
    A guardrail's or a filter's stop is a `"refusal"`. In a request with no tools, earlier calls and
    results go as text, since Converse would refuse them.

    Attributes:
        region: By default the one in an AWS URL or in the model's ARN, `AWS_REGION`,
            `AWS_DEFAULT_REGION`, or else the AWS profile's.
        base_url: The server's root, such as a private endpoint. By default
            `AWS_ENDPOINT_URL_BEDROCK_RUNTIME`, `AWS_ENDPOINT_URL`, or else the region's.
            `AWS_USE_FIPS_ENDPOINT` and `AWS_CA_BUNDLE` are read, but no profile's URL or bundle.
        api_key: A Bedrock key; by default `AWS_BEARER_TOKEN_BEDROCK`, which is never sent to a
            `base_url=` argument. Without one, requests are signed with AWS's usual credentials,
            which needs the `bedrock` extra. `None` is no key and no signature.
        credentials: A session or credentials from boto3 or botocore, to sign with. The usual ones
            go only to Bedrock's own hosts and its variable's URL, not to another `base_url=`.
        max_tokens: The most tokens in one reply. By default 32,000 from Claude 3.7 on.
        cache: Cache the prompt for `"5m"` (or `True`) or `"1h"`, or not at all (`False`).
            By default `"5m"` for Claude on AWS's own hosts, if a request has tools or a history.
        extra_body: Merged over the request's top-level fields; `None` removes a field.
            `inferenceConfig`, `outputConfig`, `toolConfig` and `additionalModelRequestFields`
            merge field by field. Bedrock's own tools go in `toolConfig`.
    """

    _format = "bedrock"
    _default_provider = "bedrock"

    region: str | None = attrs.field(default=None, kw_only=True)
    credentials: Any = attrs.field(default=None, kw_only=True, repr=False)
    cache: bool | Literal["5m", "1h"] | None = attrs.field(default=None, kw_only=True, repr=False)
    _own_account: Account | None = attrs.field(default=None, init=False, repr=False, eq=False)
    _profile_region: str = attrs.field(default="", init=False, repr=False, eq=False)
    # Whether each kind of request that was refused a stream had tools.
    _unstreamed: set[bool] = attrs.field(factory=set, init=False, repr=False, eq=False)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        checked_name(self.region, "region=", _A_REGION)
        if (given := self.credentials) is not None:
            can_sign = hasattr(given, "get_credentials") or hasattr(given, "get_frozen_credentials")
            require(
                can_sign and self.api_key is ...,
                "credentials",
                given,
                "a Session or Credentials from boto3 or botocore, and leave api_key= out",
            )
            object.__setattr__(self, "_own_account", Account(given))

    @property
    def _may_sign(self) -> bool:
        # An api_key= that turns out empty, as for an unknown tenant, must not spend the operator's.
        return self.api_key is ... and (
            self.credentials is not None or is_trusted(self.base_url, _url_variable(), _OWN_HOSTS)
        )

    async def _given_key(self) -> str | EllipsisType:
        """Credentials that were given come before the variable's key."""
        return await super()._given_key() if self.credentials is None else ""

    async def _attempt(self, request: Request, reply: Reply, endpoint: Endpoint, url: URL) -> None:
        if os.environ.get("AWS_CA_BUNDLE"):
            url = attrs.evolve(url, ca_variable="AWS_CA_BUNDLE")
        try:
            await super()._attempt(request, reply, endpoint, url)
            return
        except ModelError as error:
            is_stale = error.kind == "auth" and _STALE_KEYS.search(error.message)
            if not is_stale or reply.size or not self._may_sign:
                raise
        # Keys in a file do not say when they end, and whatever renews the file may have done so.
        await super()._attempt(request, reply, endpoint, url)

    async def _send(
        self,
        request: Request,
        reply: Reply,
        endpoint: Endpoint,
        url: URL,
        headers: Mapping[str, str],
        key: str,
    ) -> None:
        """By ConverseStream, or by Converse where only that is taken."""
        has_tools = bool(request.tools or self.extra_body.get("toolConfig"))
        # Any other host may serve only ConverseStream, so it has to refuse that first.
        is_foreseen = (
            has_tools
            and not rules_for("bedrock", "", self.name).streams_tools
            and _OWN_HOSTS.fullmatch(url.host)
        )
        if not (is_foreseen or has_tools in self._unstreamed):
            try:
                await super()._send(request, reply, endpoint, url, headers, key)
                return
            except ModelError as error:
                said = str(error.details.get("provider_message"))
                if error.kind != "bad_request" or reply.size or not _NO_STREAMING.search(said):
                    raise
            self._unstreamed.add(has_tools)
        path, mark, query = url.target.partition("?")
        url = attrs.evolve(url, target=path.removesuffix("-stream") + mark + query)
        headers = {**headers, "accept": "application/json"}
        await super()._send(request, reply, endpoint, url, headers, key)

    async def _find_region(self) -> str:
        if self.region:
            return self.region
        url = self._configured_url()
        if found := _REGION_IN_URL.search(url) or _REGION_IN_ARN.search(self.name):
            return found[1]
        for name in ("AWS_REGION", "AWS_DEFAULT_REGION"):
            if value := os.environ.get(name, "").strip():
                return checked_name(value, name, _A_REGION)
        if self._profile_region:
            return self._profile_region
        if not (region := await current_account().region.get(self.connect_timeout)):
            raise ConfigError(
                "Bedrock needs an AWS region, and none is set.",
                next_action="Set AWS_REGION or pass region=, such as us-east-1. An AWS profile's "
                "region is read too, after pip install 'path/to/agentloop[bedrock]'.",
            )
        checked_name(region, "the AWS profile's region", _A_REGION)
        object.__setattr__(self, "_profile_region", region)
        return region

    def _configured_url(self) -> str:
        return self.base_url or os.environ.get(_url_variable(), "").strip()

    async def _base_url(self) -> str:
        if url := self._configured_url():
            return url
        region = await self._find_region()
        domain = _DOMAINS.get(region.partition("-")[0], "amazonaws.com")
        fips = "-fips" if _is_on("AWS_USE_FIPS_ENDPOINT") else ""
        return f"https://bedrock-runtime{fips}.{region}.{domain}"

    def _is_sure_to_cache(self, endpoint: Endpoint) -> bool:
        host = endpoint.base.hostname or ""
        return bool(_CACHING_CLAUDE.search(self.name) and _OWN_HOSTS.fullmatch(host))

    def _endpoint_at(self, base_url: str) -> Endpoint:
        parse_base_url(base_url, _url_variable())  # so that an error names the right variable
        endpoint = super()._endpoint_at(base_url)
        # One host serves many makers' models, and each refuses the others' reasoning.
        maker = maker_of(self.name)
        vendor = "anthropic" if maker == "anthropic" else ""
        return attrs.evolve(endpoint, site=f"{endpoint.site}/{maker}", vendor=vendor)

    def _path(self) -> str:
        return f"model/{quote(self.name, safe='')}/converse-stream"

    def _headers(self, key: str) -> dict[str, str]:
        accept = "application/vnd.amazon.eventstream"
        return {"accept": accept, "content-type": "application/json", **super()._headers(key)}

    async def _sign(self, url: URL, headers: Mapping[str, str], body: bytes) -> Signed:
        if "authorization" in headers or not self._may_sign:
            return Signed(headers)
        account, region = self._own_account or current_account(), await self._find_region()
        keys = await account.keys(region, self.connect_timeout)
        return Signed(*keys.sign(str(url), headers, body, region), lambda: account.discard(keys))

    def _advise(self, error: ModelError, url: URL, key: str) -> None:
        super()._advise(error, url, key)
        if error.kind == "auth" and not key and self.api_key is ...:
            error.next_action += " To sign for a host that is not Bedrock's, pass credentials=."


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() == "true"


def _url_variable() -> str:
    """The one that botocore would read, or empty."""
    if _is_on("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"):
        return ""
    own = SERVICES["bedrock"].url_variable
    return own if os.environ.get(own, "").strip() else "AWS_ENDPOINT_URL"
