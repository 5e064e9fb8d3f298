"""OpenAI's Chat Completions format, and the dialects of the servers that imitate it."""

from ..format import WireFormat
from ..media_rules import FORESEEN, LIKELY
from ..openai_rules import tool_schemas
from .decode import ChatDecoder
from .encode import encode

FORMAT = WireFormat(
    encode=encode,
    decoder=ChatDecoder,
    tool_schemas=tool_schemas,
    media_by_vendor=FORESEEN["openai-chat"],
    likely_media=LIKELY["openai-chat"],
)
