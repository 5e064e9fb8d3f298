"""Amazon Bedrock's ConverseStream format."""

import attrs

from ..format import WireFormat
from ..media_rules import BEDROCK_DOCUMENTS, WEB_IMAGES, MediaRules
from .decode import BedrockDecoder
from .encode import encode, rules_for

_CONVERSE = MediaRules(
    carried=(*WEB_IMAGES, *BEDROCK_DOCUMENTS),
    wanted="text, a PDF, a Word or Excel file, JPEG, PNG, GIF or WebP",
    max_side=8000,
)

FORMAT = WireFormat(
    encode=encode,
    decoder=BedrockDecoder,
    tool_schemas=lambda model: rules_for(model).tool_schemas,
    media_by_vendor={"": _CONVERSE},
    likely_media=attrs.evolve(_CONVERSE, max_images=20, max_image_bytes=5 * 2**20),
)
