"""OpenAI's Responses API."""

import attrs

from .._wire import responses
from .._wire.format import Decoder, Settings
from .._wire.history_cache import HistoryCache
from .._wire.openai_rules import tool_schemas
from .._wire.reply import ReplyBuffer
from .._wire.request import Request
from .._wire.schemas import SchemaRules
from ._http_model import HTTPModel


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

    def _schema_rules(self) -> SchemaRules:
        return tool_schemas(self.name)

    def _encode(self, request: Request, settings: Settings, cache: HistoryCache) -> bytes:
        return responses.encode(request, settings, cache)

    def _decoder(self, reply: ReplyBuffer) -> Decoder:
        return responses.ResponsesDecoder(reply)
