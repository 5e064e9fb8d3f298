"""asyncio, uvloop, FastAPI under uvicorn, and pytest-asyncio."""

import signal

import pytest

LOOPS = ["asyncio", "uvloop"]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_script(loop, start, tmp_path):
    """Every block works, warns of nothing, and leaves nothing behind."""
    process = start("-W", "error::ResourceWarning", "service.py", loop, tmp_path)
    assert process.wait(60) == 0
    assert process.log.read_text().split() == ["hanging", "hanging", "[]"]


@pytest.mark.parametrize(("loop", "ending"), [("asyncio", "SIGINT"), ("uvloop", "SIGTERM")])
def test_fastapi(loop, ending, serve, eventually):
    """Routes share the lifespan's blocks. A disconnect and a signal each reap their turns."""
    process, client = serve("-m", "uvicorn", "fastapi_site:app", "--fd={fd}", f"--loop={loop}")
    assert client.get("/everything", params={"port": client.base_url.port}).json() == ["rested"]
    assert client.get("/sync").json() == "rested"
    client.get("/background").raise_for_status()
    with client.stream("GET", "/stream") as response:
        assert "CustomEvent" in response.iter_lines()
    eventually(lambda: len(client.get("/cleaned").json()) == 3)
    process.send_signal(signal.Signals[ending])
    process.wait(60)
    log = process.log.read_text()
    assert "ended: ['cancelled', 'button', 'cancelled', 'shutdown'] []" in log
    assert "Traceback" not in log


def test_pytest_asyncio(start, tmp_path):
    """Fixtures of either scope hold blocks, beside tests on other loops."""
    (settings := tmp_path / "pytest.ini").write_text(
        "[pytest]\nasyncio_default_fixture_loop_scope = function\nfilterwarnings = error\n"
    )
    process = start("-m", "pytest", "-c", settings, "--noconftest", "under_pytest_asyncio.py")
    assert process.wait(120) == 0
    assert "6 passed" in process.log.read_text()
