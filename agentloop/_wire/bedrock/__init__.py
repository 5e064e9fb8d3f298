"""Amazon Bedrock's ConverseStream format."""

import attrs

from ..anthropic.rules import TOOL_SCHEMAS
from ..format import WireFormat
from ..media_rules import BEDROCK_DOCUMENTS, WEB_IMAGES, MediaRules
from ..schemas import COMBINATORS, SchemaRules
from .decode import BedrockDecoder
from .encode import encode

_PLAIN_SCHEMAS = SchemaRules(
    refused_at_root=COMBINATORS | {"$ref"}, needs_items=True, needs_properties=True
)
# The types and limits are from botocore's model of the API.
_CONVERSE = MediaRules(
    carried=(*WEB_IMAGES, *BEDROCK_DOCUMENTS),
    wanted="text, a PDF, a Word or Excel file, JPEG, PNG, GIF or WebP",
    max_side=8000,
)

FORMAT = WireFormat(
    encode=encode,
    decoder=BedrockDecoder,
    tool_schemas=lambda model: TOOL_SCHEMAS if "claude" in model else _PLAIN_SCHEMAS,
    media_by_vendor={"": _CONVERSE},
    likely_media=attrs.evolve(_CONVERSE, max_images=20, max_image_bytes=5 * 2**20),
)
