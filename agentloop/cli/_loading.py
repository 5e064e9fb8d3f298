"""The agent, model and functions that a command's arguments name."""

import argparse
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
from typing import TYPE_CHECKING, Any

from .._turn.agent import Agent, team_of
from .._values.checks import takes_arguments
from .._values.errors import ConfigError
from ._flags import MODEL_FLAGS
from ._input import decode_argument
from ._terminal import printable

if TYPE_CHECKING:
    from ..models import Model

_FORM = "Name the agent as module:agent or path/to/file.py:agent."
_DOTTED = r"[^\W\d][\w-]*(?:\.[^\W\d][\w-]*)*"
_TARGET = re.compile(rf"(?P<source>{_DOTTED}|.+\.py):(?P<attribute>{_DOTTED})")


def choose_agent(
    target: str | None, options: argparse.Namespace, made: Agent[Any, Any] | None = None
) -> Agent[Any, Any]:
    """`made` is the agent that the target gave, if that is a function. All its models go."""
    model = choose_model(options)
    if target is not None:
        remedy = (
            "Name an agent without deps_type=, whose tools hold what they need, "
            "or call agent.run(prompt, deps=...) from a script."
        )
        agent = load_agent(target, remedy, made)
        if model is not None:
            agent = agent.replace_models(model) if made else agent.replace(model=model)
    elif model is not None:
        agent = Agent(model)
    else:
        raise ConfigError(
            "There is no agent to run.",
            next_action="Name one as module:agent, or pass --model PROVIDER:NAME.",
        )
    if options.instructions is not None:
        agent = agent.replace(instructions=decode_argument(options.instructions, options.encoding))
    return agent


def choose_model(options: argparse.Namespace) -> "Model | None":
    """The model that the flags name, if they name one."""
    if options.model is None:
        if options.base_url is not None or options.api_key_env is not None:
            raise ConfigError(
                "--base-url and --api-key-env need a model.",
                next_action="Add --model NAME, or leave them out.",
            )
        return None

    from ..models import OpenAIChat, make_model

    key = ... if options.api_key_env is None else _read_key(options.api_key_env)
    # Only a format's name is a prefix here: "mistral:7b" is also a model on a local server.
    names_format = options.model.startswith(
        ("openai:", "openai-chat:", "anthropic:", "bedrock:", "gemini:", "vertex:")
    )
    try:
        if options.base_url is not None and not names_format:
            return OpenAIChat(options.model, base_url=options.base_url, api_key=key)
        return make_model(options.model, base_url=options.base_url, api_key=key)
    except ConfigError as error:
        if forms := ", ".join(f"{each}:NAME" for each in error.details.get("providers", ())):
            error.next_action = (
                f"Set --model to {forms}, or add --base-url URL for any compatible server."
            )
        else:
            error.next_action += f" {MODEL_FLAGS}"
        raise


def _read_key(variable: str) -> str:
    if key := os.environ.get(variable, "").strip():
        return key
    # Anything but a usual variable name may be the key itself, passed by mistake.
    is_name = re.fullmatch(r"[A-Z_][A-Z0-9_]{0,39}", variable)
    what = f"The variable {variable}" if is_name else "The variable that --api-key-env names"
    raise ConfigError(
        f"{what} is not set, or is empty.",
        next_action="Export the key in a variable, and give --api-key-env its name, not the key.",
    )


def looks_like_target(word: str) -> bool:
    """Whether an argument that could also be a prompt names an agent."""
    match = _TARGET.fullmatch(word)
    return match is not None and (len(word.split()) == 1 or os.path.isfile(match["source"]))


def _find(target: str, kind: str) -> tuple[Any, str, ModuleType]:
    """What it names, or `None`, and where. If the module raises, its traceback is printed."""
    if not (match := _TARGET.fullmatch(target)):
        raise ConfigError(
            f"{target!r} does not name {'an' if kind == 'agent' else 'a'} {kind}.",
            next_action=_FORM.replace("agent", kind),
        )
    found: Any
    found = module = _import(match["source"])
    for name in match["attribute"].split("."):
        found = getattr(found, name, None)
    return found, match["source"], module


def load_agent(
    target: str, deps_remedy: str | None, made: Agent[Any, Any] | None = None
) -> Agent[Any, Any]:
    """With a `deps_remedy`, the command has no deps, and refuses an agent that needs them."""
    agent, source, module = _find(target, "agent")
    agent = made or agent
    if not isinstance(agent, Agent):
        raise ConfigError(
            f"{source} has no {target.rpartition(':')[2]!r}."
            if agent is None
            else f"{target} is of type {type(agent).__name__}, not an Agent.",
            next_action=_offer(source, module),
        )
    if deps_remedy and team_of(agent).required_deps:
        raise ConfigError(
            f"{target} needs deps of type {agent.deps_type.__name__}, and this command has none.",
            next_action=deps_remedy,
        )
    return agent


def find_agent_function(target: str) -> Callable[[Path], Any] | None:
    found = _find(target, "agent")[0]
    return found if callable(found) and takes_arguments(found, 1) else None


def load_deps_function(target: str) -> Callable[..., Any]:
    function: Callable[..., Any] = _find(target, "function")[0]
    if not (callable(function) and takes_arguments(function, 1)):
        raise ConfigError(
            f"--deps {target} does not name a function of one argument.",
            next_action="Name a function with one parameter, for the turn's metadata.",
        )
    return function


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
