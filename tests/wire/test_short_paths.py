"""The short paths for plain events and plain text give what the general ones do."""

import contextlib

import attrs
import pytest

from agentloop import PayloadTooLargeError
from agentloop._wire.chat import decode
from agentloop._wire.sse import SSEParser
from tests.wire.harness import DONE, cases, chunk, random_pieces, read, single_bytes, sse

NAMED = {"id": "r", "model": "m"}  # the parser's short paths open once the reply is named
OPENING = sse(NAMED | chunk(content="a"), chunk(content="b"))
ENDING = sse(chunk(content="y"), chunk(content="z"), chunk("stop")) + DONE
CALL = {"index": 0, "id": "c", "function": {"name": "f", "arguments": "{}"}}
USAGE = {"prompt_tokens": 3, "completion_tokens": 4}
X = {"delta": {"content": "x"}}
INTRUDERS = [
    sse(chunk(content="")),
    sse(chunk(content=None)),
    sse(chunk(content=["x"])),
    sse(chunk(content=1)),
    sse(chunk(content="\ud83d"), chunk(content=""), chunk(content="\ude00")),
    sse(chunk(content="x", reasoning_content="r")),
    sse(chunk(content="x", refusal="no")),
    sse(chunk(content="x", tool_calls=[CALL])),
    sse(chunk(content="x", tool_calls=[])) * 9,
    sse(chunk("length", content="x")),
    sse({"choices": [X], "usage": USAGE}),
    sse({"choices": [X], "error": "boom"}),
    sse({"choices": [X | {"usage": USAGE}]}),
    sse({"choices": [X, X]}),
    DONE,
    b'data: {"choices":[{"delta":{"content":"\xff"}}]}\n\n',
    b'data: {"choices":[{"delta":\ndata: {"content":"x"}}]}\n\n',
    b"event: error\n" + sse(chunk(content="x")),
    b"event: error\nevent: message\n" + sse(chunk(content="x")),
    sse(chunk(content="x"))[:-1] + b"event: error\n\n",
    b"data: \n\n: ping\n\nevent: ping\n\n",
    sse(chunk(content="x")).replace(b"\n", b"\r"),
    sse(chunk(content="x" * 90)) * 9,
    sse(chunk(content="x" * 900)),
]


@contextlib.contextmanager
def without_short_paths():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decode, "_MAX_MISSES", 0)
        always_zero = property(lambda _: 0, lambda *_: None)
        patch.setattr(SSEParser, "_max_shortcut", always_zero, raising=False)
        yield


def outcome(pieces, **options):
    try:
        reply, error = read(pieces, **options)
    except PayloadTooLargeError:
        return "too large"
    events = [
        (type(event), *[getattr(event, name, None) for name in ("text", "call_id", "name")])
        for event in reply.unsent
    ]
    return events, str(error), reply.usage, reply.size, attrs.asdict(reply.to_message())


def assert_same_both_ways(body, *more_splits, **options):
    with without_short_paths():
        expected = outcome([body], **options)
    by_event = [piece + b"\n\n" for piece in body.split(b"\n\n")]
    by_event[-1] = by_event[-1][:-2]
    for pieces in [body], by_event, *(random_pieces(body, n) for n in range(3)), *more_splits:
        assert outcome(pieces, **options) == expected


@pytest.mark.parametrize("row", cases("quirks", "recorded"))
def test_stored_traffic(row):
    """Every quirk and recording gives the same deltas, message, usage and error both ways."""
    assert_same_both_ways(row["body"], format=row["format"])


@pytest.mark.parametrize("max_bytes", [600, 2**20])
@pytest.mark.parametrize("intruder", INTRUDERS, ids=range(len(INTRUDERS)))
def test_anything_amid_plain_text(intruder, max_bytes):
    """What only looks like plain text is read in full, and the cap holds, at any split."""
    body = OPENING + intruder + ENDING
    halves = ([body[:at], body[at:]] for at in range(len(OPENING), len(OPENING + intruder), 7))
    assert_same_both_ways(body, single_bytes(body), *halves, max_bytes=max_bytes)


def fragments(*texts):
    return sse(*[chunk(tool_calls=[{"index": 0, "function": {"arguments": x}}]) for x in texts])


@pytest.mark.parametrize("intruder", INTRUDERS, ids=range(len(INTRUDERS)))
def test_anything_amid_a_calls_arguments(intruder):
    start = sse(NAMED | chunk(tool_calls=[CALL | {"function": {"name": "f"}}]))
    other = sse(chunk(tool_calls=[CALL | {"id": "d"}]))
    body = start + fragments(*'{"a":"b') + intruder + fragments(*'cdefg"}') + other
    assert_same_both_ways(body + sse(chunk("tool_calls")) + DONE)


def test_plain_text_takes_the_short_path(monkeypatch):
    """Of a plain reply, only the first and the last chunk are parsed in full."""
    parsed = []
    parse = decode.parse_chunk
    monkeypatch.setattr(decode, "parse_chunk", lambda data: parsed.append(data) or parse(data))
    reply, _ = read([OPENING + ENDING])
    assert (reply.to_message().text, len(parsed)) == ("abyz", 2)
