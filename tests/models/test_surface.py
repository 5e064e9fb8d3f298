"""What users build on: `make_model`, wrapping a model, and what a model leaves behind."""

import subprocess
import sys

import pytest

from agentloop import Agent, ConfigError, Limits, ModelError, PayloadTooLargeError
from agentloop.models import Anthropic, Fallback, OpenAIChat, Retry, make_model
from agentloop.testing import ScriptedModel
from tests.models.servers import HELLO, serving, whole


def test_make_model_joins_a_name_with_a_url_and_key():
    """It gives what the class would, and refuses what Agent would."""
    options = {"base_url": "http://127.0.0.1:1", "api_key": "key"}
    assert make_model("anthropic:m", **options) == Anthropic("m", provider="anthropic", **options)
    assert make_model("ollama:m:7b") == Agent("ollama:m:7b").model
    for bad in ("m", "nobody:m", None):
        with pytest.raises(ConfigError):
            make_model(bad)


async def test_wrapper_must_pass_on_its_reply():
    """A shipped model works inside another, and names the remedy if given some other reply."""

    class Wrapper:
        name = "wrapper"
        stand_in = None

        async def respond(self, request, reply):
            await inner.respond(request.replace(instructions="Hi"), self.stand_in or reply)

    async with serving(whole(HELLO)) as server:
        inner, wrapper = OpenAIChat("m", base_url=server.url), Wrapper()
        assert (await Agent(wrapper).run("go")).text == "hello"
        wrapper.stand_in = object()
        with pytest.raises(ConfigError, match="cannot write into"):
            await Agent(wrapper).run("go")


async def test_fallback_moves_on_from_a_server_that_forbids_a_retry():
    """Not asking this model again is no reason not to ask the next."""
    down = ScriptedModel(ModelError("Down.", kind="server", retryable=False), retry=Retry())
    assert (await Agent(Fallback(down, ScriptedModel("up"))).run("go")).text == "up"
    assert len(down.requests) == 1


SEARCH_THE_HEAP = """
import gc, secrets, trio
from agentloop import Agent
from agentloop.models import OpenAIChat
from agentloop.testing import open_model_server

password = secrets.token_hex()

def is_held():
    gc.collect()
    held = (item for holder in gc.get_objects() for item in gc.get_referents(holder))
    return any(type(item) is str and password in item[1:] for item in held)

async def use_model():
    async with open_model_server("hello", record=False) as server:
        url = f"{server.base_url.replace('://', f'://user:{password}@')}?key={password}"
        model = OpenAIChat("m", base_url=url)
        await Agent(model).run("go")
    return model

model = trio.run(use_model)
print(is_held())
del model
print(is_held())
"""


def test_url_credentials_go_with_their_model():
    """No cache, ours or the standard library's, keeps a password or a query."""
    # In a process of its own, whose heap is small.
    command = [sys.executable, "-c", SEARCH_THE_HEAP]
    assert subprocess.check_output(command, text=True, timeout=120).split() == ["True", "False"]


async def test_a_request_that_is_too_large_names_its_limit():
    async with serving(whole(HELLO)) as server:
        agent = Agent(OpenAIChat("m", base_url=server.url), limits=Limits(max_request_bytes=10))
        with pytest.raises(PayloadTooLargeError) as caught:
            await agent.run("go")
    assert caught.value.details["setting"] == "max_request_bytes"
