"""The flags that choose a model."""

import argparse
import os
import re
from typing import TYPE_CHECKING

from .._values.errors import ConfigError

if TYPE_CHECKING:
    from ..models import Model

_FLAGS = {"base_url=": "--base-url", "api_key=": "--api-key-env"}


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", help="a real model: PROVIDER:NAME, or with --base-url the name on that server"
    )
    parser.add_argument(
        "--base-url", metavar="URL", help="an OpenAI-compatible API, usually ending in /v1"
    )
    parser.add_argument(
        "--api-key-env", metavar="NAME", help="the environment variable that holds the key"
    )


def name_flags(next_action: str) -> str:
    """The library's advice names keywords; a user of the command has flags."""
    for keyword, flag in _FLAGS.items():
        next_action = re.sub(rf"\b{keyword}(\.\.\.)?", flag, next_action)
    return next_action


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
    if options.base_url is not None and not names_format:
        return OpenAIChat(options.model, base_url=options.base_url, api_key=key)
    try:
        return make_model(options.model, base_url=options.base_url, api_key=key)
    except ConfigError as error:
        if "providers" not in error.details:
            raise
        forms = ", ".join(f"{provider}:NAME" for provider in error.details["providers"])
        raise ConfigError(
            error.message.replace("model=", "--model "),
            code=error.code,
            next_action=f"Set --model to {forms}, or add --base-url URL for any compatible server.",
        ) from None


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


def _text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"{name!r} is unknown; use one such as cp1251") from None
    return name


def add_loop_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--runs-on",
        choices=["trio", "asyncio"],
        metavar="LOOP",
        default="trio",
        help="trio or asyncio: where your async tools and hooks run (default: %(default)s)",
    )


def add_agent_options(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    add_loop_option(parser)
    parser.add_argument("--instructions", metavar="TEXT", help="the system prompt")
    parser.add_argument(
        "--mcp-config",
        metavar="FILE",
        action="append",
        default=[],
        help="add the tools of the servers in an mcpServers file; may be repeated",
    )
    parser.add_argument(
        "--encoding", metavar="NAME", type=_text_encoding, help="of input with no byte order mark"
    )
