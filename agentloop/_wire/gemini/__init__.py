"""Google's Gemini format: `streamGenerateContent`."""

from .decode import GeminiDecoder
from .encode import encode

__all__ = ["GeminiDecoder", "encode"]
