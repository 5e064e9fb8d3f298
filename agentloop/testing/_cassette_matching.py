"""What a cassette compares of a request, and how one differs from those that it recorded."""

import collections
import difflib
import hashlib
import itertools
import json
import os
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from .._values.json import dumps
from .._values.messages import Message
from .._values.notices import is_notice
from .._values.serial import dump_messages
from .._wire.request import Request

# No model is sent these, and some are new in every run.
_BOOKKEEPING = ("idempotency_key", "approval", "subagent_history", "client_id", "source")
_ABOUT_A_REPLY = ("model", "origin", "finish_reason", "hosted_calls")
_MAX_SHOWN = 6
_EXCERPT = 200


def plain_message(message: Message) -> dict[str, Any]:
    plain: dict[str, Any] = json.loads(dump_messages([message]))["messages"][0]
    for fields in (plain, *plain["content"]):
        for name in _BOOKKEEPING:
            fields.pop(name, None)
    if is_notice(message):
        plain["source"] = "notice"
    for part, fields in zip(message.content, plain["content"], strict=True):
        if data := getattr(part, "data", None):
            fields["data"] = f"{len(data)} bytes, sha256 {hashlib.sha256(data).hexdigest()}"
    return plain


def plain_request(request: Request) -> dict[str, Any]:
    messages = [
        {name: value for name, value in plain.items() if name not in _ABOUT_A_REPLY}
        for plain in map(plain_message, request.messages)
    ]
    for message in messages:
        for part in message["content"]:
            part.pop("citations", None)  # no model is sent these
    fields = {
        "instructions": request.instructions,
        "tools": {
            tool.name: {"description": tool.description, "schema": tool.schema}
            for tool in request.tools
        },
        "web_search": request.web_search,
        "tool_choice": request.tool_choice,
        "output_schema": request.output_schema,
        "messages": messages,
    }
    return {name: value for name, value in json.loads(dumps(fields)).items() if value}


def digest_of(request: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()


def notices_in(request: dict[str, Any]) -> collections.Counter[str]:
    return collections.Counter(digest_of(x) for x in request.get("messages", ()) if "source" in x)


def has_calls(message: dict[str, Any]) -> bool:
    return any(part.get("type") == "tool_call" for part in message.get("content", ()))


def course_of(request: dict[str, Any]) -> str:
    """A digest without the notices, or the replies that only waited for one."""
    kept: list[dict[str, Any]] = []
    for message in request.get("messages", ()):
        if "source" not in message:
            kept.append(message)
        elif kept and kept[-1].get("type") == "assistant" and not has_calls(kept[-1]):
            kept.pop()
    return digest_of({**request, "messages": kept})


def mark_of(deps: object) -> str | None:
    """A digest of the plain data in `deps`, too short to give away a secret among it."""

    def plain(value: object) -> object:
        fields = getattr(value, "__dict__", {})
        return {name: x for name, x in fields.items() if isinstance(x, str | int)}

    try:
        data = msgspec.json.encode(deps, enc_hook=plain, order="deterministic")
    except (TypeError, ValueError, RecursionError):
        return None
    return hashlib.sha256(data).hexdigest()[:6]


def compare_with_nearest(request: dict[str, Any], recorded: Iterable[dict[str, Any]]) -> str:
    def distance(differences: list[tuple[str, str, str]]) -> float:
        pairs = (difflib.SequenceMatcher(None, old, new) for _, old, new in differences)
        return sum(2 - pair.quick_ratio() for pair in pairs)

    nearest = min((list(_differences(each, request, "")) for each in recorded), key=distance)
    lines = [
        f"  {place.lstrip('.')}\n    recorded: {old}\n    now:      {new}\n"
        for place, old, new in nearest[:_MAX_SHOWN]
    ]
    if not nearest:
        return "  a key, which the file does not hold\n"
    more = len(nearest) - _MAX_SHOWN
    return "".join(lines) + (f"  and {more} more\n" if more > 0 else "")


def _differences(old: Any, new: Any, place: str) -> Iterator[tuple[str, str, str]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(old.get(name, ...), new.get(name, ...), f"{place}.{name}")
    elif isinstance(old, list) and isinstance(new, list):
        for index, (one, other) in enumerate(itertools.zip_longest(old, new, fillvalue=...)):
            yield from _differences(one, other, f"{place}[{index}]")
    elif old != new or type(old) is not type(new):
        texts = ["nothing" if x is ... else json.dumps(x, ensure_ascii=False) for x in (old, new)]
        if len({unicodedata.normalize("NFKC", text) for text in texts}) == 1:
            texts = [json.dumps(old), json.dumps(new)]  # they look alike, so show their escapes
        start = max(0, len(os.path.commonprefix(texts)) - _EXCERPT // 2)  # noqa: RUF071
        yield place, _excerpt(texts[0], start), _excerpt(texts[1], start)


def _excerpt(text: str, start: int) -> str:
    end = start + _EXCERPT
    return ("..." if start else "") + text[start:end] + ("..." if text[end:] else "")
