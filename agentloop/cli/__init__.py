"""The `agentloop` command."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from .._values.errors import AgentloopError, ConfigError
from ._options import add_model_options, name_flags
from ._text import printable

__all__ = ["main"]

# As a shell reports death by SIGINT and SIGPIPE.
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="agentloop", description="An LLM agent loop on Trio.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    demo = commands.add_parser(
        "demo",
        help="run two turns side by side and stop one",
        description="Run two turns side by side, with real tools on temporary files, and stop one "
        "midway. Without --model the model is scripted, and needs no key and no network.",
    )
    add_model_options(demo)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code. Command NAME is `run` in the module `_NAME`."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    parser = _parser()
    options = parser.parse_args(argv)
    if options.command is None:
        parser.print_help(sys.stderr)
        return 2
    try:
        return int(importlib.import_module(f"._{options.command}", __name__).run(options))
    except AgentloopError as error:
        print(f"agentloop: {printable(name_flags(error.message))}", file=sys.stderr)
        if error.next_action:
            print(printable(name_flags(error.next_action)), file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        _abandon_stdout()
        return _PIPE_CLOSED
    except OSError as error:
        _abandon_stdout()
        print(f"agentloop: {printable(str(error))}", file=sys.stderr)
        print("Check that the output and TMPDIR can be written, and have room.", file=sys.stderr)
        return 1


def _abandon_stdout() -> None:
    """Python flushes stdout again as it exits, and would complain if that failed."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
