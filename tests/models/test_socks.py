"""A model behind a SOCKS proxy."""

import pytest
import trio

from agentloop import Agent, ModelError
from agentloop.models import OpenAIChat


async def test_a_socks_proxy_that_hangs_up_is_named(monkeypatch, nursery, mock_clock):
    """The error is a `ModelError` that points at the proxy, not socksio's own."""
    pytest.importorskip("socksio")

    async def hang_up(stream):
        await stream.receive_some()

    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, hang_up, listeners)
    address = f"127.0.0.1:{listeners[0].socket.getsockname()[1]}"
    monkeypatch.setenv("ALL_PROXY", f"socks5://{address}")
    mock_clock.rate = 5  # through the waits between retries
    with pytest.raises(ModelError, match="through the proxy"):
        await Agent(OpenAIChat("m", base_url=f"http://{address}/v1")).run("go")
