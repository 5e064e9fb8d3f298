"""The libraries, each in an environment of its own that later runs use again."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

ENVIRONMENTS = Path(tempfile.gettempdir(), "agentloop-peers")


class Peer(NamedTuple):
    requirements: list[str]
    drivers: dict[str, str]  # by column heading


PEERS = {
    "agno": Peer(["agno", "openai"], {"agno": "with_agno"}),
    "strands": Peer(["strands-agents[openai]"], {"Strands": "with_strands"}),
    "openai_agents": Peer(["openai-agents"], {"OpenAI Agents": "with_openai_agents"}),
    "langchain": Peer(["langchain", "langchain-openai"], {"LangChain": "with_langchain"}),
    "pydantic_ai": Peer(
        ["pydantic-ai-slim[openai]"],
        {"Pydantic AI": "with_pydantic_ai", "Pydantic AI `iter`": "with_pydantic_ai_iter"},
    ),
}
# What each needs to call Claude. These are kept apart, since a library may import what it finds.
FOR_CLAUDE = {
    "agno": ["agno", "anthropic"],
    "strands": ["strands-agents[anthropic]"],
    "openai_agents": ["openai-agents[litellm]"],
    "langchain": ["langchain", "langchain-anthropic"],
    "pydantic_ai": ["pydantic-ai-slim[anthropic]"],
}
# What each needs for the features, with its makers' add-ons.
FOR_FEATURES = {
    "agno": ["agno[code,sqlite]", "openai"],
    "strands": ["strands-agents[openai,programmatic-tool-caller]"],
    "openai_agents": ["openai-agents"],
    "langchain": ["langchain", "langchain-openai", "deepagents", "langchain-quickjs"],
    "pydantic_ai": ["pydantic-ai-slim[openai]", "pydantic-ai-harness[code-mode,skills]"],
}
ADD_ONS = {"langchain": ["deepagents", "langchain-quickjs"], "pydantic_ai": ["pydantic-ai-harness"]}


def install(name, environment):
    """Gives the peer's Python, having installed its newest release if there was none."""
    return prepare(ENVIRONMENTS / name, PEERS[name].requirements, environment) / "bin" / "python"


def install_for_claude(name, environment):
    return prepare(ENVIRONMENTS / f"{name}-claude", FOR_CLAUDE[name], environment) / "bin/python"


def install_for_features(name, environment):
    folder = ENVIRONMENTS / f"{name}-features"
    return prepare(folder, FOR_FEATURES[name], environment) / "bin/python"


def install_agentloop(checkout, environment):
    """Gives a Python with the checkout as it is now. Only its dependencies are kept from before."""
    # These extras slow `cold`: httpx imports click and h2 if it finds them.
    project = f"{checkout}[mcp,asgi]"
    folder = prepare(ENVIRONMENTS / "agentloop", [project], environment)
    pip_install(folder, ["--reinstall-package", "trio-agentloop", project], environment)
    return folder / "bin" / "python"


def prepare(folder, requirements, environment):
    if not (folder / "ready").exists():
        run_uv(["venv", "--clear", "--python", sys.executable, folder], environment)
        pip_install(folder, requirements, environment)
        (folder / "ready").touch()
    return folder


def pip_install(folder, requirements, environment):
    run_uv(["pip", "install", "--compile-bytecode", "--python", folder, *requirements], environment)


def run_uv(arguments, environment):
    uv = shutil.which("uv", path=Path(sys.executable).parent) or shutil.which("uv")
    if not uv:
        pytest.fail("Making the environments needs uv. Run `nox -s bench`.", pytrace=False)
    subprocess.run([uv, "--quiet", *arguments], check=True, env=environment, timeout=900)


def installed_version(name, python, package=None):
    package = package or PEERS[name].requirements[0].partition("[")[0]
    script = "import importlib.metadata, sys; print(importlib.metadata.version(sys.argv[1]))"
    version = subprocess.check_output([python, "-c", script, package], text=True, timeout=60)
    return f"{package} {version.strip()}"
