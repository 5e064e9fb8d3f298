"""read_bytes and read_json, against loopback servers."""

import gzip
import tracemalloc

import httpx
import pytest

from agentloop import PayloadTooLargeError, UnreadableBodyError
from agentloop.toolkit import read_bytes, read_json
from tests.models.servers import HEAD, chunked, serving

MIB = 2**20


def reply(body, headers=b""):
    return b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n%b\r\n%b" % (len(body), headers, body)


async def fetch(answer, read, method="GET", **options):
    async with (
        serving(answer) as server,
        httpx.AsyncClient(verify=False) as client,
        client.stream(method, server.url) as response,
    ):
        try:
            return await read(response, **options)
        except (PayloadTooLargeError, UnreadableBodyError) as error:
            return error
        finally:
            assert response.is_closed


async def endless(stream):
    await stream.send_all(HEAD)
    while True:
        await stream.send_all(chunked(bytes(2**16)))


BOMB = reply(gzip.compress(bytes(10 * MIB)) * 20, b"content-encoding: gzip\r\n")


@pytest.mark.parametrize("answer", [BOMB, endless], ids=["200 MiB of gzip", "endless"])
async def test_huge_body_stops_in_flat_memory(answer):
    """The read stops within one piece of the cap."""
    await fetch(reply(b"warm"), read_bytes)
    tracemalloc.start()
    try:
        error = await fetch(answer, read_json, max_bytes=MIB)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert MIB < error.details["observed_bytes"] <= MIB + 2**16
    assert "read_json(max_bytes=" in error.next_action
    assert peak < 3 * MIB


@pytest.mark.parametrize(
    ("method", "status", "refused"), [("GET", 200, True), ("HEAD", 200, False), ("GET", 304, False)]
)
async def test_declared_size(method, status, refused):
    """Content-Length is refused unread, unless no body goes with it."""
    head = b"HTTP/1.1 %d X\r\ncontent-length: 999\r\n\r\n" % status
    result = await fetch(head, read_bytes, method, max_bytes=10)
    assert result.details["observed_bytes"] == 999 if refused else result == b""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "latin-1"])
async def test_encodings_exactly_at_the_cap(encoding):
    """The bytes decide the encoding before the label does."""
    body = '{"a": "é"}'.encode(encoding)
    answer = reply(body, b"content-type: application/json; charset=iso-8859-1\r\n")
    assert await fetch(answer, read_json, max_bytes=len(body)) == {"a": "é"}


@pytest.mark.parametrize("label", [b"", b"; charset=UTF8", b"; charset=euc-jp", b"; charset=x"])
@pytest.mark.parametrize("word", ["café", "Ёж сыт"])
async def test_a_bad_byte_is_refused(label, word, caplog):
    """It is not replaced, no other charset is guessed, and nothing is logged."""
    answer = reply(b'"%b\xff"' % word.encode(), b"content-type: application/json%b\r\n" % label)
    assert ((await fetch(answer, read_json)).code, caplog.text) == ("invalid_json", "")


@pytest.mark.parametrize("body", [b"", b"<html>", b"[" * 10**6, b"[" * 129 + b"]" * 129], ids=len)
async def test_bad_json(body):
    """Empty, invalid and deep JSON are typed errors."""
    assert (await fetch(reply(body), read_json)).code == "invalid_json"


async def test_endless_input_that_inflates_to_nothing_is_refused():
    """No output ever reaches the cap, so the input has a cap too."""

    class EmptyMembers(httpx.AsyncByteStream):
        async def __aiter__(self):
            while True:
                yield gzip.compress(b"") + b"\0" * 60_000

    response = httpx.Response(200, headers={"content-encoding": "gzip"}, stream=EmptyMembers())
    with pytest.raises(UnreadableBodyError, match="decompresses to nothing"):
        await read_bytes(response, max_bytes=1000)
