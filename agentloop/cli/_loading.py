"""Finding the agent that `module:agent` or `path/to/file.py:agent` names."""

import functools
import importlib
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from .._turn.agent import Agent, team_of
from .._values.errors import ConfigError
from ._text import printable

_FORM = "Name the agent as module:agent or path/to/file.py:agent."
_DOTTED = r"[^\W\d][\w-]*(?:\.[^\W\d][\w-]*)*"
_TARGET = re.compile(rf"(?P<source>{_DOTTED}|.+\.py):(?P<attribute>{_DOTTED})")


def looks_like_target(word: str) -> bool:
    """Whether an argument that could also be a prompt names an agent."""
    match = _TARGET.fullmatch(word)
    return match is not None and (len(word.split()) == 1 or os.path.isfile(match["source"]))


def load_agent(target: str) -> Agent[Any, Any]:
    """Import an agent, or raise `ConfigError`. If the module raises, its traceback is printed."""
    match = _TARGET.fullmatch(target)
    if match is None:
        raise ConfigError(f"{target!r} does not name an agent.", next_action=_FORM)
    source, attribute = match["source"], match["attribute"]
    module = _import(source)
    found: object = module
    for name in attribute.split("."):
        if not hasattr(found, name):
            raise ConfigError(f"{source} has no {attribute!r}.", next_action=_offer(source, module))
        found = getattr(found, name)
    if not isinstance(found, Agent):
        raise ConfigError(
            f"{target} is of type {type(found).__name__}, not an Agent.",
            next_action=_offer(source, module),
        )
    return found


def require_no_deps(target: str, agent: Agent[Any, Any], remedy: str) -> None:
    if team_of(agent).required_deps:
        raise ConfigError(
            f"{target} needs deps of type {agent.deps_type.__name__}, and this command has none.",
            next_action=remedy,
        )


def load_function(target: str) -> Callable[..., Any]:
    """As `load_agent`, for a function."""
    found: Any = None
    if match := _TARGET.fullmatch(target):
        found = _import(match["source"])
        for name in match["attribute"].split("."):
            found = getattr(found, name, None)
    if not callable(found):
        raise ConfigError(
            f"{target!r} does not name a function.",
            next_action="Name it as module:function or path/to/file.py:function.",
        )
    return found  # type: ignore[no-any-return]


def _offer(source: str, module: ModuleType) -> str:
    agents = [f"{source}:{name}" for name, each in vars(module).items() if isinstance(each, Agent)]
    if agents:
        return f"Use {' or '.join(agents)}."
    return f"Put `agent = Agent(...)` at the top level of {source}, and use {source}:agent."


def _import(source: str) -> ModuleType:
    _make_importable(Path.cwd())
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise ConfigError(f"There is no file {source}.", next_action=f"Check the path. {_FORM}")
    try:
        return _import_file(Path(source).resolve()) if is_file else importlib.import_module(source)
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if not is_file and f"{source}.".startswith(f"{missing}."):
            raise ConfigError(
                f"There is no module {missing!r} in {Path.cwd()} or among the installed packages.",
                next_action=f"Run this from the folder that holds it. {_FORM}",
            ) from None
        _print_users_traceback(error)
        raise ConfigError(
            f"Importing {source} raised {type(error).__name__}.",
            next_action="Fix the error in the traceback above.",
        ) from error


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


@functools.cache  # an agent and its deps may be in one file
def _import_file(path: Path) -> ModuleType:
    _make_importable(path.parent)  # for its neighbours, as `python file.py` does
    # Type hints are resolved through sys.modules, but a file called json.py must not replace json.
    name = f"_agent_file_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None  # true of every .py file
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _print_users_traceback(error: Exception) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(
        (__name__, "importlib", "_frozen_importlib")
    ):
        frames = frames.tb_next
    for line in "".join(traceback.format_exception(type(error), error, frames)).splitlines():
        print(printable(line), file=sys.stderr)
