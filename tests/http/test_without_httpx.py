"""The direct transport loads no httpx, yet reads a URL as httpx does."""

import sys

import httpx
import pytest
import trio

from agentloop._http.values import URL
from tests.http.peers import OK, linked, says

PROGRAM = """
import sys
from agentloop import Agent, ModelError
from agentloop.models import OpenAIChat, Retry

agent = Agent(OpenAIChat("m", base_url=sys.argv[1], retry=Retry(attempts=1)))
for _ in range(3):
    try:
        print(agent.run_sync("Hello").text)
    except ModelError as error:
        print(error.kind)
print(sorted({"httpx", "httpcore"} & set(sys.modules)))
"""


async def test_direct_request_loads_no_httpx(context):
    reply = b'data: {"choices":[{"delta":{"content":"Hi"},"finish_reason":"stop"}]}\n\n'
    answers = (
        says(OK + b"Content-Type: text/event-stream\r\n\r\n" + reply, then="close"),
        says(b"HTTP/1.1 401 No\r\n\r\n", then="close"),
        says(b"Not HTTP", then="close"),
    )
    async with linked(*answers, context=context, patience=60) as link:
        command = [sys.executable, "-c", PROGRAM, str(link.url)]
        done = await trio.run_process(command, capture_stdout=True)
    assert done.stdout.split() == [b"Hi", b"auth", b"network", b"[]"]


@pytest.mark.parametrize(
    "text",
    [
        "https://Example.COM:443",
        "http://a_b:443/v1//x/./y/../../z/..",
        "http://[::1]:8080/../a:b%2Fc/%zz?k=%41&é={`}?#part",
        "https://Faß.de/模型",
        "https://xn--fa-hia.de/",
        "https://www.bücher.example./",
        "http://h/{0}?{0}".format("".join(c for c in map(chr, range(32, 127)) if c not in "?#")),
    ],
)
def test_url_is_spelt_as_httpx_spells_it(text):
    ours = URL.parse(text)
    for theirs in httpx.URL(text), httpx.URL(str(ours)):
        assert (ours.host, ours.ascii_host) == (theirs.host, theirs.raw_host.decode())
        assert (ours.netloc, ours.target) == (theirs.netloc.decode(), theirs.raw_path.decode())


@pytest.mark.parametrize("rest", ["1.2.3.256", "01.2.3.4", "[::g]", "☃.net", "h/a\nb", "h:x", ""])
def test_invalid_url_is_refused(rest):
    with pytest.raises(ValueError):
        URL.parse(f"http://{rest}")
