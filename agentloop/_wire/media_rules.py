"""Which images and files providers take, and how they word a refusal.

docs/providers.md names the sources, under "Images and files".
"""

import math

import attrs

from .media import CHAT_AUDIO

PDF = "application/pdf"
WEB_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_GEMINI_IMAGES = ("image/png", "image/jpeg", "image/webp", "image/heic", "image/heif")
_ANY = ("",)
# With Converse's name for each.
BEDROCK_DOCUMENTS = {
    PDF: "pdf",
    "application/msword": "doc",
    "application/vnd.openxmlformats-officedocument.wordprocessingml.document": "docx",
    "application/vnd.ms-excel": "xls",
    "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet": "xlsx",
}


@attrs.frozen(kw_only=True)
class MediaRules:
    """Types are prefixes, sizes count base64 bytes, and sides are in pixels.

    Attributes:
        carried: The types that a request has a place for. Text files always have one.
        wanted: `carried`, as an error says it.
        crowd: Beyond this many images, none may have a side over `max_side_in_crowd`.
        must_be_recognised: Leave out a part whose bytes are not of the type that it claims.
        refused: Parts that the provider is thought to refuse for a reason of its own.
    """

    carried: tuple[str, ...] = _ANY
    wanted: str = ""
    image_types: tuple[str, ...] = _ANY
    max_images: float = math.inf
    max_image_bytes: float = math.inf
    max_total_bytes: float = math.inf
    max_side: float = math.inf
    crowd: float = math.inf
    max_side_in_crowd: float = math.inf
    must_be_recognised: bool = False
    refused: frozenset[object] = frozenset()


_RESPONSES = MediaRules(carried=("image/", PDF), wanted="text, an image or a PDF")
_OPENAI_RESPONSES = attrs.evolve(_RESPONSES, image_types=WEB_IMAGES)
_OPENAI_CHAT = MediaRules(
    carried=("image/", PDF, *CHAT_AUDIO),
    wanted="text, an image, a PDF, WAV or MP3",
    image_types=WEB_IMAGES,
)
_MESSAGES = MediaRules(carried=(*WEB_IMAGES, PDF), wanted="text, a PDF, JPEG, PNG, GIF or WebP")
_CLAUDE = attrs.evolve(
    _MESSAGES,
    max_images=600,
    max_total_bytes=32 * 2**20,
    max_side=8000,
    crowd=20,
    max_side_in_crowd=2000,
)
_GEMINI = MediaRules(
    carried=("image/", "audio/", "video/", PDF), wanted="text, an image, a PDF, audio or video"
)
_CONVERSE = MediaRules(
    carried=(*WEB_IMAGES, *BEDROCK_DOCUMENTS),
    wanted="text, a PDF, a Word or Excel file, JPEG, PNG, GIF or WebP",
    max_side=8000,
)

# By format and vendor. Other servers may take more than a format's owner, so "" asks the least.
FORESEEN = {
    "openai-responses": {"": _RESPONSES, "openai": _OPENAI_RESPONSES, "azure": _OPENAI_RESPONSES},
    "openai-chat": {"": MediaRules(), "openai": _OPENAI_CHAT, "azure": _OPENAI_CHAT},
    "anthropic": {"": _MESSAGES, "anthropic": _CLAUDE, "vertex": _CLAUDE},
    "gemini": {"": _GEMINI},
    "bedrock": {"": _CONVERSE},
}
# The first guess at the rules of any server that has refused something.
LIKELY = {
    "openai-responses": _OPENAI_RESPONSES,
    "openai-chat": attrs.evolve(_OPENAI_CHAT, carried=_ANY),
    "anthropic": _CLAUDE,
    "gemini": attrs.evolve(_GEMINI, image_types=_GEMINI_IMAGES),
    "bedrock": attrs.evolve(_CONVERSE, max_images=20, max_image_bytes=5 * 2**20),
}

# Patterns for an error's message and code, in lower case.
ABOUT_MEDIA = (
    r"\b(images?|image_url|input_(image|file|audio)|vision|multi-?modal|media|mime|mime_?type"
    r"|media_type|pdfs?|documents?|document_url|files?|file_data|inline_?data|audio|video|base64)\b"
    r"|(invalid|unsupported|empty)_(base64_)?(image|file)|\bimage_(too|parse|file|content)"
    r"|content\W* must be a string"
)
ABOUT_SOMETHING_ELSE = r"schema|\btools(\.|\[)\d|tool_choice|function_?declarations|response_format"
NO_VISION = (
    r"(not|n't) support (image|vision|multi-?modal)(?! (format|type|/))|support image input"
    r"|image(s|_url| inputs?)? (is|are) (not|only) supported|not a (multi-?modal|vision)"
    r"|unknown variant .image_url|content\W* must be a string|required for image input"
)
UNDECODABLE = r"(failed|unable) to (decode|load) image|image: unknown format|cannot identify image"
TOO_MANY = r"too (many|much)|at most \d|up to \d+ image|number of (input )?image|\d+ images"
TOO_WIDE = r"pixel|dimension|resolution|\dpx"
TOO_HEAVY = r"too.(large|big)|bytes|\d ?[mk]i?b\b|size"
