"""Amazon Bedrock's ConverseStream format."""

from ..format import WireFormat
from ..media_rules import FORESEEN, LIKELY
from .decode import BedrockDecoder
from .encode import encode, rules_for

FORMAT = WireFormat(
    encode=lambda request, settings, history: encode(
        request, settings, history, cache_ttl=settings.cache_ttl
    ),
    decoder=BedrockDecoder,
    tool_schemas=lambda model: rules_for(model).tool_schemas,
    media_by_vendor=FORESEEN["bedrock"],
    likely_media=LIKELY["bedrock"],
)
