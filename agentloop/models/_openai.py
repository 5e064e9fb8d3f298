"""OpenAI's two APIs. Most other servers speak Chat Completions too."""

import attrs

from ._http_model import HTTPModel


@attrs.frozen(cache_hash=True)
class OpenAIChat(HTTPModel):
    """A model on any server that speaks OpenAI's Chat Completions API.

    It is a frozen value that holds no connection, so any number of turns may share it.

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
        max_tokens: The most tokens in one reply.
        temperature: Sent only if given.
        reasoning_effort: From `"none"` to `"max"`; models differ in which they take.
        tool_choice: `"auto"`, `"none"`, or, until a call is made, `"required"` or a tool's name.
        extra_body: Merged over the request's top-level fields; `None` removes a field.
        extra_headers: Merged over the request's headers. Their values are treated as secrets.
    """

    _format = "openai-chat"
    _default_provider = "openai"

    def _path(self) -> str:
        return "chat/completions"


@attrs.frozen(cache_hash=True)
class OpenAIResponses(HTTPModel):
    """A model on OpenAI's Responses API, or on a server that speaks it.

    It takes the same options as `OpenAIChat`. The server is asked to store nothing: reasoning
    comes back encrypted, stays in the history, and is sent again only to the same host.

    In `extra_body`, `"tools"`, `"include"`, `"reasoning"` and `"text"` add to what is sent, so
    `{"reasoning": {"summary": "auto"}}` asks for summaries and keeps `reasoning_effort`.
    """

    _format = "openai-responses"
    _default_provider = "openai"

    def _path(self) -> str:
        return "responses"
