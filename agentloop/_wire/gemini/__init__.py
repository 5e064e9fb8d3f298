"""Google's Gemini format: `streamGenerateContent`."""

from .decode import GeminiDecoder
from .encode import encode
from .rules import TOOL_SCHEMAS

__all__ = ["TOOL_SCHEMAS", "GeminiDecoder", "encode"]
