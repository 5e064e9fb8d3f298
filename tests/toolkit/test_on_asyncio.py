"""Bodies and pages on asyncio, with a real httpx client that belongs to that loop."""

import asyncio
import contextlib
import gzip

import httpx
import pytest

from agentloop import PaginationError, PayloadTooLargeError, open_asyncio
from agentloop.toolkit import collect_items, iter_items, read_bytes, read_json
from tests.models.servers import HEAD, chunked, serving
from tests.toolkit.test_bodies import BOMB, MIB, endless, reply


async def with_client(use, *answers):
    """Call `use(get)` on asyncio. The client has one connection, so a leak would hang."""

    async def main():
        async with (
            asyncio.timeout(20),
            httpx.AsyncClient(verify=False, limits=httpx.Limits(max_connections=1)) as client,
        ):

            async def get(read=read_json, method="GET", **options):
                response = await client.send(client.build_request(method, server.url), stream=True)
                try:
                    return await read(response, **options)
                finally:
                    assert response.is_closed

            before = asyncio.all_tasks()
            await use(get)
            assert asyncio.all_tasks() == before

    async with serving(*answers) as server, open_asyncio() as aio:
        await aio.run(main)


async def test_bodies_are_read_and_decompressed():
    """JSON, a body of many pieces, and the empty body of a HEAD."""

    async def use(get):
        assert await get() == {"a": 1}
        assert await get(read_bytes) == bytes(MIB)
        assert await get(read_bytes, "HEAD", max_bytes=1) == b""

    zipped = reply(gzip.compress(bytes(MIB)), b"content-encoding: gzip\r\n")
    head = b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n"
    await with_client(use, reply(b'{"a": 1}'), zipped, head)


@pytest.mark.parametrize("answer", [BOMB, endless], ids=["200 MiB of gzip", "endless"])
async def test_a_huge_body_stops_at_the_cap_and_frees_its_connection(answer):
    """The read stops within one piece of the cap."""

    async def use(get):
        with pytest.raises(PayloadTooLargeError) as raised:
            await get(max_bytes=MIB)
        assert MIB < raised.value.details["observed_bytes"] <= MIB + 2**16
        assert await get() == 1

    await with_client(use, answer, reply(b"1"))


async def test_a_cancelled_read_frees_its_connection():
    """The server has stalled in mid-body."""

    async def stalls(stream):
        await stream.send_all(HEAD + chunked(b"["))
        await stream.receive_some()

    async def impatient(response):
        async with asyncio.timeout(0.05):
            await read_json(response)

    async def use(get):
        with pytest.raises(TimeoutError):
            await get(impatient)
        assert await get() == 1

    await with_client(use, stalls, reply(b"1"))


def test_closing_outlasts_repeated_cancellation():
    """A second `cancel()` must not cut the clean-up short."""
    closed = []

    class Slow(httpx.AsyncByteStream):
        async def __aiter__(self):
            yield b"x"
            await asyncio.Event().wait()

        async def aclose(self):
            await asyncio.sleep(0.02)
            closed.append(True)

    async def main():
        reading = asyncio.create_task(read_bytes(httpx.Response(200, stream=Slow())))
        await asyncio.sleep(0.01)
        while reading.cancel():
            await asyncio.wait([reading], timeout=0.001)
        with contextlib.suppress(asyncio.CancelledError):
            await reading
        assert (reading.cancelled(), closed) == (True, [True])

    asyncio.run(main())


async def test_pages_are_fetched_once_each_and_capped():
    """Two tasks share an iterator; `collect_items` keeps its caps."""

    async def use(get):
        items = iter_items(lambda _: get())

        async def drain():
            return [item async for item in items]

        first, second = await asyncio.gather(drain(), drain())
        assert sorted(first + second) == [1, 2, 3]
        assert await collect_items(lambda _: get()) == [1, 2, 3]
        with pytest.raises(PaginationError, match="max_items=2"):
            await collect_items(lambda _: get(), max_items=2)

    await with_client(use, *[reply(b'[[1, 2], "next"]'), reply(b"[[3], null]")] * 3)
