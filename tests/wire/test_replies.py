"""Finding the answer, the tool's name and the sources in what servers really send."""

import json
from dataclasses import dataclass

import httpx
import pytest

from agentloop import Agent, HostedToolCalled, OutputError, ProviderPart, TextDelta
from agentloop._wire.failures import from_response
from agentloop.models import OpenAIResponses
from agentloop.testing import ScriptedModel
from tests.wire.harness import chunk, read, sse
from tests.wire.test_responses import event, stream

A, B = "https://a.example/", "https://b.example/"


@dataclass
class Verdict:
    ok: bool


def decoded(format, body):
    """The message, each source with the words it supports, and the hosted calls."""
    reply, error = read([body], format=format)
    assert error is None
    message = reply.to_message()
    cited = [(each.url, message.text[each.start : each.end]) for each in message.citations]
    calls = [(e.name, e.arguments) for e in reply.unsent if isinstance(e, HostedToolCalled)]
    return message, cited, calls


def said(*texts, notes=(), **fields):
    content = [{"type": "output_text", "text": text, "annotations": notes} for text in texts]
    return {"type": "message", "content": content, **fields}


def candidate(*parts, **fields):
    return {"candidates": [{"content": {"parts": parts}, **fields}]}


@pytest.mark.parametrize(
    ("kind", "text", "wanted"),
    [
        (Verdict, 'Here it is: {"ok": true}', Verdict(True)),
        (Verdict, 'For {name}, a 5" nail [1]:\n{"ok": false}\nAnything else?', Verdict(False)),
        (list[str], 'Sure. {"value": ["}", "\\"["]}', ["}", '"[']),
        (Verdict, 'It is {"ok": true}. Bye.', Verdict(True)),
        (Verdict, 'I sent {"q": 1}.\n```json\n{"ok": true}\n```', Verdict(True)),
        (list[int], "The primes: [2, 3].", [2, 3]),
    ],
)
async def test_json_amid_prose_is_the_answer(kind, text, wanted):
    result = await Agent(ScriptedModel(text), output=kind).run("go")
    assert result.output == wanted


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (Verdict, 'Either {"ok": true} or {"ok": false}.'),
        (Verdict, "Not {\"ok\": true} but {'ok': False}"),
        (Verdict, 'Not {"ok": true} but {"ok": fal'),
        (Verdict, 'So: {"first": {"ok": true}, oops}'),
        (Verdict, 'So: [{"ok": true}]'),
        (Verdict, 'The form:\n```json\n{"ok": true}\n```\nMy answer: {"ok": false}'),
        (list[int], "The form:\n```json\n[1, 2]\n```\nMy answer: [3, 4]"),
        (Verdict, 'I cannot say {"ok": true} without the file.'),
        (list[str], 'There was nothing in row["names"].'),
        (list[str], 'I found none. See ["Names"](https://a.example/).'),
        (list[int], "I cannot say. [1]"),
        (list[int], "They lie in [0, 1], I think."),
    ],
)
async def test_an_answer_is_never_guessed(kind, text):
    with pytest.raises(OutputError):
        await Agent(ScriptedModel(lambda _: text), output=kind).run("go")


async def test_partial_output_starts_after_a_sentence():
    model = ScriptedModel(["Here [1] it is: ", '{"value": ["a", ', '"b"]} Enjoy.'])
    async with Agent(model, output=list[str]).open_turn("go") as turn:
        seen = [turn.partial_output() async for each in turn if isinstance(each, TextDelta)]
    assert seen == [None, ["a"], ["a", "b"]]


@pytest.mark.parametrize("base_url", ["https://api.openai.com/v1", "https://gateway.example/v1"])
async def test_commentary_is_shown_but_is_no_part_of_a_typed_answer(base_url):
    remark = said('{"ok": false}', id="a", phase="commentary")
    body = sse(
        event("output_item.added", item={**remark, "content": []}, output_index=0),
        event("output_text.delta", delta='{"ok": ', item_id="a"),
        event("output_text.delta", delta="false}", item_id="a"),
    ) + stream(remark, said('{"ok": true}', id="b", phase="final_answer"))
    headers = {"content-type": "text/event-stream"}
    transport = httpx.MockTransport(lambda _: httpx.Response(200, content=body, headers=headers))
    async with httpx.AsyncClient(transport=transport) as client:
        model = OpenAIResponses("m", api_key="k", base_url=base_url, client=client)
        async with Agent(model, output=Verdict).open_turn("go") as turn:
            seen = [
                (e.phase, turn.partial_output()) async for e in turn if isinstance(e, TextDelta)
            ]
    assert seen == [("commentary", None), ("commentary", None), (None, {"ok": True})]
    assert (turn.result.output, turn.result.usage.requests) == (Verdict(True), 1)


@pytest.mark.parametrize(
    "name",
    [
        "get-it<|channel|>commentary",
        "assistant<|channel|>commentary to=functions.get-it <|constrain|>json",
        "functions.get-it:0",
        "[TOOL_CALLS]get-it[ARGS]",
        "<tool_call>get-it\n",
        "function<\uff5ctool\u2581sep\uff5c>get-it",
    ],
)
def test_control_tokens_leave_a_name(name):
    def fragment(**function):
        return chunk(tool_calls=[{"index": 0, "function": function}])

    end = (fragment(arguments="{}"), chunk("tool_calls"))
    item = {"type": "function_call", "call_id": "c", "name": name, "arguments": "{}"}
    added = event("output_item.added", item=item, output_index=0)
    for format, body in (
        ("chat", sse(fragment(name=name), fragment(name=name), *end)),
        ("chat", sse(fragment(name=name[:12]), fragment(name=name[12:]), *end)),
        ("responses", sse(added, added) + stream(item)),
    ):
        assert [call.name for call in decoded(format, body)[0].calls] == ["get-it"]


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        ("tokens in request more than max tokens allowed", "context_overflow"),
        ("The prompt has more than the maximum number of tokens", "context_overflow"),
        ("Total tokens (9000) exceed the limit of 8192", "context_overflow"),
        ("Request tokens exceed your limit per minute", "bad_request"),
        ("Bad request: max_tokens is greater than the maximum allowed tokens", "bad_request"),
    ],
)
def test_wordings_of_an_overflow(words, kind):
    assert from_response(400, {}, json.dumps({"error": {"message": words}}).encode()).kind == kind


def test_chat_sources_come_from_any_chunk_and_once():
    note = {"url_citation": {"url": A, "title": "A", "start_index": 3, "end_index": 7}}
    search = {"index": 0, "type": "search", "arguments": '{"query": "tides"}'}
    body = sse(
        chunk(executed_tools=[search]),
        chunk(executed_tools=[{**search, "output": "Noon."}]),
        chunk(content="At "),
        chunk(content="noon", annotations=[note, 7]),
        {**chunk(content="."), "citations": [A, B, "javascript:x"]},
        {**chunk("stop"), "citations": [A, B], "search_results": [{"url": B, "title": "B"}]},
    )
    message, cited, calls = decoded("chat", body)
    assert (cited, calls) == ([(A, "noon"), (B, "")], [("web_search", {"query": "tides"})])
    assert [each.title for each in message.citations] == ["A", "B"]


def test_chat_images_and_speech_are_kept():
    image, audio = {"image_url": {"url": "data:,"}}, {"transcript": "A cat.", "data": "AAAA"}
    message, _, _ = decoded("chat", sse(chunk(images=[image]), chunk("stop", audio=audio)))
    assert message.text == "A cat."
    assert message.content[-1] == ProviderPart({"images": [image], "audio": [audio]})


def test_responses_reports_only_the_calls_that_the_provider_ran():
    note = {"type": "url_citation", "url": A, "start_index": 0, "end_index": 3}
    body = stream(
        {"type": "web_search_call", "id": "1", "action": {"query": "q", "sources": [{"url": B}]}},
        {"type": "mcp_list_tools", "id": "2"},
        {"type": "mcp_call", "id": "3", "name": "roll", "arguments": '{"sides": 6}'},
        {"type": "code_interpreter_call", "id": "4", "code": "1 + 1"},
        {"type": "computer_call", "id": "5", "call_id": "c", "action": {"type": "wait"}},
        said("One. ", "Two.", notes=[note], id="6"),
        citations=[B],
    )
    _, cited, calls = decoded("responses", body)
    assert cited == [(A, "One"), (A, "Two"), (B, "")]
    assert calls == [
        ("web_search", {"query": "q"}),
        ("roll", {"sides": 6}),
        ("code_interpreter", {"code": "1 + 1"}),
    ]


def test_gemini_spans_are_in_characters_and_a_search_is_told_once():
    def grounding(url, index, **segment):
        support = {"segment": segment, "groundingChunkIndices": [index, 9]}
        found = {"groundingChunks": [{"web": {"uri": url}}], "groundingSupports": [support]}
        return {**found, "webSearchQueries": ["", "q"]}

    body = sse(
        candidate({"toolCall": {"toolType": "GOOGLE_SEARCH_WEB", "args": {"queries": ["q"]}}}),
        candidate({"text": "Hm.", "thought": True}),
        candidate({"text": "20°C. "}, groundingMetadata=grounding(A, 0, endIndex=5)),
        candidate({"executableCode": {"code": "1"}}),
        candidate(
            {"text": "Dry."},
            groundingMetadata=grounding(B, 1, partIndex=1, endIndex=3, text="Dry"),
            citationMetadata={"citationSources": [{"uri": A, "startIndex": 7, "endIndex": 11}]},
            finishReason="STOP",
        ),
    )
    _, cited, calls = decoded("gemini", body)
    assert cited == [(A, "20°C"), (B, "Dry"), (A, "Dry.")]
    assert calls == [("web_search", {"queries": ["q"]}), ("code_execution", {"code": "1"})]
