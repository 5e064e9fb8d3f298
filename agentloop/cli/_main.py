"""Parsing the command line, and turning what a command raises into its exit code."""

import argparse
import codecs
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

from .._values.errors import AgentloopError, ConfigError
from ._options import add_agent_options, add_model_options, name_flags
from ._store_commands import add_store_commands
from ._text import printable

# As a shell reports death by SIGINT and SIGPIPE.
_INTERRUPTED = 130
_PIPE_CLOSED = 141


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # A script that shortened a flag would break when a later one began the same way.
        super().__init__(allow_abbrev=False, **options)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="agentloop", description="An LLM agent loop on Trio.")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    run = commands.add_parser(
        "run",
        help="answer one prompt",
        usage="%(prog)s [options] [module:agent] [PROMPT] [-]",
        description="Answer one prompt: the answer on stdout, tool activity on stderr.",
        epilog="Exit codes: 0 answered, 1 failed, 2 bad setting, 3 paused, 4 cut off or refused.",
    )
    run.add_argument(
        "words",
        nargs="*",
        metavar="module:agent PROMPT",
        help="the agent, unless --model is enough; the prompt is read from stdin if absent or -",
    )
    add_agent_options(run)
    run.add_argument("--json", action="store_true", help="print each event as a line of JSON")
    chat = commands.add_parser(
        "chat",
        help="hold a conversation",
        description="Hold a conversation. Ctrl-C stops a turn, and Ctrl-D leaves.",
    )
    chat.add_argument("target", nargs="?", metavar="module:agent", help="or use --model")
    add_agent_options(chat)
    chat.add_argument(
        "--history-file", metavar="FILE", help="keep typed prompts here, for later chats to recall"
    )
    add_store_commands(commands.add_parser)
    demo = commands.add_parser(
        "demo",
        help="run two turns side by side and stop one",
        description="Run two turns side by side, with real tools on temporary files, and stop one "
        "midway. Without --model the model is scripted, and needs no key and no network.",
    )
    add_model_options(demo)
    return parser


def _parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    """As `parse_args`, which would refuse the prompt in `run app:agent --json PROMPT`."""
    options, rest = parser.parse_known_args(argv)
    if options.command == "run":
        late = argparse.ArgumentParser(prog="agentloop run", usage=argparse.SUPPRESS)
        late.add_argument("words", nargs="*")
        options.words += late.parse_args(rest).words
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return options


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `agentloop` command, and return its exit code.

    Args:
        argv: The arguments after the program's name; those of this process by default.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # ASCII is what a process gets when nobody chose a locale, as under cron.
            is_chosen = stream.isatty() or os.environ.get("PYTHONIOENCODING")
            is_kept = is_chosen or codecs.lookup(stream.encoding).name != "ascii"
            stream.reconfigure(encoding=None if is_kept else "utf-8", errors="backslashreplace")
    parser = _parser()
    options = _parse(parser, argv)
    if options.version:
        print("agentloop", _version())
        return 0
    if options.command is None:
        parser.print_help(sys.stderr)
        return 2
    try:
        # Command NAME is `run` in the module `_NAME`, so each loads only what it needs.
        return int(importlib.import_module(f"._{options.command}", __package__).run(options))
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


def _version() -> str:
    from importlib import metadata

    try:
        return metadata.version("trio-agentloop")
    except metadata.PackageNotFoundError:
        return "(a source tree, not installed)"


def _abandon_stdout() -> None:
    """Python flushes stdout again as it exits, and would complain if that failed."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
