"""The toolset that offers `run_code`, and runs each program as a sub-agent."""

import copy
import math
import sys
import sysconfig
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import attrs

from .._hosts.crossings import either_loop
from .._tools.context import ToolContext, model_context
from .._tools.definition import tool
from .._tools.tools import Tool
from .._tools.toolsets import Catalog, Listing, Toolset
from .._turn.agent import Agent, team_of
from .._turn.delegating import run_subagent
from .._turn.handoffs import Team
from .._turn.state import active_agent
from .._turn.swapping import Swap
from .._values.checks import require, require_count, require_seconds
from .._values.errors import ToolError
from .._values.limits import Limits
from ._program import Program
from ._stubs import by_python_name, gives_data, write_stubs

# Monty reads these on each program's thread, and before Python 3.12 a first read is not safe there.
sysconfig.get_config_vars()

_DESCRIPTION = """\
Run a Python program that calls the functions below, and get its last expression's value and what \
it printed. Do as much as you can in one program, and give back only what you need.

Use `await` at the top level, and `asyncio.gather` for calls that can run together. Results are \
plain data. A call that fails raises RuntimeError; catch it in a helper, since gather has no \
return_exceptions. It is a subset of Python, with no files, network or packages, and keeps nothing \
between programs.

```python
{}
```"""


class CodeMode:
    """A toolset with one tool, `run_code`, whose programs call these tools.

    Args:
        tools: As for an `Agent`. The model can reach them only through a program.
        max_seconds: Of one program's computing. Waiting for tools does not count.
        max_memory_bytes: Of one program.
    """

    def __init__(
        self,
        tools: Sequence[Tool | Callable[..., Any] | Toolset] | Toolset,
        *,
        max_seconds: float = 10,
        max_memory_bytes: int = 256 * 2**20,
    ) -> None:
        require_seconds("max_seconds", max_seconds)
        require(max_seconds < math.inf, "max_seconds", max_seconds, "a finite number")
        require_count("max_memory_bytes", max_memory_bytes)
        self._caps = max_seconds, max_memory_bytes
        self._offer = self._offer_for(self._hold(tools))

    def _hold(self, tools: Any, earlier: Catalog | None = None) -> Listing:
        self._catalog = Catalog(tools, earlier, adapt=_for_programs)
        plan = team_of(Agent(Program({}, (), Limits(), "", *self._caps))).root
        listing = self._catalog.read()
        self._team = Team(
            attrs.evolve(plan, catalog=self._catalog, listing=listing, marks_results=True)
        )
        return listing

    def _get_team(self) -> Team:
        return self._team

    def _with_models(self, swap: Swap) -> "CodeMode":
        """The stubs stay, as they are slow to write and no model is in them."""
        new = copy.copy(self)
        listing = new._hold([*map(swap, self._catalog.entries)], self._catalog)  # noqa: SLF001
        made = attrs.evolve(self.tools[0], function=new._run_code, subagent=new._get_team)  # noqa: SLF001
        new._offer = listing, made, self._offer[2]  # noqa: SLF001
        return new

    def __repr__(self) -> str:
        return f"CodeMode({list(self._catalog.read().tools)})"

    @property
    def tools(self) -> list[Tool]:
        """`run_code`, whose description has the tools as they are now."""
        if (listing := self._catalog.read()) is not self._offer[0]:
            self._offer = self._offer_for(listing)
        return [self._offer[1]]

    @property
    def instructions(self) -> str:
        """Those of the toolsets among its tools."""
        return "\n\n".join(self._catalog.read().instructions)

    def _offer_for(self, listing: Listing) -> tuple[Listing, Tool, set[str]]:
        description = _DESCRIPTION.format(write_stubs(by_python_name(listing.tools.values())))
        made = tool(self._run_code, name="run_code", description=description)
        typed = {name for name, each in listing.tools.items() if gives_data(each)}
        return listing, attrs.evolve(made, subagent=self._get_team), typed

    @either_loop
    async def _run_code(self, ctx: ToolContext, code: str) -> str | None:
        if not code.strip():
            raise ToolError("The program is empty.")
        outer, plan = active_agent(model_context(ctx)).plan, self._get_team().root.current()
        tools = by_python_name(plan.tools.values())
        program = Program(tools, self._offer[2], outer.limits, ctx.idempotency_key, *self._caps)
        # Steps are free here. The other counts are its ancestors' to enforce.
        unbound = {"max_steps": sys.maxsize, "max_tool_calls": sys.maxsize}
        plan = attrs.evolve(
            plan,
            model=program,
            limits=attrs.evolve(outer.limits, **unbound),
            hooks=tuple(SimpleNamespace(around_tool=each) for each in outer.tool_hooks),
            raises_tool_errors=outer.raises_tool_errors,
        )
        try:
            if await run_subagent(ctx, self._get_team, Team(plan), "run_code", code) is None:
                return None
        except ToolError as error:
            raise ToolError(f"{program.text}\n{error}".lstrip()) from None
        finally:
            await program.aclose()
        if not program.has_finished:
            raise ToolError(program.text)
        return program.text or "The program ended with no value, and printed nothing."


def _for_programs(each: Tool) -> Tool:
    """A program sees every tool, and gets each call's own result."""
    return attrs.evolve(each, deferred=False, final=False, background_after=None)
