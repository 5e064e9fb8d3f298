"""OpenAI's Responses format, used without state on the server."""

from ..format import WireFormat
from ..media_rules import FORESEEN, LIKELY
from ..openai_rules import tool_schemas
from .decode import ResponsesDecoder
from .encode import encode

FORMAT = WireFormat(
    encode=encode,
    decoder=ResponsesDecoder,
    tool_schemas=tool_schemas,
    media_by_vendor=FORESEEN["openai-responses"],
    likely_media=LIKELY["openai-responses"],
)
