"""The server's side of the five wire formats. No I/O, and none of the client's encoders."""

import re
from collections.abc import Callable
from urllib.parse import unquote

import attrs

from ..._values import json
from ..._values.errors import HistoryError, ModelError
from ..._wire.readers import UNREADABLE, Json, problem_in
from ..._wire.request import Request
from . import anthropic, bedrock, chat, gemini, responses
from .writing import Writer


@attrs.frozen
class Format:
    """
    Attributes:
        path: How the path ends. Where it names the model, it also says that the reply streams.
    """

    path: str
    read: Callable[[Json], Request]
    writer: type[Writer]


CHAT = Format("/chat/completions", chat.read, chat.ChatWriter)
_FORMATS = (
    CHAT,
    Format("/responses", responses.read, responses.ResponsesWriter),
    Format("/messages", anthropic.read, anthropic.AnthropicWriter),
    Format("/([^/]+):streamRawPredict", anthropic.read, anthropic.AnthropicWriter),
    Format("/([^/]+):streamGenerateContent", gemini.read, gemini.GeminiWriter),
    Format("/model/([^/]+)/converse-stream", bedrock.read, bedrock.BedrockWriter),
)


def choose_format(method: str, path: str) -> tuple[Format, str | None]:
    """The format, and the model's name if the path has it. One base URL then serves them all."""
    for format in _FORMATS:
        if method == "POST" and (found := re.search(f"{format.path}$", path)):
            return format, unquote(found[1]) if found.groups() else None
    endings = ", ".join(format.path.replace("([^/]+)", "NAME") for format in _FORMATS)
    raise ModelError(
        f"This server answers only a POST to a path that ends in one of {endings}.",
        kind="not_found",
    )


def read_request(format: Format, model: str | None, data: bytearray) -> tuple[str, Request]:
    """The model's name and the request, or a `ModelError` where a provider would answer 400."""
    try:
        body = json.loads(data)
        if model is None and body.get("stream") is not True:
            raise ValueError('this server only streams, so set "stream" to true')
        return model or body["model"], format.read(body)
    except HistoryError as error:
        problem = error.message
    except UNREADABLE as error:
        problem = f"The request cannot be read: {problem_in(error)}."
    raise ModelError(problem, kind="bad_request")
