"""Tools, resources and prompts from Model Context Protocol servers. Needs the `mcp` extra."""

from .._values.checks import needs_extra

with needs_extra("mcp"):
    from mcp import Client as _Client  # noqa: F401 (missing from the SDK before version 2)

from ._callers import Elicitation
from ._open import McpServer, open_mcp
from ._tools import ToolFilter

__all__ = ["Elicitation", "McpServer", "ToolFilter", "open_mcp"]
