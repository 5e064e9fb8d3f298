"""Which images and files providers take.

Each format's `__init__.py` has its own. The types come from the vendors' SDKs and botocore's model,
and the limits from platform.claude.com/docs/en/build-with-claude/vision,
developers.openai.com/api/docs/guides/images-vision and Google's guide to image understanding.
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
        as_data_urls: Parts other than Chat's audio travel as data URLs, not as bare base64.
        crowd: Beyond this many images, none may have a side over `max_side_in_crowd`.
        must_be_recognised: Leave out a part whose bytes are not of the type that it claims.
        refused: Parts that the provider is thought to refuse for a reason of its own.
    """

    carried: tuple[str, ...] = _ANY
    wanted: str = ""
    as_data_urls: bool = False
    image_types: tuple[str, ...] = _ANY
    max_images: float = math.inf
    max_documents: float = math.inf
    max_parts: float = math.inf  # images and documents together
    max_image_bytes: float = math.inf
    max_total_bytes: float = math.inf
    max_side: float = math.inf
    crowd: float = math.inf
    max_side_in_crowd: float = math.inf
    must_be_recognised: bool = False
    refused: frozenset[object] = frozenset()
