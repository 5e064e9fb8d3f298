"""Which spelling of a proxy variable counts."""

import pytest

from tests.models.servers import HELLO, agent_at, serving, whole


@pytest.mark.parametrize(
    ("variables", "is_proxied"),
    [
        ({"http_proxy": "{proxy}", "HTTP_PROXY": "{server}"}, True),
        ({"all_proxy": "{proxy}", "ALL_PROXY": "{server}"}, True),
        ({"HTTP_PROXY": "{proxy}", "all_proxy": "{server}"}, True),
        ({"http_proxy": "", "HTTP_PROXY": "{proxy}"}, False),
        ({"https_proxy": "{proxy}"}, False),
        ({"HTTP_PROXY": "{proxy}", "no_proxy": "*", "NO_PROXY": "a.test"}, False),
        ({"HTTP_PROXY": "{proxy}", "no_proxy": "", "NO_PROXY": "*"}, True),
        ({"HTTP_PROXY": "{proxy}", "REQUEST_METHOD": "GET"}, False),
        ({"http_proxy": "{proxy}", "REQUEST_METHOD": "GET"}, True),
    ],
)
async def test_which_variable_counts(variables, is_proxied, monkeypatch):
    """Lower case wins, even when empty. Under CGI, HTTP_PROXY is ignored."""
    async with serving(whole(HELLO)) as proxy, serving(whole(HELLO)) as server:
        for name, value in variables.items():
            monkeypatch.setenv(name, value.format(proxy=proxy.address, server=server.address))
        assert (await agent_at(server.url).run("go")).text == "hello"
    assert (len(proxy.requests), len(server.requests)) == ((1, 0) if is_proxied else (0, 1))
