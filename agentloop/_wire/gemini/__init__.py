"""Google's Gemini format: `streamGenerateContent`."""

from .decode import GeminiDecoder
from .encode import TOOL_SCHEMAS, encode

__all__ = ["TOOL_SCHEMAS", "GeminiDecoder", "encode"]
