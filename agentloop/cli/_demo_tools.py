"""The demo's files, and the tools that work on them."""

import contextlib
import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import attrs
import trio

from .. import ToolContext, ToolError
from ._display import Display

LINES_IN = {"api.log": 9000, "db.log": 11000, "web.log": 13000}
# The work itself takes milliseconds. Slowed, it can be watched and stopped.
_LINES_PER_READ = 250
_SECONDS_PER_READ = 0.05


def write_logs(folder: Path) -> None:
    for name, count in LINES_IN.items():
        lines = (
            f"{'ERROR' if number % 97 == 0 else 'INFO'} request {number} took {number % 89} ms\n"
            for number in range(count)
        )
        (folder / name).write_text("".join(lines), encoding="utf-8")


@attrs.frozen
class Workspace:
    """The deps of one turn."""

    label: str
    folder: Path
    display: Display

    def find(self, name: str) -> Path:
        if name not in LINES_IN:
            raise ToolError(f"There is no such file. Use one of {', '.join(LINES_IN)}.")
        return self.folder / name


def _batches(file: BinaryIO) -> Iterator[list[bytes]]:
    while batch := [line for _, line in zip(range(_LINES_PER_READ), file, strict=False)]:
        yield batch


async def _report(ctx: ToolContext[Workspace], job: str, file: BinaryIO, size: int) -> None:
    await ctx.emit("progress", {"job": job, "done": file.tell(), "total": size})
    await trio.sleep(_SECONDS_PER_READ)


def _sign_off(ctx: ToolContext[Workspace], job: str, is_done: bool, detail: str) -> None:
    outcome, style = ("done", "green") if is_done else ("cleaned up", "yellow")
    ctx.deps.display.settle(ctx.deps.label, job, outcome, detail, style=style)


async def count_lines(ctx: ToolContext[Workspace], file: str, word: str) -> str:
    """Count the lines of a log file that contain a word.

    Args:
        file: The name of the log file.
        word: The word to look for.
    """
    path, job = ctx.deps.find(file), f"search {file}"
    size, count, is_done = path.stat().st_size, 0, False
    source = path.open("rb")
    try:
        for batch in _batches(source):
            count += sum(word.encode() in line for line in batch)
            await _report(ctx, job, source, size)
        is_done = True
        return f"{file} has {count} lines with {word}"
    finally:
        source.close()
        _sign_off(ctx, job, is_done, f"closed the file, {count} matches")


async def compress(ctx: ToolContext[Workspace], file: str) -> str:
    """Compress a log file with gzip.

    Args:
        file: The name of the log file.
    """
    path, job = ctx.deps.find(file), f"compress {file}"
    partial = path.with_name(f"{file}.part")
    try:
        partial.touch(exist_ok=False)
    except FileExistsError:
        raise ToolError(f"{file} is already being compressed.") from None
    size, is_done = path.stat().st_size, False
    try:
        with contextlib.ExitStack() as files:
            source = files.enter_context(path.open("rb"))
            target = files.enter_context(gzip.open(partial, "wb"))
            for batch in _batches(source):
                target.write(b"".join(batch))
                await _report(ctx, job, source, size)
        is_done = True
        return f"Wrote {file}.gz"
    finally:
        written = partial.stat().st_size
        if is_done:
            partial.replace(path.with_name(f"{file}.gz"))
            _sign_off(ctx, job, is_done, f"wrote {file}.gz ({written:,} bytes)")
        else:
            partial.unlink()
            _sign_off(ctx, job, is_done, f"deleted {partial.name} ({written:,} bytes)")
