"""An ASGI app that serves an agent to AG-UI clients, over server-sent events."""

from ._app import create_app
from ._callers import Caller
from ._http import HTTPRequest

__all__ = ["Caller", "HTTPRequest", "create_app"]
