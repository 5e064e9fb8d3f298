"""Lines and progress bars on a terminal; plain lines anywhere else."""

import contextlib
import sys
from collections.abc import AsyncIterator

import trio
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from .._values.groups import bare_errors
from ._text import printable

_FRAME_SECONDS = 1 / 15


class Display:
    """Plain lines. No method raises or waits on Trio, so a tool's `finally` may call them."""

    def __init__(self, scope: trio.CancelScope) -> None:
        self.write_error: OSError | None = None
        self._scope = scope
        self._fractions: dict[tuple[str, str], float] = {}

    def say(self, text: str, *, who: str = "", style: str = "") -> None:
        for line in text.replace("\r\n", "\n").split("\n"):
            try:
                self._write(f"{who}: " if who else "", printable(line), style)
            except OSError as error:
                self._give_up(error)

    def advance(self, who: str, job: str, fraction: float) -> None:
        before = self._fractions.get((who, job), 0)
        self._fractions[who, job] = fraction
        if int(fraction * 4) > int(before * 4) and fraction < 1:
            self.say(f"{job} {fraction:.0%}", who=who)

    def settle(self, who: str, job: str, outcome: str, detail: str, *, style: str) -> None:
        self.say(f"{job} {outcome}: {detail}", who=who, style=style)

    def _write(self, prefix: str, line: str, style: str) -> None:
        print(prefix + line, flush=True)

    def _give_up(self, error: OSError) -> None:
        self.write_error = error
        self._scope.cancel()


class _LiveDisplay(Display):
    def __init__(self, scope: trio.CancelScope, console: Console) -> None:
        super().__init__(scope)
        self._console = console
        self._outcomes: dict[tuple[str, str], tuple[str, str]] = {}
        self._changed = trio.Event()

    def advance(self, who: str, job: str, fraction: float) -> None:
        self._fractions[who, job] = fraction
        self._outcomes.pop((who, job), None)
        self._changed.set()

    def settle(self, who: str, job: str, outcome: str, detail: str, *, style: str) -> None:
        self._outcomes[who, job] = outcome, style
        self._changed.set()
        super().settle(who, job, outcome, detail, style=style)

    def _write(self, prefix: str, line: str, style: str) -> None:
        self._console.print(Text.assemble((prefix, "bold"), (line, style)))

    def render(self) -> Table:
        table = Table.grid(padding=(0, 2))
        table.add_row()
        for (who, job), fraction in sorted(self._fractions.items()):
            outcome, style = self._outcomes.get((who, job), ("running", "cyan"))
            bar = ProgressBar(1, fraction, width=24, complete_style=style, finished_style=style)
            cells = Text(who, "bold"), Text(printable(job)), bar, Text(f"{fraction:4.0%}")
            table.add_row(*cells, Text(outcome, style))
        return table

    async def paint(self, live: Live) -> None:
        while True:
            await self._changed.wait()
            self._changed = trio.Event()
            try:
                live.refresh()
            except OSError as error:
                self._give_up(error)
            await trio.sleep(_FRAME_SECONDS)


@contextlib.asynccontextmanager
async def open_display() -> AsyncIterator[Display]:
    """If the output cannot be written, the block is cancelled and raises that `OSError`."""
    console = Console()
    with bare_errors(), contextlib.ExitStack() as stack:
        async with trio.open_nursery() as nursery:
            display = Display(nursery.cancel_scope)
            if sys.stdout.isatty() and console.is_interactive:
                display = _LiveDisplay(nursery.cancel_scope, console)
                live = Live(console=console, get_renderable=display.render, auto_refresh=False)
                nursery.start_soon(display.paint, stack.enter_context(live))
            yield display
            nursery.cancel_scope.cancel()
    if display.write_error:
        raise display.write_error
