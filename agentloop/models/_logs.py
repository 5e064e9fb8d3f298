"""Keeping keys out of what the HTTP libraries log about our requests, and only ours."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import httpx

from ._secrets import hide

# A filter sees only its own logger's records, not those of that logger's children.
_LOGGERS = (
    "httpx",
    *(f"httpcore.{part}" for part in ("connection", "http11", "http2", "proxy", "socks")),
    "hpack.hpack",
    "hpack.table",
)
_SOCKS_LOGIN = re.compile(r"auth=\(.*\)")

_find_secrets: ContextVar[Callable[[], list[str]] | None] = ContextVar("secrets", default=None)


@contextlib.contextmanager
def hidden_from_logs(find_secrets: Callable[[], list[str]]) -> Iterator[None]:
    """Hide secrets in this task's records. They are looked for only if something is logged."""
    token = _find_secrets.set(find_secrets)
    try:
        yield
    finally:
        _find_secrets.reset(token)


def _clean(record: logging.LogRecord) -> bool:
    if (find_secrets := _find_secrets.get()) is None:
        return True
    if record.name.startswith("hpack"):
        return False  # HTTP/2's headers, also compressed, in which form no key can be recognised
    if isinstance(record.args, tuple):
        record.args = tuple(
            each.copy_with(query=None, userinfo=b"") if isinstance(each, httpx.URL) else each
            for each in record.args
        )
    message = _SOCKS_LOGIN.sub("auth=[hidden]", record.getMessage())
    record.msg, record.args = hide(message, find_secrets()), ()
    return True


for _name in _LOGGERS:
    logging.getLogger(_name).addFilter(_clean)
