"""OpenAI's Chat Completions format, and the dialects of the servers that imitate it."""

from .decode import ChatDecoder
from .encode import encode

__all__ = ["ChatDecoder", "encode"]
