"""Anthropic's Messages format."""

from .decode import AnthropicDecoder
from .encode import encode

__all__ = ["AnthropicDecoder", "encode"]
