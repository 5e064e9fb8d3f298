"""OpenAI's Responses format, used without state on the server."""

from .decode import ResponsesDecoder
from .encode import encode

__all__ = ["ResponsesDecoder", "encode"]
