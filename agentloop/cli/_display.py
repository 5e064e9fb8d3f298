"""Lines and progress bars on a terminal that has rich; plain lines anywhere else."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import trio

from ._terminal import has_cli_extra, printable

_FRAME_SECONDS = 1 / 30


class Display:
    """Plain lines. No method raises or waits on Trio, so a tool's `finally` may call them."""

    def __init__(self, scope: trio.CancelScope) -> None:
        self.write_error: OSError | None = None
        self._scope = scope
        self._fractions: dict[tuple[str, str], float] = {}

    def say(self, text: str, *, who: str = "", style: str = "") -> None:
        for line in text.replace("\r\n", "\n").split("\n"):
            with self._writing():
                self._write(f"{who}: " if who else "", printable(line), style)

    def advance(self, who: str, job: str, fraction: float) -> None:
        before = self._fractions.get((who, job), 0)
        self._fractions[who, job] = fraction
        if int(fraction * 4) > int(before * 4) and fraction < 1:
            self.say(f"{job} {fraction:.0%}", who=who)

    def settle(self, who: str, job: str, outcome: str, detail: str, *, style: str) -> None:
        self.say(f"{job} {outcome}: {detail}", who=who, style=style)

    def _write(self, prefix: str, line: str, style: str) -> None:
        print(prefix + line, flush=True)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.write_error = error
            self._scope.cancel()


class _LiveDisplay(Display):
    def __init__(self, scope: trio.CancelScope) -> None:
        from rich.console import Console
        from rich.live import Live

        super().__init__(scope)
        self._outcomes: dict[tuple[str, str], tuple[str, str]] = {}
        self._next_frame = 0.0
        self.live = Live(console=Console(), get_renderable=self._render, auto_refresh=False)

    def advance(self, who: str, job: str, fraction: float) -> None:
        self._fractions[who, job] = fraction
        self._outcomes.pop((who, job), None)
        if trio.current_time() >= self._next_frame:
            self._next_frame = trio.current_time() + _FRAME_SECONDS
            with self._writing():
                self.live.refresh()

    def settle(self, who: str, job: str, outcome: str, detail: str, *, style: str) -> None:
        self._outcomes[who, job] = outcome, style
        super().settle(who, job, outcome, detail, style=style)

    def _write(self, prefix: str, line: str, style: str) -> None:
        from rich.text import Text

        self.live.refresh()
        self.live.console.print(Text.assemble((prefix, "bold"), (line, style)))

    def _render(self) -> Any:
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        table = Table.grid(padding=(0, 2))
        table.add_row()
        for (who, job), fraction in sorted(self._fractions.items()):
            outcome, style = self._outcomes.get((who, job), ("running", "cyan"))
            bar = ProgressBar(1, fraction, width=24, complete_style=style, finished_style=style)
            cells = Text(who, "bold"), Text(printable(job)), bar, Text(f"{fraction:4.0%}")
            table.add_row(*cells, Text(outcome, style))
        return table


@contextlib.contextmanager
def open_display() -> Iterator[Display]:
    """If the output cannot be written, the block is cancelled and raises that `OSError`."""
    with contextlib.ExitStack() as stack, trio.CancelScope() as scope:
        display = Display(scope)
        if sys.stdout.isatty() and has_cli_extra("rich", "progress bars"):
            bars = _LiveDisplay(scope)
            if bars.live.console.is_interactive:
                stack.enter_context(bars.live)
                display = bars
        yield display
    if display.write_error:
        raise display.write_error
