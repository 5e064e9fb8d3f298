"""The direct transport reads a response as httpcore does."""

import random

import httpx
import pytest

from tests.http.peers import CHUNKED, GOOD, OK, both_stories, linked, on_httpcore, says

SIZED = b"Content-Length: 2\r\n\r\nhi"
CHUNKS = b"1\r\nh\r\n1\r\ni\r\n0\r\n\r\n"
TE = b"Transfer-Encoding: "
WHOLE = {
    "sized": OK + SIZED,
    "empty": OK + b"Content-Length: 0\r\n\r\n",
    "padded length": OK + b"Content-Length: \t002 \r\n\r\nhi",
    "repeated length": OK + b"Content-Length: 2\r\n" + SIZED,
    "listed length": OK + b"Content-Length: 2, 2\r\n\r\nhi",
    "chunks": CHUNKED + CHUNKS,
    "upper-case chunked": OK + TE + b"Chunked\r\n\r\n" + CHUNKS,
    "chunk sizes": CHUNKED + b"00A\r\n0123456789\r\n1  \r\nx\r\n000\r\n\r\n",
    "chunk extensions": CHUNKED + b'2;a=b;c="d e";f\r\nhi\r\n0;g\r\n\r\n',
    "trailers": CHUNKED + b"2\r\nhi\r\n0\r\nA: b\r\nC: d\r\n\r\n",
    "folded": OK + b"A: b\r\n  c\r\n\td\r\n" + SIZED,
    "folded framing": OK + TE + b"\r\n chunked\r\n\r\n" + CHUNKS,
    "odd values": OK + b"A:\r\nB:b \t\r\nB: \xff\xfe\r\n" + SIZED,
    "control character": OK + b"A: \x01\x7f\r\n" + SIZED,
    "bare line feeds": b"HTTP/1.1 200 OK\nContent-Length: 2\n\nhi",
    "no reason": b"HTTP/1.1 200\r\n" + SIZED,
    "empty reason": b"HTTP/1.1 200 \r\n" + SIZED,
    "odd reason": b"HTTP/1.1 429  Tr\xe8s\tvite: 1\r\n" + SIZED,
    "unknown status": b"HTTP/1.1 999 Denied\r\n" + SIZED,
    "offer to upgrade": OK + b"Upgrade: h2,h2c\r\nConnection: Upgrade\r\n" + SIZED,
    "close": OK + b"Connection: keep-alive, Close\r\n" + SIZED,
    "1.0": b"HTTP/1.0 200 OK\r\n" + SIZED,
    "1.0 keep-alive": b"HTTP/1.0 200 OK\r\nConnection: keep-alive\r\n" + SIZED,
    "1.0 chunks": b"HTTP/1.0 200 OK\r\n" + TE + b"chunked\r\n\r\n" + CHUNKS,
    "100": b"HTTP/1.1 100 Continue\r\n\r\n" + OK + SIZED,
    "102 and 103": b"HTTP/1.1 102 \r\n\r\nHTTP/1.1 103 Hints\r\nLink: a\r\n\r\n" + OK + SIZED,
    "sized 1xx": b"HTTP/1.1 199 \r\nContent-Length: 5\r\n\r\n" + OK + SIZED,
    "204": b"HTTP/1.1 204 No Content\r\n\r\n",
    "sized 204": b"HTTP/1.1 204 No Content\r\nContent-Length: 5\r\n\r\n",
    "chunked 204": b"HTTP/1.1 204 No Content\r\n" + TE + b"chunked\r\n\r\n",
    "sized 304": b"HTTP/1.1 304 Not Modified\r\nContent-Length: 5\r\n\r\n",
}
BROKEN = {
    "not HTTP": b"SSH-2.0-OpenSSH\r\n\r\n",
    "RTSP": b"RTSP/1.0 200 OK\r\n" + SIZED,
    "blank first line": b"\r\n" + OK + SIZED,
    "short status": b"HTTP/1.1 20 OK\r\n" + SIZED,
    "low status": b"HTTP/1.1 099 OK\r\n" + SIZED,
    "101": b"HTTP/1.1 101 Switching\r\nUpgrade: a\r\nConnection: upgrade\r\n\r\n",
    "no colon": OK + b"A\r\n" + SIZED,
    "space in a name": OK + b"A : b\r\n" + SIZED,
    "null": OK + b"A: \0\r\n" + SIZED,
    "two lengths": OK + b"Content-Length: 1\r\n" + SIZED,
    "negative length": OK + b"Content-Length: -2\r\n\r\nhi",
    "gzip and chunked": OK + TE + b"gzip, chunked\r\n\r\n" + CHUNKS,
    "gzip then chunked": OK + TE + b"gzip\r\n" + TE + b"chunked\r\n\r\n" + CHUNKS,
    "bad chunk size": CHUNKED + b"1\r\nh\r\nxyz\r\n",
    "long chunk": CHUNKED + b"1\r\nhi\r\n0\r\n\r\n",
    "chunks with bare line feeds": CHUNKED + b"2\nhi\n0\r\n\r\n",
    "endless header": OK + b"A: " + b"a" * 2**18,
    "endless headers": OK + b"A: b\r\n" * 2**16,
    "endless extension": CHUNKED + b"1;" + b"a" * 2**18,
    "endless trailer": CHUNKED + b"0\r\nA: " + b"a" * 2**18,
}


def split(data, seed):
    points = sorted(random.Random(seed).sample(range(1, len(data)), 4))
    return [data[a:b] for a, b in zip([0, *points], [*points, None], strict=True)]


@pytest.mark.parametrize("name", [*WHOLE, *BROKEN])
async def test_same_response_and_same_reuse(name):
    """Whole or in pieces, it gives the same result, and the connection has the same fate."""
    data = (WHOLE | BROKEN)[name]
    for pieces in [data], split(data, name):
        ours, theirs = await both_stories(says(*pieces))
        assert ours == theirs
        assert (ours[0][-1] is httpx.RemoteProtocolError) == (name in BROKEN)
        assert ours[1][-1] == b"good"


@pytest.mark.parametrize("then", ["close", "half-close", "reset"])
@pytest.mark.parametrize("data", [OK + SIZED, CHUNKED + CHUNKS, OK + b"\r\nhi"])
async def test_same_result_wherever_it_is_cut(data, then, context):
    """A peer that leaves is an error, unless the body is whole or ends with the connection."""
    for end in 0, 9, data.index(b"\r\n\r\n") + 4, len(data) - 1, len(data):
        ours, theirs = await both_stories(says(data[:end], then=then), context=context)
        assert ours == theirs


async def test_large_head_and_body(context):
    """A head just under the cap is read, and so is a body of many reads."""
    data = OK + b"A: %s\r\nContent-Length: 1000000\r\n\r\n" % (b"a" * 100_000) + b"b" * 10**6
    ours, theirs = await both_stories(says(data), context=context)
    assert ours == theirs
    assert (len(ours[0][2]), ours[2]) == (10**6, 1)


@pytest.mark.parametrize("body", [b"", b"{}", bytes(range(256)) * 3000], ids=len)
async def test_same_request(body, context):
    """The server gets the same bytes from both."""
    async with linked(context=context) as link:
        await link.ask(body, headers={"X-Key": "a b"})
        with on_httpcore():
            await link.ask(body, headers={"X-Key": "a b"})
    ours, theirs = link.peers
    assert (ours.head, ours.body) == (theirs.head, body)


async def test_line_break_in_a_header_is_not_sent(either_transport):
    """It would let a value add headers of its own."""
    async with linked() as link:
        assert await link.ask(headers={"A": "b\r\nC: d"}) == [httpx.LocalProtocolError]


async def test_two_framings_end_the_connection():
    """Unlike httpcore, we distrust a connection after one, as RFC 9112 section 6.3 advises."""
    data = OK + b"Content-Length: 1\r\n" + TE + b"chunked\r\n\r\n" + CHUNKS
    ours, theirs = await both_stories(says(data))
    assert ours == (*theirs[:2], 2)
    assert ours[0][-1] == b"hi"


@pytest.mark.parametrize("surplus", [OK + SIZED, b"x"])
@pytest.mark.parametrize("name", ["sized", "empty", "chunks", "204", "repeated length"])
async def test_surplus_is_never_the_next_response(name, surplus, context):
    """httpcore would keep bytes that follow a response, and answer the next request with them."""
    async with linked(says(WHOLE[name] + surplus), context=context) as link:
        assert (await link.ask())[-1] in (b"hi", b"")
        assert (await link.ask())[-1] == b"good"
        assert len(link.peers) == 2


async def test_endless_informational_responses_are_refused():
    """httpcore would read them for ever. We count them toward the cap on the head."""
    hint = b"HTTP/1.1 103 Hints\r\nLink: %s\r\n\r\n" % (b"a" * 2000)
    async with linked(says(hint * 60 + GOOD)) as link:
        assert await link.ask() == [httpx.RemoteProtocolError]
