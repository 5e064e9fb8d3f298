"""A real kernel, driven as a notebook drives it."""

from pathlib import Path

import pytest
from jupyter_client import KernelManager


@pytest.fixture
def cell(tmp_path, monkeypatch):
    """Runs code, and gives the words that it printed, then the name of what it raised."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager = KernelManager(connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel(cwd=Path(__file__).parent)
    client = manager.client()

    def cell(code, interrupt=False):
        printed = []

        def note(message):
            text = message["content"].get("text", "")
            printed.extend(word for word in text.split() if word != "hanging")
            if interrupt and "hanging" in text:
                manager.interrupt_kernel()
                client.kernel_info()  # ipykernel's signal handler does not wake an idle loop

        reply = client.execute_interactive(code, output_hook=note, timeout=60, stop_on_error=False)
        print(*reply["content"].get("traceback", []), sep="\n")
        return printed + list(filter(None, [reply["content"].get("ename")]))

    try:
        client.start_channels()
        client.wait_for_ready(60)
        assert cell("import contextlib, service; from service import agent, cleaned") == []
        yield cell
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_blocks_held_across_cells(cell, tmp_path):
    """One cell enters them, others use them or are interrupted, and the last leaves them."""
    assert cell("stack = contextlib.AsyncExitStack()") == []
    enter = f"held = await stack.enter_async_context(service.open_service({str(tmp_path)!r}))"
    assert cell(enter) == []
    assert cell("await service.use_everything(held, 'first')") == []
    assert cell("await held.agent.run('hang')", interrupt=True) == ["CancelledError"]
    assert cell("print(*cleaned[2:])") == ["cancelled"]
    assert cell("await service.use_everything(held, 'second')") == []
    assert cell("await stack.aclose(); print(service.left_behind())") == ["[]"]


@pytest.mark.parametrize(
    ("code", "raised"),
    [
        ("await agent.run('hang')", "CancelledError"),
        ("agent.run_sync('hang')", "KeyboardInterrupt"),
    ],
)
def test_interrupt(code, raised, cell):
    """The cell ends once its tool has cleaned up, and the next cell's turn runs."""
    watched = f"try:\n    {code}\nfinally:\n    print(*cleaned, service.left_behind())"
    assert cell(watched, interrupt=True) == ["cancelled", "[]", raised]
    assert cell("print((await agent.run('nap')).text)") == ["rested"]
