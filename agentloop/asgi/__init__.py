"""An ASGI app that serves an agent to AG-UI or AI SDK clients, over server-sent events."""

from ._app import create_app
from ._callers import Caller
from ._http import HTTPRequest
from ._routes import Authenticate
from ._rules import MayAnswer

__all__ = ["Authenticate", "Caller", "HTTPRequest", "MayAnswer", "create_app"]
