"""Which images and files providers take, and how they word a refusal.

docs/providers.md names the sources, under "Images and files".
"""

import math

import attrs

PDF = "application/pdf"
WEB_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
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
