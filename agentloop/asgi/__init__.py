"""An ASGI app that serves an agent to AG-UI clients, over server-sent events."""

from ._app import Authenticate, create_app
from ._callers import Caller
from ._http import HTTPRequest

__all__ = ["Authenticate", "Caller", "HTTPRequest", "create_app"]
