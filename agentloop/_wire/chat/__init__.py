"""OpenAI's Chat Completions format, and the dialects of the servers that imitate it."""

import attrs

from ..format import WireFormat
from ..media import CHAT_AUDIO
from ..media_rules import PDF, WEB_IMAGES, MediaRules
from ..openai_rules import tool_schemas
from .decode import ChatDecoder
from .encode import encode

_OPENAI_CHAT = MediaRules(
    carried=("image/", PDF, *CHAT_AUDIO),
    wanted="text, an image, a PDF, WAV or MP3",
    image_types=WEB_IMAGES,
    as_data_urls=True,
)

FORMAT = WireFormat(
    encode=encode,
    decoder=ChatDecoder,
    tool_schemas=tool_schemas,
    media_by_vendor={
        "": MediaRules(as_data_urls=True),
        "openai": _OPENAI_CHAT,
        "azure": _OPENAI_CHAT,
    },
    likely_media=attrs.evolve(_OPENAI_CHAT, carried=("",)),
)
