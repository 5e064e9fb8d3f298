"""Getting a request through although its history holds images or files that are refused."""

from collections.abc import Awaitable, Callable, Iterator

import trio

from .._values.errors import ModelError
from .._values.log import logger
from .._wire.format import WireFormat
from .._wire.history_cache import MediaMemory
from .._wire.media import CHAT_AUDIO, base64_json, data_url_json
from .._wire.media_filter import Attachments, PartIndex, complaint_in, describe, guesses
from .._wire.media_rules import MediaRules
from .._wire.request import Request
from ._protocol import Reply

_MAX_REQUESTS = 32
_BYTES_AT_ONCE = 2**20


async def send_what_it_takes(
    send: Callable[[Request], Awaitable[None]],
    request: Request,
    reply: Reply,
    attachments: Attachments,
    memory: MediaMemory,
    *,
    wire_format: WireFormat,
    vendor: str,
    model: object,
) -> None:
    """Call `send`, and again with less media while that is what the provider refuses.

    `model` is the key under which the turn remembers what worked.
    """
    by_vendor = wire_format.media_by_vendor
    foreseen = by_vendor.get(vendor, by_vendor[""])
    attachments.require_carried(foreseen)
    rules = memory.learned.get(model, foreseen)
    tried: list[set[PartIndex]] = []
    complaints: set[str] = set()
    untried: Iterator[MediaRules] = iter(())
    while True:
        left_out = attachments.left_out(rules)
        tried.append(set(left_out))
        await _encode_ahead(attachments, left_out, foreseen)
        try:
            await send(request.replace(messages=attachments.to_send(left_out)))
            break
        except ModelError as error:
            if reply.size or (said := complaint_in(error, attachments)) is None:
                raise
            # A new complaint, but for its positions and ids, means that this guess mended one
            # fault and another is left.
            if (kind := " ".join(filter(str.isalpha, said.split()))) not in complaints:
                complaints.add(kind)
                untried = guesses(said, rules, wire_format.likely_media, attachments)
            guess = next((x for x in untried if set(attachments.left_out(x)) not in tried), None)
            if guess is None or len(tried) >= _MAX_REQUESTS:
                if any(index == attachments.asked_about for index, _ in attachments.found):
                    error.next_action += (
                        " If the prompt's image or file is the cause, convert or shrink it,"
                        " or go on with a new prompt."
                    )
                raise
            rules = guess
    memory.learned[model] = rules
    await _report(left_out, attachments, memory, reply)


async def _encode_ahead(
    attachments: Attachments, left_out: dict[PartIndex, str], rules: MediaRules
) -> None:
    """Encoding them all in one go, with the request, would hold up other tasks."""
    size = 0
    for place, item in attachments.found.items():
        if place not in left_out:
            is_url = rules.as_data_urls and item.part.media_type not in CHAT_AUDIO
            (data_url_json if is_url else base64_json)(item.part)
            if (size := size + item.size) > _BYTES_AT_ONCE:
                size = 0
                await trio.lowlevel.checkpoint()


async def _report(
    left_out: dict[PartIndex, str], attachments: Attachments, memory: MediaMemory, reply: Reply
) -> None:
    for place, reason in reversed(left_out.items()):
        event = attachments.event(place, reason)
        # Not by place, which changes when a hook trims the history.
        key = event.call_id, place[1], attachments.found[place].part
        if key not in memory.reported:
            memory.reported[key] = None
            logger.warning("%s.", describe(event))
            reply.unsent.append(event)
    await reply.send_unsent()
