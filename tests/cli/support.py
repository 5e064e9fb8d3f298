"""The command in this process, for tests to which a process of its own would add nothing."""

import contextlib
import io
import logging
import os
import sys
from pathlib import Path

import pytest

from agentloop.cli import main


@contextlib.contextmanager
def piped_stdin(data):
    """`chat` reads the descriptor itself. The data must fit in a pipe."""
    reader, writer = os.pipe()
    os.write(writer, data)
    os.close(writer)
    saved = os.dup(0)
    os.dup2(reader, 0)
    try:
        with open(reader, encoding="utf-8") as stdin, pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "stdin", stdin)
            yield
    finally:
        os.dup2(saved, 0)
        os.close(saved)


def command(*arguments, stdin=b""):
    """The exit code, stdout and stderr. Modules in the current folder are imported afresh."""
    out, err = io.StringIO(), io.StringIO()
    with piped_stdin(stdin), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdout", out)
        patch.setattr(sys, "stderr", err)
        patch.setattr(sys, "path", sys.path[:])
        patch.setattr(logging.root, "handlers", [])  # pytest's would keep logs off stderr
        try:
            code = main(arguments)
        except SystemExit as refusal:
            code = refusal.code
        finally:
            for file in Path().glob("*.py"):
                sys.modules.pop(file.stem, None)
    return code, out.getvalue(), err.getvalue()
