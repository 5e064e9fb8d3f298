"""Models: the ones that ship, and what you need to write your own."""

from typing import TYPE_CHECKING

from .._wire.request import Request, ToolSpec, WebSearch
from . import _providers
from ._credentials import KeyFunction
from ._fallback import Fallback
from ._prices import Price
from ._protocol import Model, Reply
from ._providers import make_model
from ._retry import Retry

if TYPE_CHECKING:
    from ._anthropic import Anthropic
    from ._bedrock import Bedrock
    from ._gemini import Gemini
    from ._openai import OpenAIChat, OpenAIResponses
    from ._vertex import Vertex

__all__ = [
    "Anthropic",
    "Bedrock",
    "Fallback",
    "Gemini",
    "KeyFunction",
    "Model",
    "OpenAIChat",
    "OpenAIResponses",
    "Price",
    "Reply",
    "Request",
    "Retry",
    "ToolSpec",
    "Vertex",
    "WebSearch",
    "make_model",
]

if not TYPE_CHECKING:  # or a type checker would accept any name from this module

    def __getattr__(name: str) -> object:
        for wire_format, class_name in _providers.CLASS_NAMES.items():
            if name == class_name:
                return _providers.class_for(wire_format)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
