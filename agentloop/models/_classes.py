"""The class of each wire format, imported on first use: most programs speak only one."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._http_model import HTTPModel

NAMES = {
    "anthropic": "Anthropic",
    "bedrock": "Bedrock",
    "gemini": "Gemini",
    "openai-chat": "OpenAIChat",
    "openai-responses": "OpenAIResponses",
    "vertex": "Vertex",
}


def class_for(wire_format: str) -> "type[HTTPModel]":
    module = importlib.import_module(f"._{wire_format.replace('-', '_')}", __package__)
    found: type[HTTPModel] = getattr(module, NAMES[wire_format])
    return found
