"""Whatever a server sends, and however it is split, reading it is bounded and typed."""

import contextlib
import itertools
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentloop import PayloadTooLargeError, UserMessage, dump_messages, load_messages
from agentloop._wire import failures
from agentloop._wire.sse import SSEParser
from tests.wire.harness import DONE, FORMATS, chunk, cut_at, load_rows, read, sse

quick = settings(derandomize=True, deadline=None, max_examples=200, database=None)

FRAGMENTS = [
    *(b"data: ", b"data:", b"data: x\n\n", b"event: a", b":", b" ", b"\r", b"\n", b"\r\n", b"\n\n"),
    *(b"x", b"{}", b"\x0b\x0c", b"\xff", "\u2028".encode()),
]
FIELDS = "type text thinking summary signature data index id name message code error".split()  # noqa: SIM905
JSON_VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 1.5, 10**400, "", "x", "{", "\ud83d", "text", "thinking"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(FIELDS), inner, max_size=3)
    ),
    max_leaves=4,
)
EVERY_CHAT_FIELD = sse(
    chunk(reasoning="a", reasoning_details=[{"type": "reasoning.text", "text": "a", "index": 0}]),
    chunk(content=[{"type": "thinking", "thinking": [{"type": "text", "text": "b"}]}]),
    chunk(refusal="", function_call={"name": "f", "arguments": "{}"}, extra_content={"a": 1}),
    {**chunk("stop"), "x_groq": {"usage": {"prompt_tokens": 1}}, "error": None},
)
STREAMS = [(row["format"], row["body"]) for row in load_rows("quirks") if b"data:" in row["body"]]


def parse(pieces, max_bytes):
    seen = []
    parser = SSEParser(seen.append, seen.append, max_bytes=max_bytes)
    try:
        for piece in pieces:
            parser.feed(piece)
        parser.finish()
    except PayloadTooLargeError:
        seen.append("too large")
    return seen


@quick
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=30), st.data(), st.sampled_from([8, 12, 999]))
def test_events_do_not_depend_on_the_split(fragments, data, max_bytes):
    """Any split gives the same events, and passes the cap at the same event."""
    body = b"".join(fragments)
    whole = parse([body], max_bytes)
    assert parse(fragments, max_bytes) == whole
    points = data.draw(st.lists(st.integers(0, len(body))))
    assert parse(cut_at(body, points), max_bytes) == whole


def test_framing():
    """CR, LF and CRLF end lines and nothing else does; data lines join; the last event counts."""
    body = "data: a\r\rdata:b\r\ndata:  c\r\n\r\n: no\nid: 1\n\ndata: d\u2028\x0ce".encode()
    assert parse([body], 99) == [b"a", b"b\n c", "d\u2028\x0ce".encode()]


def assert_reply_or_model_error(body, format):
    reply, error = read([body], format=format)  # lets any other exception through
    if error is None:
        history = (UserMessage("go"), reply.to_message())
        assert load_messages(dump_messages(history)) == history
    else:
        assert str(error).isprintable()


@quick
@given(
    st.sampled_from(sorted(FORMATS)),
    st.lists(st.sampled_from([*FRAGMENTS, DONE, b"[", b"error:"]) | st.binary(max_size=8)),
)
def test_any_bytes_give_a_reply_or_a_model_error(format, fragments):
    """Noise never raises anything else, in a reply or in an error body."""
    body = b"".join(fragments)
    assert_reply_or_model_error(body, format)
    headers = dict.fromkeys(("retry-after", "retry-after-ms", "date"), body.decode("latin-1"))
    assert str(failures.from_response(500, headers, body)).isprintable()


def slots(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


@settings(quick, max_examples=400)
@given(st.sampled_from(STREAMS) | st.just(("chat", EVERY_CHAT_FIELD)), JSON_VALUES, st.data())
def test_any_shape_gives_a_reply_or_a_model_error(stream, value, data):
    """Any one value of a good stream may be replaced with any other."""
    format, body = stream
    events = [json.loads(event) for event in parse([body], 2**24) if event.startswith(b"{")]
    places = list(slots(events))
    container, key = places[data.draw(st.integers(0, len(places) - 1))]
    container[key] = value
    assert_reply_or_model_error(sse(*events), format)
    assert str(failures.from_response(400, {}, json.dumps(value).encode())).isprintable()


@pytest.mark.parametrize("lead", [b"", b"data: ", b'data: {"error": '])
def test_deep_nesting_is_a_protocol_error(lead):
    """JSON nested past the recursion limit is malformed, not a crash."""
    _, error = read([lead + b"[" * 30_000 + b"]" * 30_000 + b"}\n\n"])
    assert error.kind == "protocol"


@pytest.mark.parametrize(
    ("lead", "piece"),
    [
        (b"data: ", b"x" * 4096),
        (b": ", b"x" * 4096),
        (b"data: ", b"x" * 2**23),
        (b"", b"data: %s\n" % (b"x" * 500)),
        (b'{"a": "', b"x" * 4096),
        (b"", sse(chunk(reasoning_details=[{"data": "x" * 4096}]))),
    ],
    ids=["line", "comment", "one read", "event", "document", "reasoning details"],
)
def test_endless_input_stops_near_the_cap(lead, piece):
    """An endless line, event or body raises, having held little more than the cap."""
    cap = 2**20
    with contextlib.ExitStack() as stack:
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        with pytest.raises(PayloadTooLargeError) as caught:
            read(itertools.chain([lead], itertools.repeat(piece)), max_bytes=cap)
        peak = tracemalloc.get_traced_memory()[1]
    assert caught.value.details["max_bytes"] == cap
    assert peak < 1.5 * cap
