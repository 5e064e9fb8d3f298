"""Anthropic's Messages format."""

from .decode import AnthropicDecoder
from .encode import BINDING_BETA, binds_thinking, encode

__all__ = ["BINDING_BETA", "AnthropicDecoder", "binds_thinking", "encode"]
