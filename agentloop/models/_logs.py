"""Keeping keys out of what the HTTP libraries log about our requests, and only ours."""

import logging
import re
from collections.abc import Callable, Sequence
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

# In a list that is emptied after the request: a task begun meanwhile keeps a copy of the context.
_finders: ContextVar[Sequence[Callable[[], list[str]]]] = ContextVar("secrets", default=())


class hidden_from_logs:
    """Hide secrets in this task's records. They are looked for only if something is logged."""

    __slots__ = ("_held", "_token")

    def __init__(self, find_secrets: Callable[[], list[str]]) -> None:
        self._held = [find_secrets]

    def __enter__(self) -> None:
        self._token = _finders.set(self._held)

    def __exit__(self, *_: object) -> None:
        self._held.clear()
        _finders.reset(self._token)


def _clean(record: logging.LogRecord) -> bool:
    if not (finders := tuple(_finders.get())):
        return True
    if record.name.startswith("hpack"):
        return False  # HTTP/2's headers, also compressed, in which form no key can be recognised
    if isinstance(record.args, tuple):
        record.args = tuple(
            each.copy_with(query=None, userinfo=b"") if isinstance(each, httpx.URL) else each
            for each in record.args
        )
    message = _SOCKS_LOGIN.sub("auth=[hidden]", record.getMessage())
    record.msg, record.args = hide(message, finders[0]()), ()
    return True


for _name in _LOGGERS:
    logging.getLogger(_name).addFilter(_clean)
