"""Compression, and the caps on what is sent and read."""

import gc
import gzip
import tracemalloc
import zlib

import httpx
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from agentloop import Agent, Limits, ModelError, PayloadTooLargeError
from agentloop._http.reads import read_whole
from agentloop._values.limits import reply_too_large
from tests.models.servers import HELLO, SSE, mocked, playing

ENCODED = [
    ("identity", HELLO),
    ("gzip", gzip.compress(HELLO)),
    ("GZIP", gzip.compress(HELLO[:30]) + gzip.compress(b"") + gzip.compress(HELLO[30:]) + b"\0\0"),
    ("deflate", zlib.compress(HELLO)),
    ("deflate", zlib.compress(HELLO, wbits=-15)),
]


def split(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize(("encoding", "body"), ENCODED, ids=range(len(ENCODED)))
async def test_compressed_reply(encoding, body, size):
    """Each encoding reads the same, however it is split."""
    handler = playing(*split(body, size), headers={**SSE, "content-encoding": encoding})
    assert (await Agent(mocked(handler)).run("go")).text == "hello"


async def test_response_that_httpx_has_already_read():
    """It is not decompressed twice."""
    headers = {**SSE, "content-encoding": "gzip"}
    model = mocked(lambda _: httpx.Response(200, headers=headers, content=gzip.compress(HELLO)))
    assert (await Agent(model).run("go")).text == "hello"


@pytest.mark.parametrize(
    ("encoding", "body", "kind"),
    [
        ("gzip", HELLO, "protocol"),
        ("br", HELLO, "protocol"),
        ("gzip", ENCODED[1][1][:30], "network"),
    ],
    ids=["corrupt", "unknown", "truncated"],
)
async def test_unreadable_body(encoding, body, kind):
    """Only a truncated one is worth another try."""
    with pytest.raises(ModelError, match="Accept-Encoding") as caught:
        await Agent(mocked(playing(body, headers={"content-encoding": encoding}))).run("go")
    assert caught.value.kind == kind


async def test_cap_counts_after_decompression():
    """A small body that inflates to 32 MiB is refused without being inflated."""
    body = gzip.compress(b"data: " + b"a" * 32 * 2**20)
    await Agent(mocked(playing(HELLO))).run("so that imports are not counted")
    model = mocked(playing(body, headers={**SSE, "content-encoding": "gzip"}))
    tracemalloc.start()
    try:
        with pytest.raises(PayloadTooLargeError):
            await Agent(model, limits=Limits(max_response_bytes=2**20)).run("go")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * 2**20


async def test_oversized_json_is_refused_unread():
    """Content-Length is enough."""
    headers = {"content-type": "application/json", "content-length": str(2**30)}
    with pytest.raises(PayloadTooLargeError) as caught:
        await Agent(mocked(playing(AssertionError("was read"), headers=headers))).run("go")
    assert caught.value.details == {"max_bytes": 16 * 2**20, "observed_bytes": 2**30}


async def test_endless_error_body():
    """Only its head is read, and its source is closed though it never reaches a checkpoint."""
    sent, closed = 0, False

    async def endless():
        nonlocal sent, closed
        try:
            while True:
                sent += 1024
                yield b"x" * 1024
        finally:
            closed = True

    with pytest.raises(ModelError) as caught:
        await Agent(mocked(lambda _: httpx.Response(500, content=endless()))).run("go")
    assert (caught.value.status, closed) == (500, True)
    assert sent < 256 * 2**10
    gc.collect()


async def test_oversized_request_is_not_sent():
    """The error names the limit."""
    agent = Agent(mocked(pytest.fail), limits=Limits(max_request_bytes=1000))
    with pytest.raises(PayloadTooLargeError, match="max_request_bytes"):
        await agent.run("x" * 1000)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    members=st.lists(st.sampled_from([0, 1, 2**16 - 1, 2**16, 2**16 + 1, 2**18]), max_size=3),
    size=st.sampled_from([3, 500, 2**20]),
    level=st.sampled_from([0, 6]),
)
def test_whole_read_is_exact_at_its_cap(members, size, level):
    """A body of exactly the cap is read, and one byte more is refused."""
    plain = [bytes([65 + index]) * length for index, length in enumerate(members)]
    body = b"".join(gzip.compress(member, level) for member in plain)
    pieces = split(body, max(size, len(body) // 200))
    handler = playing(*pieces, headers={"content-encoding": "gzip"})

    async def read(cap):
        return await read_whole(handler(None), max_bytes=cap, too_large=reply_too_large)

    assert trio.run(read, sum(members)) == b"".join(plain)
    if sum(members):
        with pytest.raises(PayloadTooLargeError):
            trio.run(read, sum(members) - 1)
