"""A history with a note in place of each image or file that a provider would refuse."""

import io

import attrs

from .._values.errors import ModelError
from .._values.events import MediaLeftOut
from .._values.messages import (
    AssistantMessage,
    Content,
    FilePart,
    ImagePart,
    Message,
    TextPart,
    ToolResultMessage,
)
from .media import is_image
from .media_rules import PDF, WEB_IMAGES, MediaRules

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


Place = tuple[int, int]  # of a message in the history, and of a part in that message


@attrs.frozen
class Attachments:
    """A history, and its images and files that do not travel as text, newest first.

    Attributes:
        asked_about: The index of a prompt that awaits its first reply. Its parts are always sent,
            since an answer that ignored them would pass for a good one.
    """

    messages: tuple[Message, ...]
    found: dict[Place, Sniffed]
    asked_about: int | None

    def left_out(self, rules: MediaRules) -> dict[Place, str]:
        """Why each part that breaks `rules` cannot go. Where there are too many, the oldest do."""
        reasons = {}
        images = total = widest = 0
        for place, item in self.found.items():
            is_picture = is_image(item.part)
            if place[0] != self.asked_about:
                reason = _fault_of(item, rules)
                is_crowded = images >= rules.crowd and (
                    max(widest, item.side) > rules.max_side_in_crowd
                )
                if not reason and is_picture and (images >= rules.max_images or is_crowded):
                    reason = "this model takes no more images in one request"
                if not reason and total + item.size > rules.max_total_bytes:
                    reason = "the request would be too large"
                if reason:
                    reasons[place] = reason
                    continue
            images, total, widest = images + is_picture, total + item.size, max(widest, item.side)
        return reasons

    def require_carried(self, rules: MediaRules) -> None:
        for (index, _), item in self.found.items():
            media_type = item.part.media_type
            if index == self.asked_about and not media_type.startswith(rules.carried):
                raise ModelError(
                    f"This model's API cannot carry {media_type!r}, which the prompt holds.",
                    kind="bad_request",
                    details={"media_type": media_type},
                    next_action=f"Convert it to {rules.wanted}, "
                    "use a model that takes it, or go on with a new prompt.",
                )

    def to_send(self, left_out: dict[Place, str]) -> tuple[Message, ...]:
        messages = list(self.messages)
        for place, item in self.found.items():
            index, position = place
            message = messages[index]
            assert not isinstance(message, AssistantMessage)
            part: Content = item.part
            if place in left_out:
                part = TextPart(f"[{describe(self.event(place, left_out[place]))}]")
            if part is not message.content[position]:
                parts = (*message.content[:position], part, *message.content[position + 1 :])
                messages[index] = attrs.evolve(message, content=parts)
        return tuple(messages)

    def event(self, place: Place, reason: str) -> MediaLeftOut:
        message, part = self.messages[place[0]], self.found[place].part
        return MediaLeftOut(
            media_type=part.media_type,
            reason=reason,
            name=part.name if isinstance(part, FilePart) else None,
            call_id=message.call_id if isinstance(message, ToolResultMessage) else None,
        )


def describe(event: MediaLeftOut) -> str:
    name = f" {event.name!r}" if event.name else ""
    return f"{event.media_type}{name} left out: {event.reason}"


def _fault_of(item: Sniffed, rules: MediaRules) -> str | None:
    part = item.part
    is_picture = is_image(part)
    if not part.media_type.startswith(rules.carried) or (
        is_picture and not (rules.max_images and part.media_type.startswith(rules.image_types))
    ):
        return "this model cannot read it"
    if item.is_doubtful and rules.must_be_recognised:
        return "it is damaged, or not of that type"
    if item.side > rules.max_side:
        return f"a side of {item.side} pixels is too long for this model"
    if is_picture and item.size > rules.max_image_bytes:
        return f"{len(part.data):,} bytes is too large for this model"
    return "the provider refused a request that held it" if part in rules.refused else None
