"""The folders are the layers, and imports point down."""

import ast
import graphlib
import re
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
    ["asgi", "temporal", "mcp", "otel", "testing", "hooks", "code", "skills"],
    ["_threads"],
    ["toolkit"],
    ["__init__"],
    ["_scheduler"],
    ["_turn", "store"],
    ["_tools"],
    ["models"],
    ["_wire"],
    ["_http"],
    ["_hosts"],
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


def module_of(path):
    return path.relative_to(PACKAGE.parent).with_suffix("").parts


def test_the_store_imports_only_values():
    """It knows a running turn through a protocol, and needs `_hosts` for asyncio callers."""
    files = [path for path in FILES if layer_of(path) == "store"]
    used = {name[1] for path in files for name in imports_of(path) if name[0] == "agentloop"}
    assert used == {"store", "_hosts", "_values"}


def test_no_import_goes_in_a_circle():
    """Not even for type checkers, but that an error names its turn's result."""
    modules = {module_of(path) for path in FILES}
    graph = {
        module_of(path): {each for name in imports_of(path) for each in (name, name[:-1])} & modules
        for path in FILES
    }
    graph["agentloop", "_values", "errors"].remove(("agentloop", "_values", "results"))
    graphlib.TopologicalSorter(graph).prepare()


def test_a_private_member_is_used_only_where_it_is_defined():
    """Whatever a `noqa` says. The two names let through are those of the standard library."""
    modules, strays = {module_of(path) for path in FILES}, []
    for path in FILES:
        source = path.read_text(encoding="utf-8")
        for name in imports_of(path):
            if name[0] == "agentloop" and re.match("_[^_]", name[-1]) and name not in modules:
                strays.append(f"{path.name} imports {name[-1]}")
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Attribute) and re.match(
                "_(?!_|replace$|Decompress$)", node.attr
            ):
                is_own = re.search(rf"(self\.|def |^ +){node.attr}\b", source, re.MULTILINE)
                if not is_own and path.name not in ("_internals.py", "_watching.py"):
                    strays.append(f"{path.name} uses {node.attr}")
    assert not strays


@pytest.mark.parametrize("layer", ["_wire", "_values"])
def test_formats_and_values_do_no_io(layer):
    """Bytes in, values out."""
    used = {name[0] for path in FILES if layer_of(path) == layer for name in imports_of(path)}
    assert not used & {"httpx", "httpcore", "h11", "socket", "ssl", "subprocess"}


def test_the_core_loads_no_edge():
    """`import agentloop` costs no extra's import, nor httpx's."""
    script = "import sys, agentloop; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    edges = {f"agentloop.{name}" for row in LAYERS[:5] for name in row} | {"agentloop.store"}
    assert not loaded & (
        edges
        | {
            "httpx",
            "rich",
            "prompt_toolkit",
            "mcp",
            "temporalio",
            "psycopg",
            "asyncio",
            "google.auth",
            "botocore",
            "agentloop._wire.bedrock",
        }
    )
