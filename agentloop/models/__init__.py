"""Models: the ones that ship, and what you need to write your own."""

from .._wire.request import Request, ToolSpec
from ._anthropic import Anthropic
from ._credentials import KeyFunction
from ._fallback import Fallback
from ._gemini import Gemini
from ._openai_chat import OpenAIChat
from ._openai_responses import OpenAIResponses
from ._prices import Price
from ._protocol import Model, Reply
from ._providers import make_model
from ._retry import Retry
from ._vertex import Vertex

__all__ = [
    "Anthropic",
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
    "make_model",
]
