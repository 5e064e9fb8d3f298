"""Anthropic's Messages format."""

from ..format import WireFormat
from ..media_rules import FORESEEN, LIKELY
from .decode import AnthropicDecoder
from .encode import encode
from .rules import TOOL_SCHEMAS

FORMAT = WireFormat(
    encode=lambda request, settings, history: encode(
        request, settings, history, cache_ttl=settings.cache_ttl
    ),
    decoder=AnthropicDecoder,
    tool_schemas=lambda _: TOOL_SCHEMAS,
    media_by_vendor=FORESEEN["anthropic"],
    likely_media=LIKELY["anthropic"],
)
