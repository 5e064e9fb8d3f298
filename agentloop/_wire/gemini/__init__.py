"""Google's Gemini format: `streamGenerateContent`."""

from ..format import WireFormat
from ..media_rules import FORESEEN, LIKELY
from .decode import GeminiDecoder
from .encode import TOOL_SCHEMAS, encode

FORMAT = WireFormat(
    encode=encode,
    decoder=GeminiDecoder,
    tool_schemas=lambda _: TOOL_SCHEMAS,
    media_by_vendor=FORESEEN["gemini"],
    likely_media=LIKELY["gemini"],
)
