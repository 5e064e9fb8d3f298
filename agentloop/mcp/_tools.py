"""From a server's listing to tools."""

import hashlib
import re
from collections.abc import Callable, Collection, Coroutine, Iterable
from typing import Any, TypeAlias

import attrs
from mcp import types

from .._tools.context import ToolContext
from .._tools.definition import tool, with_unchecked_schema
from .._tools.tools import Tool
from .._values.checks import require_seconds
from .._values.errors import ConfigError
from ._calls import call_tool
from ._nulls import without_refused_nulls
from ._session import Session

ToolFilter: TypeAlias = bool | Collection[str] | Callable[[types.Tool], object]
"""Some of a server's tools: a bool, their names, or a function of `mcp.types.Tool`."""

_CHOICES = ("include", "needs_approval", "idempotent", "deferred")
_MAX_NAME = 64


@attrs.frozen
class ToolOptions:
    prefix: str
    include: ToolFilter
    needs_approval: ToolFilter
    idempotent: ToolFilter
    deferred: ToolFilter
    call_timeout: float

    def __attrs_post_init__(self) -> None:
        require_seconds("call_timeout", self.call_timeout)
        if not isinstance(self.prefix, str):
            raise ConfigError(
                f"prefix={self.prefix!r} cannot work.", next_action="Set prefix to a string."
            )
        for setting in _CHOICES:
            choice = getattr(self, setting)
            is_names = isinstance(choice, Collection) and not isinstance(choice, str | dict)
            if not (isinstance(choice, bool) or callable(choice) or is_names):
                raise ConfigError(
                    f"{setting}={choice!r} cannot work.",
                    next_action=f"Set {setting} to a bool, a list of names or a function.",
                )

    def build(self, listing: list[types.Tool], session: Session) -> tuple[Tool, ...]:
        listed = {each.name: each for each in listing}
        known = listed.keys() | session.left_out
        for setting in _CHOICES:
            choice = getattr(self, setting)
            # A misspelt name must not let a tool run without approval.
            if isinstance(choice, Collection) and (unknown := set(choice) - known):
                raise ConfigError(
                    f"The MCP server has no tool named {min(unknown, key=str)!r}.",
                    next_action=f"In {setting}=, use the server's names: {list(listed)[:50]}.",
                )
        names = _mended_names(listed, self.prefix)
        return tuple(
            with_unchecked_schema(
                tool(
                    _caller(session, each),
                    name=names[each.name],
                    description=each.description or each.title or "",
                    schema={},
                    timeout=self.call_timeout,
                    needs_approval=self._chooses("needs_approval", each),
                    idempotent=self._chooses("idempotent", each),
                    deferred=self._chooses("deferred", each),
                ),
                {"properties": {}, **each.input_schema},
            )  # the server checks its own calls
            for each in listed.values()
            if self._chooses("include", each)
        )

    def _chooses(self, setting: str, listed: types.Tool) -> bool:
        choice = getattr(self, setting)
        if not callable(choice):
            return choice if isinstance(choice, bool) else listed.name in choice
        answer = choice(listed)
        if isinstance(answer, Coroutine):
            answer.close()
            raise ConfigError(
                f"{setting} cannot be async.", next_action=f"Set {setting} to a plain function."
            )
        return bool(answer)


def _caller(session: Session, listed: types.Tool) -> Callable[..., Any]:
    # No server names an argument like this context.
    async def call(_agentloop_ctx: ToolContext[Any], /, **arguments: Any) -> object:
        arguments = without_refused_nulls(arguments, listed.input_schema)
        return await call_tool(session, listed.name, arguments, _agentloop_ctx)

    return call


def _mended_names(names: Iterable[str], prefix: str) -> dict[str, str]:
    """Valid names stay. The outcome does not depend on the listing's order, as histories last."""
    plain = {name: re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-]|$)", "_", prefix + name) for name in names}
    mended: dict[str, str] = {}
    taken: set[str] = set()
    for name in sorted(plain, key=lambda name: (plain[name] != prefix + name, name)):
        candidate, seed = plain[name], ascii(name)
        while candidate in taken or len(candidate) > _MAX_NAME:
            seed = hashlib.sha256(seed.encode()).hexdigest()
            candidate = f"{plain[name][: _MAX_NAME - 9]}_{seed[:8]}"
        mended[name] = candidate
        taken.add(candidate)
    return mended
