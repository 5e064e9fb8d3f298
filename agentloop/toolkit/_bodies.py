"""Reading a response whose size is the server's choice."""

import contextlib
from typing import Any

import httpx

from .._http.reads import read_start, read_whole
from .._values import json
from .._values.checks import require, require_count
from .._values.errors import PayloadTooLargeError, UnreadableBodyError, too_large
from .._values.text import decode_text

_MAX_BYTES = 16 * 2**20


async def read_bytes(response: httpx.Response, *, max_bytes: int = _MAX_BYTES) -> bytes:
    """Read the body of an open, streamed response, and close it however the read ends.

    The status is not checked, and a failed connection raises httpx's own error.

    Raises:
        PayloadTooLargeError: Content-Length, or the decompressed body, passes `max_bytes`.
        UnreadableBodyError: The body cannot be decompressed.
    """
    return await _read("read_bytes", response, max_bytes)


async def read_json(response: httpx.Response, *, max_bytes: int = _MAX_BYTES) -> Any:
    """Read a body as `read_bytes` does, and decode it as JSON in Unicode or its declared charset.

    Raises:
        PayloadTooLargeError: Content-Length, or the decompressed body, passes `max_bytes`.
        UnreadableBodyError: The body is not JSON, has a bad byte, or is nested over 128 deep.
    """
    data = await _read("read_json", response, max_bytes)
    try:
        value = json.loads(_json_text(data, response.charset_encoding))
    except ValueError as error:
        problem = str(error) if data else "it is empty"
    else:
        if not json.is_deeper_than(value, json.MAX_KEPT_DEPTH):
            return value
        problem = "the JSON is nested too deeply"
    # Raised out here, as the decoder's error would keep a second copy of the body alive.
    raise UnreadableBodyError(
        f"The body of a response with status {response.status_code} "
        f"cannot be read as JSON: {problem}.",
        code="invalid_json",
        details={
            "status": response.status_code,
            "content_type": response.headers.get("content-type"),
            "observed_bytes": len(data),
        },
        next_action="Check the URL and the status, or use read_bytes(...) for other content.",
    )


def _json_text(data: bytes, charset: str | None) -> str:
    """JSON is Unicode unless its server says otherwise. No guess, which could change a value."""
    read = decode_text(data, charset)
    is_guess = read.encoding == "cp1252" and "1252" not in (charset or "") and not data.isascii()
    if read.encoding and not is_guess:
        return read.text
    raise ValueError("its bytes are neither Unicode nor in a charset that it declares")


async def _read(function: str, response: httpx.Response, max_bytes: int) -> bytes:
    require_count("max_bytes", max_bytes, minimum=0)
    is_async = isinstance(getattr(response, "stream", None), httpx.AsyncByteStream)
    require(is_async, "response", response, "what an httpx.AsyncClient's stream(...) gives")
    if _has_no_body(response):
        # Its headers describe a body that was not sent. Reaching the end frees the connection.
        await read_start(response, max_bytes=1, seconds=1)
        return b""

    def refuse(limit: int, size: int) -> PayloadTooLargeError:
        remedy = f"Raise {function}(max_bytes=...) or ask for less."
        what = "The response's body"
        return too_large(what, max_bytes=limit, observed_bytes=size, next_action=remedy)

    return await read_whole(response, max_bytes=max_bytes, too_large=refuse)


def _has_no_body(response: httpx.Response) -> bool:
    with contextlib.suppress(RuntimeError):  # a response that was made by hand has no request
        if response.request.method == "HEAD":
            return True
    return response.status_code in (204, 304)
