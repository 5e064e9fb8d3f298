"""The one way that an HTTP body is read: in bounded pieces, and closed however the read ends."""

import contextlib
import gc
import zlib
from collections.abc import AsyncIterable, AsyncIterator, Callable
from types import AsyncGeneratorType
from typing import TYPE_CHECKING, Self, TypeAlias

import trio

from .._values.errors import PayloadTooLargeError, UnreadableBodyError
from .direct import Response
from .values import errors
from .waiting import CLOSE_SECONDS, checkpoint, close_quietly, move_on_after, shielded

if TYPE_CHECKING:
    import httpx

AnyResponse: TypeAlias = "Response | httpx.Response"

ACCEPT_ENCODING = "gzip, deflate"
_MAX_BARREN_BYTES = 4 * 2**20


def _unreadable(problem: str, code: str) -> UnreadableBodyError:
    return UnreadableBodyError(
        f"The response's body {problem}.",
        code=code,
        next_action="Try again, or send the header Accept-Encoding: identity.",
    )


class Inflater:
    """Takes gzip or deflate data through `feed`, and gives it back through `take`."""

    def __init__(self, *, is_gzip: bool) -> None:
        self._is_gzip = is_gzip
        self._input = b""
        self._member: zlib._Decompress | None = None
        self._barren = 0

    @classmethod
    def for_encoding(cls, header: str) -> "Inflater | None":
        """The inflater for this Content-Encoding, or `None` if the body is plain."""
        names = [name for name in header.lower().replace(",", " ").split() if name != "identity"]
        if not names:
            return None
        if names not in (["gzip"], ["x-gzip"], ["deflate"]):
            problem = f"has Content-Encoding {header[:80]!r}, but only gzip or deflate can be read"
            raise _unreadable(problem, "unknown_encoding")
        return cls(is_gzip=names != ["deflate"])

    def feed(self, data: bytes) -> None:
        """Add input. Call it only once `take` has run dry."""
        # Caps count output, so input that gives none needs a cap of its own.
        self._barren += len(data)
        if self._barren > _MAX_BARREN_BYTES:
            raise _unreadable("goes on and on, but decompresses to nothing", "body_corrupt")
        self._input += data

    def take(self, max_bytes: int) -> bytes:
        """Up to `max_bytes` of output; empty when more input is needed."""
        while member := self._member or self._begin_member():
            try:
                output = member.decompress(self._input, max_bytes)
            except zlib.error:
                raise _unreadable("is not valid compressed data", "body_corrupt") from None
            # Real data gives back about a byte or more for each one taken.
            self._barren = max(0, self._barren - 2 * len(output))
            if not member.eof:
                self._input = member.unconsumed_tail
                return output
            self._input, self._member = member.unused_data, None
            if output:
                return output
        return b""

    def finish(self) -> None:
        """Check that the input ended where a member did."""
        if self._member or self._input:
            raise _unreadable("ends in the middle of its compressed data", "body_truncated")

    def _begin_member(self) -> "zlib._Decompress | None":
        if self._is_gzip:
            self._input = self._input.lstrip(b"\0")  # members may be padded
        if len(self._input) < 2:
            return None
        if self._is_gzip:
            window = 16 + zlib.MAX_WBITS
        elif self._input[0] & 0x0F == zlib.DEFLATED and int.from_bytes(self._input[:2]) % 31 == 0:
            window = zlib.MAX_WBITS
        else:
            window = -zlib.MAX_WBITS  # some servers leave the zlib header off
        self._member = zlib.decompressobj(window)
        return self._member


# Makes the error from the cap and the size that passed it.
TooLarge = Callable[[int, int], PayloadTooLargeError]

_PIECE_BYTES = 64 * 2**10
# More than httpcore buffers: one read of 64 KiB, at six bytes or more for each chunk.
_UNWIND_BYTES = 2 * _PIECE_BYTES
_UNWIND_CHUNKS = 2**14
# A socket read is a checkpoint, but a chunk that is already buffered, or mocked, is not.
_CHUNKS_PER_CHECKPOINT = 512


class Body:
    """A response's decompressed body. Use it with `async with`, which closes the response.

    The connection can be used again only if the body was read to its end.
    """

    def __init__(self, response: AnyResponse) -> None:
        self._response = response
        self._chunks: AsyncIterator[bytes] | None = None
        self._inflater: Inflater | None = None
        self._held: memoryview | None = None  # the rest of a chunk that was larger than a piece
        self._count = 0

    async def __aenter__(self) -> Self:
        try:
            self._begin()
        except BaseException:
            await close_quietly(self._response)
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        chunks, self._chunks = self._chunks, None
        try:
            if chunks is not None:
                await unwind(chunks)
        finally:
            response = self._response
            await (response.aclose() if isinstance(response, Response) else close_quietly(response))

    def _begin(self) -> None:
        response = self._response
        if isinstance(response, Response):
            chunks: AsyncIterable[bytes] = response
        else:
            import httpx

            if response.is_stream_consumed or response.is_closed:
                with contextlib.suppress(httpx.ResponseNotRead):
                    self._held = memoryview(response.content)  # already decompressed
                    return
                raise httpx.StreamConsumed if response.is_stream_consumed else httpx.StreamClosed
            assert isinstance(response.stream, httpx.AsyncByteStream)
            # `aiter_raw` would add a generator to every chunk, and close without a shield.
            response.is_stream_consumed, chunks = True, response.stream
        self._inflater = Inflater.for_encoding(response.headers.get("content-encoding", ""))
        self._chunks = aiter(chunks)

    def __aiter__(self) -> AsyncIterator[bytes]:
        """The pieces that `read` would give. Use one or the other."""
        if isinstance(self._response, Response) and self._inflater is None:
            self._chunks = None
            return self._response  # whose pieces are already small, and each a checkpoint
        return self

    async def __anext__(self) -> bytes:
        if piece := await self.read():
            return piece
        raise StopAsyncIteration

    async def read(self) -> bytes:
        """The next piece, of at most 64 KiB; empty at the end. Not always a checkpoint.

        Raises `UnreadableBodyError`, or the transport's error if the connection fails.
        """
        inflater = self._inflater
        while True:
            if inflater is not None and (piece := inflater.take(_PIECE_BYTES)):
                if len(piece) == _PIECE_BYTES:  # one chunk may inflate a thousandfold
                    await checkpoint()
                return piece
            if self._held:
                await checkpoint()
                piece, self._held = bytes(self._held[:_PIECE_BYTES]), self._held[_PIECE_BYTES:]
            elif self._chunks is None:
                if inflater is not None:
                    inflater.finish()
                return b""
            else:
                self._count += 1
                if not self._count % _CHUNKS_PER_CHECKPOINT:
                    await checkpoint()
                try:
                    piece = await anext(self._chunks)
                except StopAsyncIteration:
                    self._chunks = None
                    continue
                if len(piece) > _PIECE_BYTES:
                    self._held = memoryview(piece)
                    continue
            if inflater is not None:
                inflater.feed(piece)
            elif piece:
                return piece


async def unwind(chunks: AsyncIterator[bytes]) -> None:
    """End httpx's nested generators, each of which would warn if it were dropped unfinished.

    Closing the outermost does not reach the others, but a `Cancelled` from the innermost does.
    """
    if not trio.lowlevel.in_trio_task():  # asyncio has no scope that is cancelled from the start

        async def close() -> None:
            with contextlib.suppress(Exception):
                await _close_nested(chunks)

        await shielded(close, CLOSE_SECONDS)
        return
    # Shielded, so that the `Cancelled` is this scope's own. Being cancelled, it cannot wait.
    with trio.CancelScope(shield=True) as scope, contextlib.suppress(Exception):
        scope.cancel()
        size = 0
        for _ in range(_UNWIND_CHUNKS):
            size += len(await anext(chunks))
            if size > _UNWIND_BYTES:
                break
        await _close_nested(chunks)


async def _close_nested(iterator: object) -> None:
    """Close generators from the inside out, for a source that never reaches a checkpoint."""
    if isinstance(iterator, AsyncGeneratorType):
        try:
            for inner in gc.get_referents(iterator):
                await _close_nested(inner)
        finally:
            await iterator.aclose()


def refuse_declared_size(response: AnyResponse, max_bytes: int, too_large: TooLarge) -> None:
    """Raise if Content-Length already says that the body passes the cap."""
    try:
        declared = int(response.headers.get("content-length", ""))
    except ValueError:
        return
    if declared > max_bytes:
        raise too_large(max_bytes, declared)


async def read_whole(response: AnyResponse, *, max_bytes: int, too_large: TooLarge) -> bytes:
    """Read and close a response whose body, once decompressed, must fit in `max_bytes`."""
    data = bytearray()
    async with Body(response) as body:
        await checkpoint()
        refuse_declared_size(response, max_bytes, too_large)
        while piece := await body.read():
            if len(data) + len(piece) > max_bytes:
                raise too_large(max_bytes, len(data) + len(piece))
            data += piece
    return bytes(data)


async def read_start(response: AnyResponse, *, max_bytes: int, seconds: float) -> bytes:
    """Read what arrives of the first `max_bytes`, and close. A stall or a failure just ends it."""
    data = bytearray()
    with contextlib.suppress(*errors("HTTPError"), OSError, UnreadableBodyError):
        async with move_on_after(seconds), Body(response) as body:
            while len(data) < max_bytes and (piece := await body.read()):
                data += piece
    return bytes(data[:max_bytes])
