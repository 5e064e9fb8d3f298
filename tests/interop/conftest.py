"""The npm packages of package.json, installed once into a cache outside the checkout."""

import hashlib
import shutil
import subprocess
import tempfile
from pathlib import Path

import platformdirs
import pytest

MANIFEST = Path(__file__).with_name("package.json")
CACHE = platformdirs.user_cache_path("agentloop")
OLDEST_NODE = (22, 0)


def is_recent(node):
    version = subprocess.check_output([node, "--print", "process.versions.node"], text=True)
    return tuple(map(int, version.split(".")[:2])) >= OLDEST_NODE


@pytest.fixture(scope="session")
def node():
    """The path of a Node.js that is new enough, and has npm."""
    program = shutil.which("node")
    if not (program and shutil.which("npm") and is_recent(program)):
        pytest.exit(
            f"The interop tests need Node.js {OLDEST_NODE[0]} or newer, and npm, "
            "on PATH. Get both from https://nodejs.org, or with `brew install node` or "
            "`conda install -c conda-forge nodejs`.",
            returncode=1,
        )
    return program


@pytest.fixture(scope="session")
def node_modules(node, outside_environment):
    """The folder that holds the packages. Each version of package.json gets its own."""
    folder = CACHE / f"npm-{hashlib.sha256(MANIFEST.read_bytes()).hexdigest()[:12]}"
    if not folder.exists():
        print(f"\nInstalling npm packages in {folder}")
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            partial = Path(scratch, "npm")  # so that an interrupted install is never reused
            partial.mkdir()
            shutil.copy(MANIFEST, partial)
            command = [
                shutil.which("npm"),
                "install",
                "--ignore-scripts",
                "--no-audit",
                "--no-fund",
            ]
            subprocess.run(command, cwd=partial, env=outside_environment, check=True)
            try:
                partial.rename(folder)
            except OSError:
                if not folder.exists():  # otherwise another run got there first
                    raise
    return folder / "node_modules"
