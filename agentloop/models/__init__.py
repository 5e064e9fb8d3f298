"""Models: the ones that ship, and what you need to write your own."""

from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from ._bedrock import Bedrock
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
    "make_model",
]

if not TYPE_CHECKING:  # or a type checker would accept any name from this module

    def __getattr__(name: str) -> object:
        """A cloud's model is imported on first use, since `import agentloop` loads this module."""
        if name == "Bedrock":
            from ._bedrock import Bedrock

            return Bedrock
        if name == "Vertex":
            from ._vertex import Vertex

            return Vertex
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
