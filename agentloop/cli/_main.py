"""Parsing the command line, and turning what a command raises into its exit code."""

import argparse
import codecs
import importlib
import io
import os
import sys
from collections.abc import Sequence

from .._values.errors import AgentloopError, ConfigError
from ._flags import advice_for, make_parser
from ._terminal import printable

# As a shell reports death by SIGINT and SIGPIPE.
_INTERRUPTED = 130
_PIPE_CLOSED = 141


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
    parser = make_parser()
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
        print(f"agentloop: {printable(error.message)}", file=sys.stderr)
        if advice := advice_for(error):
            print(printable(advice), file=sys.stderr)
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
