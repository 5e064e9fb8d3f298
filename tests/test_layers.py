"""The folders are the layers, and imports point down."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import agentloop

PACKAGE = Path(agentloop.__file__).parent
# Top first. A module may import its own folder and lower rows, but not its row's other folders.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["asgi", "temporal", "mcp", "otel", "testing", "hooks"],
    ["toolkit"],
    ["__init__"],
    ["_scheduler"],
    ["store"],
    ["_turn"],
    ["_tools"],
    ["models"],
    ["_wire"],
    ["_http"],
    ["_values"],
]
DEPTHS = {name: depth for depth, row in enumerate(LAYERS) for name in row}
FILES = sorted(PACKAGE.rglob("*.py"))


def imports_of(path):
    """Each imported name in full, also those inside functions and for type checkers."""
    package = path.relative_to(PACKAGE.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (tuple(each.name.split(".")) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            base += tuple(node.module.split(".")) if node.module else ()
            yield from ((*base, each.name) for each in node.names)


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_imports_point_down():
    """No layer knows of one above it, or beside it."""
    upward = []
    for path in FILES:
        own = layer_of(path)
        for name in imports_of(path):
            if name[0] == "agentloop":
                other = name[1] if name[1:] and name[1] in DEPTHS else "__init__"
                if other != own and DEPTHS[other] <= DEPTHS[own]:
                    upward.append(f"{path.relative_to(PACKAGE)} imports {'.'.join(name)}")
    assert not upward


@pytest.mark.parametrize("layer", ["_wire", "_values"])
def test_formats_and_values_do_no_io(layer):
    """Bytes in, values out."""
    used = {name[0] for path in FILES if layer_of(path) == layer for name in imports_of(path)}
    assert not used & {"httpx", "httpcore", "h11", "socket", "ssl", "subprocess"}


def test_the_core_loads_no_edge():
    """`import agentloop` costs no extra's import, nor httpx's."""
    script = "import sys, agentloop; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    edges = {f"agentloop.{name}" for row in LAYERS[:4] for name in row} | {"agentloop.store"}
    assert not loaded & (edges | {"httpx", "rich", "mcp", "temporalio", "psycopg", "asyncio"})
