"""From a provider's refusal to guesses at its rules.

An error seldom says which part it means. The first request that gets through ends the search, so
the guesses that leave out least come first.
"""

import re
from collections.abc import Iterator

import attrs

from .._values.errors import ModelError
from . import media_rules as wording
from .media import is_image
from .media_filter import Attachments
from .media_rules import MediaRules

_MAX_TRIED_ALONE = 8


def complaint_in(error: ModelError, attachments: Attachments) -> str | None:
    """What the provider said, if it was refusing an image or a file."""
    details = error.details
    said = f"{details.get('provider_message', '')} {details.get('provider_code', '')}".lower()
    if error.status == 413 and error.kind == "context_overflow":
        texts = (message.text for message in attachments.messages)
        is_mostly_media = sum(x.size for x in attachments.found.values()) > sum(map(len, texts))
        # A limit on tokens is for trimming to meet.
        return f"request too large {said}" if is_mostly_media and "token" not in said else None
    if re.search(wording.ABOUT_SOMETHING_ELSE, said):
        return None
    if error.kind == "bad_request":
        pattern = f"{wording.ABOUT_MEDIA}|{wording.NO_VISION}"
    elif error.kind == "not_found" or (error.kind == "server" and error.status in (None, 500)):
        # OpenRouter's 404 and local servers' 500. Narrow, since a passing fault may name an image.
        pattern = f"{wording.NO_VISION}|{wording.UNDECODABLE}"
    else:
        return None
    return said if re.search(pattern, said) else None


def guesses(
    said: str, rules: MediaRules, likely: MediaRules, attachments: Attachments
) -> Iterator[MediaRules]:
    """Rules stricter than `rules`, under which a request that drew `said` might get through."""
    if re.search(wording.NO_VISION, said):
        yield attrs.evolve(rules, max_images=0)
    limits = ("max_images", "max_image_bytes", "max_total_bytes", "max_side", "crowd")
    tighter = {
        name: min(getattr(rules, name), getattr(likely, name))
        for name in (*limits, "max_side_in_crowd")
    }
    is_about_amount = re.search(f"{wording.TOO_MANY}|{wording.TOO_WIDE}|{wording.TOO_HEAVY}", said)
    rules = attrs.evolve(rules, **tighter)
    if not is_about_amount:
        rules = attrs.evolve(rules, image_types=likely.image_types, must_be_recognised=True)
    yield rules

    gone = attachments.left_out(rules)
    sent = {place: item for place, item in attachments.found.items() if place not in gone}
    images = [item for item in sent.values() if is_image(item.part)]
    if re.search(wording.TOO_MANY, said):
        for limit in _lower_limits(said, len(images), least_stated=1):
            yield attrs.evolve(rules, max_images=limit)
    elif re.search(wording.TOO_WIDE, said):
        for limit in _lower_limits(said, max([0, *(x.side for x in images)]), least_stated=500):
            yield attrs.evolve(rules, max_side=limit)
    elif re.search(r"(request|payload|body).{0,20}(too.large|size)", said):
        for limit in _lower_limits(said, sum(x.size for x in sent.values()), least_stated=10**5):
            yield attrs.evolve(rules, max_total_bytes=limit)
    elif re.search(wording.TOO_HEAVY, said):
        for limit in _lower_limits(said, max([0, *(x.size for x in images)]), least_stated=10**5):
            yield attrs.evolve(rules, max_image_bytes=limit)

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


def _lower_limits(said: str, refused: int, *, least_stated: int) -> Iterator[int]:
    """The limit that the error seems to state, then ever smaller parts of the refused amount."""
    numbers = map(int, re.findall(r"(?<![\w.\[])\d{1,12}(?!\d)", said.replace(",", "")))
    if stated := [number for number in numbers if least_stated <= number < refused]:
        yield max(stated)
    if refused:
        yield refused - 1
        yield from (refused >> halvings for halvings in range(1, 6) if refused >> halvings)
