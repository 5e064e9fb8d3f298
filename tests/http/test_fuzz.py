"""Seeded fuzzing of the response parser against h11, and of the SSE parser against its standard."""

import random
import re

import h11
import pytest

from agentloop._http.parsing import ResponseParser
from agentloop._http.values import RemoteProtocolError
from agentloop._wire.sse import SSEParser
from tests.http.peers import comparable
from tests.http.test_framing import BROKEN, WHOLE

SEEDS = [data for data in (WHOLE | BROKEN).values() if len(data) < 999]
NOISE = [
    b"",
    b"\r",
    b"\n",
    b"\r\n",
    b" ",
    b"\t",
    b"\0",
    b"\xff",
    b":",
    b";",
    b",",
    b"0",
    b"1",
    b"f",
]


def in_pieces(data, rng):
    points = sorted(rng.choices(range(len(data) + 1), k=rng.choice([0, 1, 5, 40])))
    return [data[a:b] for a, b in zip([0, *points], [*points, len(data)], strict=True) if a < b]


def mutant(rng):
    data = bytearray(rng.choice(SEEDS))
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(data))
        data[at : at + rng.randint(0, 2)] = rng.choice(NOISE)
    return bytes(data)


def ours(pieces):
    """The status, headers and body, or None for a refusal."""
    parser, pieces = ResponseParser(), iter(pieces)
    try:
        while not parser.status:
            rest = parser.feed_head(next(pieces, b""))
        body = parser.feed_body(rest) if rest else b""
        while not parser.is_complete:
            parser.raise_if_corrupt()
            body += parser.feed_body(next(pieces, b""))
    except RemoteProtocolError:
        return None
    return parser.status, comparable(parser.headers), body


def h11s(data):
    reader, body = h11.Connection(h11.CLIENT), b""
    reader.send(h11.Request(method="POST", target="/", headers=[("host", "a")]))
    reader.receive_data(data)
    reader.receive_data(b"")
    try:
        while not isinstance(event := reader.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Response):
                response = event
            elif isinstance(event, h11.Data):
                body += event.data
    except h11.RemoteProtocolError:
        return None
    return response.status_code, response.headers.raw_items(), body


@pytest.mark.parametrize("seed", range(2))
def test_damaged_response_is_read_as_h11_reads_it(seed):
    """However it is split. We alone may refuse an odd chunk extension or trailer."""
    rng, agreed = random.Random(seed), 0
    for _ in range(1000):
        data = mutant(rng)
        found, expected = ours([data]), h11s(data)
        assert ours(in_pieces(data, rng)) == found, data
        if found != expected:
            assert found is None, data
            assert (b"Transfer-Encoding", b"chunked") in expected[1], data
        agreed += found is not None and found == expected
    assert agreed > 100  # or nearly all were refused, and little was compared


def standard_events(stream):
    """The data of each event, by the HTML standard, less the empty ones."""
    events, lines = [], []
    for line in re.split(rb"\r\n|\r|\n", stream):
        name, _, value = line.partition(b":")
        if name == b"data":
            lines.append(value.removeprefix(b" "))
        elif not line:
            events.append(b"\n".join(lines).lstrip(b"\n"))  # which mean nothing before JSON
            lines = []
    return [event for event in events if event]


@pytest.mark.parametrize("seed", range(2))
def test_events_are_the_standards(seed):
    """In long streams, so that both the short and the general path are taken."""
    rng = random.Random(seed)
    fields = [b"data: ", b"data: ", b"data: ", b"data:", b"event: ", b": ", b"id: ", b"dat"]
    values = [b"", b"{}", b' {"a": "data: b"}', b"\xff\x0b\x0c\x85", "\u2028".encode(), b"x" * 20]
    for _ in range(300):
        ends = rng.choice([[b"\n"], [b"\r\n"], [b"\r"], [b"\n", b"\r\n", b"\r"]])
        events = [
            b"".join(
                rng.choice(fields) + rng.choice(values) + rng.choice(ends)
                for _ in range(rng.choice([1, 1, 2, 3]))
            )
            + rng.choice(ends)
            for _ in range(20)
        ]
        stream = b"".join(events)
        for pieces in events, in_pieces(stream, rng):
            seen = []
            parser = SSEParser(seen.append, pytest.fail, max_bytes=2**20)
            for piece in pieces:
                parser.feed(piece)
            parser.finish()
            assert seen == standard_events(stream), pieces
