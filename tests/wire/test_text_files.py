"""A text file reaches the model as the text that its author saved."""

import pytest

from agentloop import Agent, FilePart
from agentloop.models import OpenAIChat
from agentloop.testing import open_model_server

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("text", ["café;5 €", ""])
async def test_a_text_file_however_it_was_saved(text, encoding):
    """No byte order mark is left in it."""
    async with open_model_server("Done.") as server:
        agent = Agent(OpenAIChat("m", base_url=server.base_url))
        await agent.run([FilePart(text.encode(encoding), "text/csv", name="a.csv")])
    assert server.requests[0].messages[0].text == f"[File: a.csv]\n{text}"
