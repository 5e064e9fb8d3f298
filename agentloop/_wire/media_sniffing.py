"""What an image or file really is, going by its bytes."""

import io

import attrs

from .._values.messages import FilePart, ImagePart
from .media import is_image
from .media_rules import PDF, WEB_IMAGES

_TRUSTED = (*WEB_IMAGES, PDF)  # their signatures are too long to match by chance
_HEAD_BYTES = 64


@attrs.frozen
class Sniffed:
    """A part under its true type.

    Attributes:
        side: An image's longer side in pixels, or 0 if that is not known.
        is_doubtful: The bytes are not of the type that they claim, nor of another that we trust.
    """

    part: ImagePart | FilePart
    side: int = 0
    is_doubtful: bool = False

    @property
    def size(self) -> int:
        """Its length in base64, which is what providers count."""
        return (len(self.part.data) + 2) // 3 * 4


def sniff(part: ImagePart | FilePart) -> Sniffed:
    if not (is_image(part) or part.media_type in (PDF, "application/octet-stream")):
        return Sniffed(part)
    found = _type_of(part.data)
    if found is None:
        return Sniffed(part, is_doubtful=part.media_type in _TRUSTED)
    if found != part.media_type:
        name = part.name if isinstance(part, FilePart) else None
        part = FilePart(part.data, PDF, name=name) if found == PDF else ImagePart(part.data, found)
    if found == PDF:
        return Sniffed(part)
    side = _longer_side(part.data)
    return Sniffed(part, side, is_doubtful=not side)


def _type_of(data: bytes) -> str | None:
    import puremagic  # most programs send no media

    try:
        matches = puremagic.magic_string(data[:_HEAD_BYTES])
    except (puremagic.PureError, ValueError):
        return None
    # Only the best match counts: a WAV file, say, begins as a WebP image does.
    return matches[0].mime_type if matches and matches[0].mime_type in _TRUSTED else None


def _longer_side(data: bytes) -> int:
    import imagesize

    return int(max(0, *imagesize.get(io.BytesIO(data))))  # it gives -1 for what it cannot read
