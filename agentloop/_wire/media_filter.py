"""A history with a note in place of each image or file that a provider would refuse.

A refusal seldom says which part it means. The first request that gets through ends the search, so
the guesses at the provider's rules that leave out least come first. The wordings are from users'
reports, such as anthropics/claude-code#14887, nexu-io/nexu#733 and ollama/ollama#17301.
"""

import io
import re
from collections.abc import Iterator
from typing import Any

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
from .media import is_image, once_per_part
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
    retyped, side, is_doubtful = _inspect(part)
    return Sniffed(retyped or part, side, is_doubtful)


@once_per_part
def _inspect(part: ImagePart | FilePart) -> tuple[ImagePart | FilePart | None, int, bool]:
    if not (is_image(part) or part.media_type in (PDF, "application/octet-stream")):
        return None, 0, False
    found, retyped = _type_of(part.data), None
    if found is None:
        return None, 0, part.media_type in _TRUSTED
    if found != part.media_type:
        name = part.name if isinstance(part, FilePart) else None
        retyped = (
            FilePart(part.data, PDF, name=name) if found == PDF else ImagePart(part.data, found)
        )
    if found == PDF:
        return retyped, 0, False
    import imagesize

    side = int(max(0, *imagesize.get(io.BytesIO(part.data))))  # -1 for what it cannot read
    return retyped, side, not side


def _type_of(data: bytes) -> str | None:
    import puremagic  # most programs send no media

    try:
        matches = puremagic.magic_string(data[:_HEAD_BYTES])
    except (puremagic.PureError, ValueError):
        return None
    # Only the best match counts: a WAV file, say, begins as a WebP image does.
    return matches[0].mime_type if matches and matches[0].mime_type in _TRUSTED else None


PartIndex = tuple[int, int]  # of a message in the history, and of a part in that message


@attrs.frozen
class Attachments:
    """A history, and its images and files that do not travel as text, newest first.

    Attributes:
        asked_about: The index of a prompt that awaits its first reply. Its parts are always sent,
            since an answer that ignored them would pass for a good one.
    """

    messages: tuple[Message, ...]
    found: dict[PartIndex, Sniffed]
    asked_about: int | None

    def left_out(self, rules: MediaRules) -> dict[PartIndex, str]:
        """Why each part that breaks `rules` cannot go. Where there are too many, the oldest do."""
        reasons = {}
        images = parts = total = widest = 0
        for place, item in self.found.items():
            is_picture = is_image(item.part)
            if place[0] != self.asked_about:
                reason = _fault_of(item, rules)
                is_crowded = images >= rules.crowd and (
                    max(widest, item.side) > rules.max_side_in_crowd
                )
                if not reason and is_picture and (images >= rules.max_images or is_crowded):
                    reason = "this model takes no more images in one request"
                is_full = not is_picture and parts - images >= rules.max_documents
                if not reason and (is_full or parts >= rules.max_parts):
                    reason = "this model takes no more files in one request"
                if not reason and total + item.size > rules.max_total_bytes:
                    reason = "the request would be too large"
                if reason:
                    reasons[place] = reason
                    continue
            parts += 1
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

    def to_send(self, left_out: dict[PartIndex, str]) -> tuple[Message, ...]:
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

    def event(self, place: PartIndex, reason: str) -> MediaLeftOut:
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


_MAX_TRIED_ALONE = 8
_LEAST_STATED = {"max_side": 500, "max_image_bytes": 10**5, "max_total_bytes": 10**5}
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
TOO_MANY = (
    r"too (many|much)|at most \d|(up to|number of) .{0,8}(image|document)|\d (image|document)s"
)
TOO_WIDE = r"pixel|dimension|resolution|\dpx"
TOO_HEAVY = r"too.(large|big)|bytes|\d ?[mk]i?b\b|size"


def complaint_in(error: ModelError, attachments: Attachments) -> str | None:
    """What the provider said, if it was refusing an image or a file."""
    details = error.details
    said = f"{details.get('provider_message', '')} {details.get('provider_code', '')}".lower()
    if error.status == 413 and error.kind == "context_overflow":
        texts = (message.text for message in attachments.messages)
        is_mostly_media = sum(x.size for x in attachments.found.values()) > sum(map(len, texts))
        # A limit on tokens is for trimming to meet.
        return f"request too large {said}" if is_mostly_media and "token" not in said else None
    if re.search(ABOUT_SOMETHING_ELSE, said):
        return None
    if error.kind == "bad_request":
        pattern = f"{ABOUT_MEDIA}|{NO_VISION}"
    elif error.kind == "not_found" or (error.kind == "server" and error.status in (None, 500)):
        # OpenRouter's 404 and local servers' 500. Narrow, since a passing fault may name an image.
        pattern = f"{NO_VISION}|{UNDECODABLE}"
    else:
        return None
    return said if re.search(pattern, said) else None


def guesses(
    said: str, rules: MediaRules, likely: MediaRules, attachments: Attachments
) -> Iterator[MediaRules]:
    """Rules stricter than `rules`, under which a request that drew `said` might get through."""
    if re.search(NO_VISION, said):
        yield attrs.evolve(rules, max_images=0)
    if re.search(TOO_MANY, said) and "document" in said:
        gone = attachments.left_out(rules)
        held = [item.part for place, item in attachments.found.items() if place not in gone]
        if "image" in said:  # Claude counts both kinds, as in "27 + 3 > 20"
            yield from _lowered(rules, "max_parts", len(held), said.rpartition(">")[2])
        else:  # Bedrock counts documents alone
            yield from _lowered(rules, "max_documents", sum(not is_image(x) for x in held), said)
    limits = ("max_images", "max_image_bytes", "max_total_bytes", "max_side", "crowd")
    tighter = {
        name: min(getattr(rules, name), getattr(likely, name))
        for name in (*limits, "max_side_in_crowd")
    }
    is_about_amount = re.search(f"{TOO_MANY}|{TOO_WIDE}|{TOO_HEAVY}", said)
    rules = attrs.evolve(rules, **tighter)
    if not is_about_amount:
        rules = attrs.evolve(rules, image_types=likely.image_types, must_be_recognised=True)
    yield rules

    gone = attachments.left_out(rules)
    sent = {place: item for place, item in attachments.found.items() if place not in gone}
    images = [item for item in sent.values() if is_image(item.part)]
    if re.search(TOO_MANY, said):
        yield from _lowered(rules, "max_images", len(images), said)
    elif re.search(TOO_WIDE, said):
        yield from _lowered(rules, "max_side", max([0, *(x.side for x in images)]), said)
    elif re.search(r"(request|payload|body).{0,20}(too.large|size)", said):
        yield from _lowered(rules, "max_total_bytes", sum(x.size for x in sent.values()), said)
    elif re.search(TOO_HEAVY, said):
        yield from _lowered(rules, "max_image_bytes", max([0, *(x.size for x in images)]), said)

    parts = [item.part for place, item in sent.items() if place[0] != attachments.asked_about]
    # A type that the error names is the likelier culprit. Otherwise the newest part is.
    parts.sort(key=lambda part: not any(word in said for word in part.media_type.split("/")))
    types = list(dict.fromkeys(part.media_type for part in parts))[:_MAX_TRIED_ALONE]
    for group in (
        *([part] for part in parts[:_MAX_TRIED_ALONE]),
        parts[_MAX_TRIED_ALONE:],
        parts[1:],
        *([part for part in parts if part.media_type == each] for each in types),
        parts,
    ):
        yield attrs.evolve(rules, refused=rules.refused.union(group))


def _lowered(rules: MediaRules, limit: str, refused: int, said: str) -> Iterator[MediaRules]:
    """With the limit that the error seems to state, then ever less of the refused amount."""
    numbers = map(int, re.findall(r"(?<![\w.\[])\d{1,12}(?!\d)", said.replace(",", "")))
    stated = [number for number in numbers if _LEAST_STATED.get(limit, 1) <= number < refused]
    amounts: list[Any] = [max(stated)] if stated else []
    if refused:
        amounts += [refused - 1, *filter(None, (refused >> halvings for halvings in range(1, 6)))]
    return (attrs.evolve(rules, **{limit: amount}) for amount in amounts)
