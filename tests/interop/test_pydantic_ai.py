"""`import_messages` reads what Pydantic AI's own runs and serializer write."""

import asyncio
import json

import pydantic_ai
import pytest
from pydantic_ai import messages as m
from pydantic_ai.models.function import FunctionModel

from agentloop import Citation, ImagePart, ProviderPart, ReasoningPart, UserMessage, import_messages
from tests.wire.test_importing import LINK, PNG, check_damage

IMAGE = m.BinaryContent(PNG.data, media_type=PNG.media_type)
ADAPTER = m.ModelMessagesTypeAdapter


def run_with_retries():
    replies = [
        [m.ThinkingPart("Hm.", signature="s"), m.ToolCallPart("stock", {"count": "x"}, "a")],
        [m.ToolCallPart("stock", '{"count": 0}', "b"), m.ToolCallPart("photo", None, "c")],
        [m.ToolCallPart("stock", {"count": 3}, "d")],
        [m.TextPart("three")],
        [m.TextPart("Three.")],
    ]
    model = FunctionModel(lambda *_: m.ModelResponse(replies.pop(0)), model_name="old")
    agent = pydantic_ai.Agent(model, system_prompt="Old rules.", instructions="Old.", retries=5)

    @agent.tool_plain
    def stock(count: int) -> dict:
        if not count:
            raise pydantic_ai.ModelRetry("Not zero.")
        return {"kind": "binary", "left": count}

    @agent.tool_plain
    def photo() -> list:
        return ["Here.", IMAGE]

    @agent.output_validator
    def check(text: str) -> str:
        if text.islower():
            raise pydantic_ai.ModelRetry("Use a capital.")
        return text

    return asyncio.run(agent.run(["Any tea?", IMAGE, m.CachePoint(), m.ImageUrl(LINK)]))


@pytest.mark.parametrize("form", [ADAPTER.dump_json, ADAPTER.dump_python, list])
def test_a_run_with_media_and_retries(form):
    history = import_messages(form(run_with_retries().all_messages()), "pydantic-ai")
    asked, first, invalid, _, retry, photo, _, stock, _, correction, answer = history
    assert asked == UserMessage(["Any tea?", PNG, f"[image: {LINK}]"])
    assert (first.content[0], first.model) == (ReasoningPart("Hm.", signature="s"), "old")
    assert (invalid.status, "valid integer" in invalid.text) == ("error", True)
    assert (retry.status, retry.name, retry.text) == ("error", "stock", "Not zero.")
    assert (photo.text, photo.content[1]) == ("Here.", ImagePart(PNG.data, "image/png"))
    assert (stock.status, json.loads(stock.text)) == ("ok", {"kind": "binary", "left": 3})
    assert (correction.source, correction.text) == ("correction", "Use a capital.")
    assert answer.text == "Three."


def hosted_and_cut():
    source = m.WebCitationSource("https://example.com", title="T")
    cited = m.Citation([source], anchor=m.ContentCitationAnchor(start=0, end=3))
    parts = [
        m.NativeToolCallPart("web_search", {"query": "tea"}, "w"),
        m.NativeToolReturnPart("web_search", [], "w"),
        m.FilePart(IMAGE),
        m.TextPart("Tea", citations=[cited]),
        *(m.ToolCallPart("pay", {}, each) for each in "abc"),
    ]
    results = [
        m.ToolReturnPart("pay", "Too much.", "a", outcome="denied"),
        m.ToolReturnPart("pay", "Cut.", "b", outcome="interrupted"),
    ]
    last = m.ModelResponse([m.TextPart("I")], finish_reason="length")
    return ADAPTER.dump_json([m.ModelResponse(parts), m.ModelRequest(results), last])


def test_hosted_tools_and_calls_that_did_not_succeed():
    reply, *results, last = import_messages(hosted_and_cut(), "pydantic-ai")
    assert [type(each) for each in reply.content[:3]] == [ProviderPart] * 3
    assert [(x.name, x.arguments) for x in reply.hosted_calls] == [("web_search", {"query": "tea"})]
    assert reply.citations == (Citation("https://example.com", "T", 0, 3),)
    assert [each.status for each in results] == ["error", "interrupted", "interrupted"]
    assert ("denied" in results[0].text, last.finish_reason) == (True, "length")


def test_an_older_releases_retry_prompt():
    call = {"part_kind": "tool-call", "tool_name": "pay", "args": "", "tool_call_id": "a"}
    retry = {"part_kind": "retry-prompt", "content": "No.", "tool_call_id": "a"}
    parts = [{**retry, "tool_name": "pay"}, {**retry, "tool_name": None}]
    data = [{"kind": "response", "parts": [call]}, {"kind": "request", "parts": parts}]
    ADAPTER.validate_python(data)
    _, result, correction = import_messages(data, "pydantic-ai")
    assert (result.status, result.text, correction.source) == ("error", "No.", "correction")


def test_damage_is_reported_with_its_message():
    for export in run_with_retries().all_messages_json(), hosted_and_cut():
        check_damage(json.loads(export), "pydantic-ai")
