"""OpenAI's Responses format, used without state on the server."""

import attrs

from ..format import WireFormat
from ..media_rules import PDF, WEB_IMAGES, MediaRules
from ..openai_rules import tool_schemas
from .decode import ResponsesDecoder
from .encode import encode

_RESPONSES = MediaRules(
    carried=("image/", PDF), wanted="text, an image or a PDF", as_data_urls=True
)
_OPENAI_RESPONSES = attrs.evolve(_RESPONSES, image_types=WEB_IMAGES)

FORMAT = WireFormat(
    encode=encode,
    decoder=ResponsesDecoder,
    tool_schemas=tool_schemas,
    media_by_vendor={"": _RESPONSES, "openai": _OPENAI_RESPONSES, "azure": _OPENAI_RESPONSES},
    likely_media=_OPENAI_RESPONSES,
)
