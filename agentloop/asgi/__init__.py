"""An ASGI app that serves an agent to AG-UI or AI SDK clients, over server-sent events."""

from .._threads.callers import Caller
from .._threads.rules import MayAnswer
from ._ag_ui import shared_state
from ._app import Authenticate, create_app
from ._http import HTTPRequest

__all__ = ["Authenticate", "Caller", "HTTPRequest", "MayAnswer", "create_app", "shared_state"]
