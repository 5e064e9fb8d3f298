"""Google's Gemini format: `streamGenerateContent`."""

import attrs

from ..format import WireFormat
from ..media_rules import PDF, MediaRules
from .decode import GeminiDecoder
from .encode import TOOL_SCHEMAS, encode

_GEMINI_IMAGES = ("image/png", "image/jpeg", "image/webp", "image/heic", "image/heif")
_GEMINI = MediaRules(
    carried=("image/", "audio/", "video/", PDF), wanted="text, an image, a PDF, audio or video"
)

FORMAT = WireFormat(
    encode=encode,
    decoder=GeminiDecoder,
    tool_schemas=lambda _: TOOL_SCHEMAS,
    media_by_vendor={"": _GEMINI},
    likely_media=attrs.evolve(_GEMINI, image_types=_GEMINI_IMAGES),
)
