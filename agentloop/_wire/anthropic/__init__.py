"""Anthropic's Messages format."""

import attrs

from ..format import WireFormat
from ..media_rules import PDF, WEB_IMAGES, MediaRules
from .decode import AnthropicDecoder
from .encode import encode
from .rules import TOOL_SCHEMAS

# Types: the SDK's. Limits: platform.claude.com/docs/en/build-with-claude/vision
_MESSAGES = MediaRules(carried=(*WEB_IMAGES, PDF), wanted="text, a PDF, JPEG, PNG, GIF or WebP")
_CLAUDE = attrs.evolve(
    _MESSAGES,
    max_images=600,
    max_total_bytes=32 * 2**20,
    max_side=8000,
    crowd=20,
    max_side_in_crowd=2000,
)

FORMAT = WireFormat(
    encode=encode,
    decoder=AnthropicDecoder,
    tool_schemas=lambda _: TOOL_SCHEMAS,
    media_by_vendor={"": _MESSAGES, "anthropic": _CLAUDE, "vertex": _CLAUDE},
    likely_media=_CLAUDE,
)
