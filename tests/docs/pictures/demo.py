"""The screen that `agentloop demo` leaves in a terminal."""

import io
import itertools
import re
import sys

import pexpect
import pyte
from rich.console import Console
from rich.style import Style
from rich.terminal_theme import TerminalTheme
from rich.text import Text

COLUMNS, ROWS = 110, 50
THEME = TerminalTheme(
    background=(22, 27, 34),
    foreground=(230, 237, 243),
    normal=[
        (72, 79, 88),
        (255, 123, 114),
        (86, 211, 100),
        (227, 179, 65),
        (88, 166, 255),
        (188, 140, 255),
        (57, 197, 207),
        (177, 186, 196),
    ],
)
# Rich's own template loads a font from the web, which a git host would block.
TEMPLATE = """\
<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img">
<title>agentloop demo in a terminal</title>
<style>
.{unique_id}-matrix {{ font: {char_height}px "DejaVu Sans Mono", Menlo, Consolas, monospace; }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})" class="{unique_id}-matrix">{matrix}</g>
</svg>
"""


def run_in_terminal():
    screen = pyte.Screen(COLUMNS, ROWS)
    stream = pyte.ByteStream(screen)
    stream.feed(b"\x1b[1m$ agentloop demo\x1b[0m\r\n")
    environment = {"TERM": "xterm-256color", "LANG": "C.UTF-8"}
    command = ["-m", "agentloop", "demo"]
    with pexpect.spawn(
        sys.executable, command, env=environment, dimensions=(ROWS, COLUMNS)
    ) as demo:
        stream.feed(demo.read())
    assert demo.exitstatus == 0, "\n".join(screen.display)
    return screen


def style_of(cell):
    """pyte gives a colour as a name, with yellow called brown, or as six hex digits."""
    is_hex = re.fullmatch("[0-9a-f]{6}", cell.fg)
    colour = f"#{cell.fg}" if is_hex else cell.fg.replace("brown", "yellow")
    return Style(color=colour, bold=cell.bold)


def draw():
    screen = run_in_terminal()
    console = Console(record=True, width=COLUMNS, file=io.StringIO())
    for row in range(screen.cursor.y):
        cells = [screen.buffer[row][column] for column in range(len(screen.display[row].rstrip()))]
        line = Text()
        for style, run in itertools.groupby(cells, style_of):
            line.append("".join(cell.data for cell in run), style)
        console.print(line)
    return console.export_svg(title="", theme=THEME, code_format=TEMPLATE, unique_id="t").encode()
