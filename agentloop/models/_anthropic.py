"""Anthropic's Messages API."""

from typing import Literal

import attrs

from .._wire.anthropic.encode import BINDING_BETA, binds_thinking
from ._endpoint import Endpoint
from ._http_model import HTTPModel


@attrs.frozen(cache_hash=True)
class Anthropic(HTTPModel):
    """A model on Anthropic's Messages API, or on a server that imitates it.

    It is a frozen value that holds no connection. Options not listed are as in `OpenAIChat`.
    A refusal's `stop_details`, and a code container's id, are in the reply's `ProviderPart`s.

    Attributes:
        base_url: The server's root, without `/v1`. By default `ANTHROPIC_BASE_URL`, or else
            Anthropic's.
        api_key: By default `ANTHROPIC_API_KEY`, which is never sent to a `base_url=` argument.
        max_tokens: The most tokens in one reply, thinking included. By default 32,000.
        reasoning_effort: Turns thinking on. Up to Claude 4.5, not in a step that forces a call.
            `"none"` is `between_tools` from Sonnet 5.5 on, or the least if a model always thinks.
        temperature: Like `top_k` and `top_p`, left out while Claude thinks, and from 4.7 on.
        cache: Cache the prompt for `"5m"` (or `True`) or `"1h"`, or not at all (`False`).
            By default `"5m"` on Anthropic's own host, if a request has tools or a history.
        extra_body: Merged over the request's top-level fields; `None` removes a field. Its
            `"tools"`, such as Anthropic's code execution, are added to the agent's.
    """

    _format = "anthropic"
    _default_provider = "anthropic"

    cache: bool | Literal["5m", "1h"] | None = attrs.field(default=None, kw_only=True, repr=False)

    def _path(self) -> str:
        return "v1/messages"

    def _headers(self, key: str) -> dict[str, str]:
        # Not the newer 2026-10-21, which has no `temperature`.
        return {"anthropic-version": "2023-06-01", **({"x-api-key": key} if key else {})}

    def _all_headers(self, endpoint: Endpoint, key: str) -> dict[str, str]:
        headers = super()._all_headers(endpoint, key)
        if binds_thinking(self.name, endpoint.vendor):
            add_beta(headers, BINDING_BETA)
        return headers


def add_beta(headers: dict[str, str], flag: str) -> None:
    if flag not in (flags := headers.get("anthropic-beta", "")):
        headers["anthropic-beta"] = f"{flags},{flag}".lstrip(",")
