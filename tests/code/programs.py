"""What the tests of code mode share."""

import contextlib
import os
import textwrap
from pathlib import Path

from agentloop import Agent, ToolResultMessage
from agentloop.code import CodeMode
from agentloop.testing import Call, ScriptedModel


async def price(item: int) -> int:
    """Give an item's price in cents."""
    return item * 10


async def echo(value: object = None) -> object:
    return value


def writer(code, **options):
    """A model that runs this program, as the call "run", and then says "done"."""

    def reply(request):
        if getattr(request.messages[-1], "call_id", None) == "run":
            return "done"
        return Call("run_code", {"code": textwrap.dedent(code)}, id="run")

    return ScriptedModel(reply, **options)


def coder(code, *tools, **options):
    return Agent(writer(code), tools=[CodeMode(tools)], **options)


def outcome(result):
    """The program's status and text."""
    results = [x for x in result.messages if isinstance(x, ToolResultMessage)]
    return next((x.status, x.text) for x in results if x.call_id == "run")


def asked(result):
    return [call for call in result.pending if call.kind != "waiting"]


def sandboxes():
    """The ids of this process's Monty workers, dead ones that nobody has reaped included."""
    found = set()
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            name, _, rest = path.read_text().rpartition(")")
            if "monty" in name and int(rest.split()[1]) == os.getpid():
                found.add(int(path.parent.name))
    return found
