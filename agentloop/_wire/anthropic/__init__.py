"""Anthropic's Messages format."""

from .decode import AnthropicDecoder
from .encode import BINDING_BETA, binds_thinking, encode
from .rules import TOOL_SCHEMAS

__all__ = ["BINDING_BETA", "TOOL_SCHEMAS", "AnthropicDecoder", "binds_thinking", "encode"]
