"""Reading a response whose size is the server's choice."""

import contextlib
import functools
from typing import Any

import httpx

from .._http.reads import read_start, read_whole
from .._values import json
from .._values.errors import ConfigError, PayloadTooLargeError, UnreadableBodyError, too_large
from .._values.limits import require_count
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
        UnreadableBodyError: The body is not JSON, or is nested more than 128 levels deep.
    """
    data = await _read("read_json", response, max_bytes)
    charset = response.charset_encoding
    try:  # JSON is Unicode unless its server says otherwise
        value = json.loads(decode_text(data, charset, guess=charset not in (None, "utf-8")).text)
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


async def _read(function: str, response: httpx.Response, max_bytes: int) -> bytes:
    require_count("max_bytes", max_bytes, minimum=0)
    if not isinstance(getattr(response, "stream", None), httpx.AsyncByteStream):
        raise ConfigError(
            f"{function} needs a response from an httpx.AsyncClient.",
            next_action="Pass the response of `async with client.stream(...) as response`.",
        )
    if _has_no_body(response):
        # Its headers describe a body that was not sent. Reaching the end frees the connection.
        await read_start(response, max_bytes=1, seconds=1)
        return b""
    too_large = functools.partial(_too_large, function)
    return await read_whole(response, max_bytes=max_bytes, too_large=too_large)


def _has_no_body(response: httpx.Response) -> bool:
    with contextlib.suppress(RuntimeError):  # a response that was made by hand has no request
        if response.request.method == "HEAD":
            return True
    return response.status_code in (204, 304)


def _too_large(function: str, max_bytes: int, observed_bytes: int) -> PayloadTooLargeError:
    return too_large(
        "The response's body",
        max_bytes=max_bytes,
        observed_bytes=observed_bytes,
        next_action=f"Raise {function}(max_bytes=...) or ask for less.",
    )
