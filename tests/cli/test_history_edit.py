"""`agentloop history` while the conversation changes."""

import io
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

from agentloop.cli import main
from tests.store.conformance import ECHO, run, serving


@pytest.mark.parametrize("keep", [0, None], ids=["edit", "new turn"])
def test_two_versions_are_never_joined(tmp_path, monkeypatch, capsys, keep):
    """The change comes just after the first page is printed."""

    async def say(first, second, keep=None):
        async with serving(tmp_path / "chat.db") as scheduler:
            await run(scheduler, ECHO, first, conversation_id="c", keep=keep)
            await run(scheduler, ECHO, second, conversation_id="c")

    class Screen(io.StringIO):
        def write(self, text):
            if "old one" in text:
                with ThreadPoolExecutor() as other:
                    other.submit(trio.run, say, "new one", "new two", keep).result()
            return super().write(text)

    trio.run(say, "old one", "old two")
    monkeypatch.setattr(sys, "stdout", screen := Screen())
    status = main(["history", "c", "--store", str(tmp_path / "chat.db"), "--page-size=2"])
    rows = screen.getvalue().splitlines()
    if keep is None:
        assert (status, len(rows)) == (0, 8)
    else:
        assert status and len(rows) == 2 and "read it again" in capsys.readouterr().err
