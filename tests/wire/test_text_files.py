"""A text file reaches the model as the text that its author saved."""

import pytest

from agentloop import Agent, FilePart
from agentloop.models import OpenAIChat
from agentloop.testing import open_model_server

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("text", ["café;5 €", ""])
async def test_a_text_file_however_it_was_saved(text, encoding):
    """No byte order mark is left in it."""
    async with open_model_server("Done.") as server:
        agent = Agent(OpenAIChat("m", base_url=server.base_url))
        await agent.run([FilePart(text.encode(encoding), "text/csv", name="a.csv")])
    assert server.requests[0].messages[0].text == f"[File: a.csv]\n{text}"


JAPANESE = "こんにちは、世界。これは日本語で書かれた請求書です。"


async def sent(data, charset=None):
    async with open_model_server("Done.") as server:
        agent = Agent(OpenAIChat("m", base_url=server.base_url))
        await agent.run([FilePart(data, "text/plain", name="a", charset=charset)])
    return server.requests[0].messages[0].text


@pytest.mark.parametrize("charset", ["shift_jis", "iso2022_jp", "utf-16-be"])
async def test_a_charset_is_obeyed(charset, caplog):
    """Even if the bytes have seven bits, and so would pass for UTF-8."""
    text = await sent(JAPANESE.encode(charset), charset)
    assert (text, caplog.text) == (f"[File: a]\n{JAPANESE}", "")


@pytest.mark.parametrize("data", [JAPANESE.encode("shift_jis"), "ab".encode("utf-16-be")])
async def test_an_unknown_encoding_does_not_pass_for_text(data, caplog, monkeypatch):
    """The model and the log are told, and no installed guesser is asked."""
    monkeypatch.setattr("bs4.dammit._chardet_dammit", lambda data: "shift_jis")
    assert "this text is damaged" in await sent(data)
    assert "charset=" in caplog.text
