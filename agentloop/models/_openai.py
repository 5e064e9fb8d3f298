"""OpenAI's two APIs. Most other servers speak Chat Completions too."""

import re
from collections.abc import Mapping
from typing import Any

import attrs

from .._http.values import URL
from .._values.errors import ModelError
from .._wire.request import Request
from ._endpoint import Endpoint
from ._http_model import HTTPModel
from ._protocol import Reply

# The fields that we add unasked, and how a server refuses each. Some do not name the field.
_REFUSALS = {
    "openai-chat": {
        "max_completion_tokens": "max_completion_tokens.*(extra|not permitted)"
        "|(unknown|unrecognized|unsupported|extra) (request )?(field|param|arg).*max_completion",
        "stream_options": "stream_?options|include_usage|^extra (inputs|fields) (are )?not perm",
    },
    "openai-responses": {"include": r"encrypted.content.*not supported|param\w*\W+include\b"},
}
# A container has expired (pydantic/pydantic-ai#7461), or an item was made under another account.
_SPENT = (
    "container is expired|expected container_id"
    "|item with id .* not found|encrypted content .*could not"
)


@attrs.frozen(eq=False, repr=False)
class _OpenAIModel(HTTPModel):
    """A gateway or a deployment's name can hide the rules, so some are learned from a refusal."""

    _default_provider = "openai"

    _refused: set[str] = attrs.field(factory=set, init=False, repr=False, eq=False)

    def _extra_body(self) -> Mapping[str, Any]:
        fields: dict[str, Any] = dict.fromkeys(self._refused)
        if "max_completion_tokens" in fields:
            fields["max_tokens"] = self.max_tokens
        return {**fields, **self.extra_body}

    async def _attempt(self, request: Request, reply: Reply, endpoint: Endpoint, url: URL) -> None:
        guessed: tuple[str, ...] = ()  # an empty set would cost each live turn 216 bytes
        try:
            while True:
                left_out = (*self._refused, *guessed, *self.extra_body)
                try:
                    await super()._attempt(request, reply, endpoint, url)
                    guessed = ()
                    return
                except ModelError as error:
                    if reply.size or error.status not in (400, 404, 422):
                        raise
                    said = str(error.details.get("provider_message", "")).lower()
                    for field, wording in _REFUSALS[self._format].items():
                        if field not in left_out and re.search(wording, said):
                            guessed += (field,)
                            self._refused.add(field)
                            break
                    else:
                        cache = reply.history_cache
                        if not cache or cache.spent or not re.search(_SPENT, said):
                            raise
                        cache.spent = len(request.messages)
        finally:
            self._refused.difference_update(guessed)  # only what worked is remembered


@attrs.frozen(cache_hash=True)
class OpenAIChat(_OpenAIModel):
    """A model on any server that speaks OpenAI's Chat Completions API.

    It is a frozen value that holds no connection, so any number of turns may share it.
    A result's images and files follow it in a user message, and one that is not `"ok"` starts with
    `Error: `. Adjacent user messages are joined, for templates whose roles must alternate. If a
    server refuses `stream_options` or `max_completion_tokens`, the model does without from then on.

    Attributes:
        name: The model's name, as the server knows it.
        provider: Whose URL, variables and dialect to use, such as `"groq"`. By default OpenAI's.
        base_url: The API's root, such as `http://localhost:8080/v1`. By default
            `OPENAI_BASE_URL`, or else OpenAI's.
        api_key: The key, or a function that gives it for each request; `None` is no key. By
            default `OPENAI_API_KEY`, which is never sent to a `base_url=` argument.
        retry: How failures are tried again.
        price: What its tokens cost, for `Usage.cost` and `Limits.max_cost`.
        client: An `httpx.AsyncClient` to send with. It is never closed.
        connect_timeout: Seconds to make a connection, through any proxy and TLS.
        idle_timeout: Seconds that the server may send nothing.
        progress_timeout: Seconds that it may add nothing to the reply. Pings do not reset it.
            No timeout counts waits for your reader. A whole reply has 2 s to send its usage.
        max_tokens: The most tokens in one reply.
        temperature: Sent only if given.
        reasoning_effort: From `"none"` to `"max"`; models differ in which they take.
        tool_choice: `"auto"`, `"none"`, or, until a call is made, `"required"` or a tool's name.
        extra_body: Merged over the request's top-level fields; `None` removes a field.
        extra_headers: Merged over the request's headers. Their values are treated as secrets.
    """

    _format = "openai-chat"

    def _path(self) -> str:
        return "chat/completions"


@attrs.frozen(cache_hash=True)
class OpenAIResponses(_OpenAIModel):
    """A model on OpenAI's Responses API, or on a server that speaks it.

    It takes the same options as `OpenAIChat`. The server is asked to store nothing: reasoning
    comes back encrypted, stays in the history, and is sent again only to the same host. Hosted
    tools' items go back unless they failed, expired or await a client's answer. Strict mode is on
    only for schemas that already qualify.

    In `extra_body`, `"tools"`, `"include"`, `"reasoning"` and `"text"` add to what is sent, so
    `{"reasoning": {"summary": "auto"}}` asks for summaries and keeps `reasoning_effort`.
    """

    _format = "openai-responses"

    def _path(self) -> str:
        return "responses"
