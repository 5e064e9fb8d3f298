"""`import_messages` reads what the vendors' SDKs write, as objects, as dumps and as saved JSON."""

import base64
import copy
import json
import subprocess
import sys

import anthropic.types as claude
import pytest
from openai.types import chat, responses

from agentloop import (
    Agent,
    AssistantMessage,
    Citation,
    ConfigError,
    FilePart,
    HistoryError,
    ImagePart,
    ProviderPart,
    ReasoningPart,
    TextPart,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    dump_messages,
    import_messages,
    load_messages,
)
from agentloop.testing import open_model_server
from tests.testing.test_server_formats import MODELS, model_for

PNG = ImagePart(b"\x89PNG\r\n\x1a\n\xff\xfe", "image/png")
PDF = FilePart(b"%PDF-1.4", "application/pdf", name="a.pdf")
PAGE = {"url": "https://example.com", "title": "Café"}
SPAN = {**PAGE, "start_index": 0, "end_index": 6}
LINK = "https://example.com/a.png"


def encoded(part):
    return base64.b64encode(part.data).decode()


def data_url(part):
    return f"data:{part.media_type};base64,{encoded(part)}"


def chat_call(call_id, arguments='{"item":null}'):
    return {
        "id": call_id,
        "type": "function",
        "function": {"name": "stock", "arguments": arguments},
    }


def chat_export():
    def reply(**fields):
        return chat.ChatCompletionMessage.model_validate({"role": "assistant", **fields})

    asked = [
        {"type": "text", "text": "Any tea?"},
        {"type": "image_url", "image_url": {"url": data_url(PNG)}},
        {"type": "file", "file": {"file_data": data_url(PDF), "filename": "a.pdf"}},
        {"type": "image_url", "image_url": {"url": LINK, "detail": "low"}},
    ]
    return [
        {"role": "developer", "content": "Old rules."},
        {"role": "user", "content": asked},
        reply(reasoning_content="Hm.", tool_calls=[chat_call("a")]),
        {"role": "tool", "tool_call_id": "a", "content": "3 left"},
        reply(content="Three.", annotations=[{"type": "url_citation", "url_citation": SPAN}]),
        {"role": "user", "content": "Steal it."},
        reply(refusal="No."),
    ]


def responses_export():
    def reply(**part):
        fields = {"id": "m", "type": "message", "role": "assistant", "status": "completed"}
        return responses.ResponseOutputMessage.model_validate({**fields, "content": [part]})

    asked = [
        {"type": "input_text", "text": "Any tea?"},
        responses.ResponseInputImage(type="input_image", image_url=data_url(PNG), detail="low"),
        responses.ResponseInputFile(type="input_file", file_data=data_url(PDF), filename="a.pdf"),
        responses.ResponseInputImage(type="input_image", image_url=LINK, detail="low"),
    ]
    return [
        {"role": "system", "content": "Old rules."},
        {"role": "user", "content": asked},
        responses.ResponseReasoningItem(
            id="r", type="reasoning", summary=[{"type": "summary_text", "text": "Hm."}]
        ),
        responses.ResponseFunctionToolCall(
            type="function_call", call_id="a", name="stock", arguments='{"item":null}'
        ),
        {"type": "function_call_output", "call_id": "a", "output": "3 left"},
        responses.ResponseFunctionWebSearch(
            id="w",
            type="web_search_call",
            status="completed",
            action={"type": "search", "query": "tea"},
        ),
        reply(type="output_text", text="Three.", annotations=[{"type": "url_citation", **SPAN}]),
        {"role": "user", "content": "Steal it."},
        reply(type="refusal", refusal="No."),
    ]


def anthropic_export():
    def inline(part):
        return {"type": "base64", "media_type": part.media_type, "data": encoded(part)}

    asked = [
        {"type": "text", "text": "Any tea?", "cache_control": {"type": "ephemeral"}},
        {"type": "image", "source": inline(PNG)},
        {"type": "document", "source": inline(PDF), "title": "a.pdf"},
        {"type": "image", "source": {"type": "url", "url": LINK}},
    ]
    calling = [
        claude.ThinkingBlock(type="thinking", thinking="Hm.", signature="s"),
        claude.RedactedThinkingBlock(type="redacted_thinking", data="x"),
        claude.ToolUseBlock(type="tool_use", id="a", name="stock", input={"item": None}),
    ]
    source = {"type": "web_search_result_location", "cited_text": "", "encrypted_index": "", **PAGE}
    answer = [
        claude.ServerToolUseBlock(
            type="server_tool_use", id="w", name="web_search", input={"query": "tea"}
        ),
        claude.WebSearchToolResultBlock(type="web_search_tool_result", tool_use_id="w", content=[]),
        claude.TextBlock(type="text", text="Three.", citations=[source]),
    ]
    answered = {"type": "tool_result", "tool_use_id": "a", "content": "3 left", "is_error": None}
    refusal = claude.Message(
        id="m",
        type="message",
        role="assistant",
        model="claude",
        content=[claude.TextBlock(type="text", text="No.")],
        stop_reason="refusal",
        usage={"input_tokens": 1, "output_tokens": 1},
    )
    return [
        {"role": "user", "content": asked},
        {"role": "assistant", "content": calling},
        {"role": "user", "content": [answered]},
        {"role": "assistant", "content": answer},
        {"role": "user", "content": "Steal it."},
        refusal,
    ]


EXPORTS = {"openai-chat": chat_export, "openai": responses_export, "anthropic": anthropic_export}


def dumped(format, **options):
    return json.dumps(EXPORTS[format](), default=lambda x: x.model_dump(), **options)


@pytest.mark.parametrize("format", EXPORTS)
async def test_an_export_is_read_whole_and_any_model_can_go_on_from_it(format):
    asked, calling, result, answer, _, refusal = history = import_messages(
        EXPORTS[format](), format
    )
    assert asked == UserMessage(["Any tea?", PNG, PDF, f"[image: {LINK}]"])
    assert (type(calling.content[0]), calling.content[0].text) == (ReasoningPart, "Hm.")
    assert calling.calls == (ToolCall("a", "stock", {"item": None}),)
    assert result == ToolResultMessage("a", "stock", "3 left")
    assert (answer.text, answer.citations) == ("Three.", (Citation(*PAGE.values(), 0, 6),))
    searches = [(each.name, each.arguments["query"]) for each in answer.hosted_calls]
    assert searches == [("web_search", "tea")] * (format != "openai-chat")
    endings = [each.finish_reason for each in (calling, answer, refusal)]
    assert (endings, refusal.text) == (["tool_calls", "stop", "refusal"], "No.")
    assert load_messages(dump_messages(history)) == history
    async with open_model_server(lambda request: "Hi.") as server:
        for name in MODELS:
            assert (await Agent(model_for(server, name)).run("go", history=history)).text == "Hi."
            parts = [part for each in server.requests[-1].messages for part in each.content]
            assert not any(isinstance(part, ReasoningPart | ProviderPart) for part in parts)


@pytest.mark.parametrize("format", EXPORTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saved_json_with_null_fields_reads_as_the_objects_do(format, encoding):
    text = dumped(format, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    expected = import_messages(EXPORTS[format](), format)
    assert import_messages(text.encode(encoding), format) == expected
    assert import_messages(f"\ufeff{text}", format) == expected


def test_results_find_their_calls_though_late_stray_or_under_a_used_id():
    def says(call_id, text):
        return {"role": "tool", "tool_call_id": call_id, "content": text}

    history = import_messages(
        [
            says("a", "stray"),
            {"role": "assistant", "tool_calls": [chat_call("a"), chat_call("b", '{"cut')]},
            {"role": "user", "content": "Well?"},
            says("b", "late"),
            says("b", "again"),
            {"role": "assistant", "content": None},
            {"role": "assistant", "tool_calls": [chat_call("a"), chat_call("a")]},
            says("a", "first"),
            says("a", "second"),
            {"role": "assistant", "function_call": {"name": "old", "arguments": "{}"}},
            {"role": "function", "name": "old", "content": "legacy"},
        ],
        "openai-chat",
    )
    calls = [call for each in history for call in getattr(each, "calls", ())]
    results = [each for each in history if isinstance(each, ToolResultMessage)]
    assert [each.id for each in calls] == [each.call_id for each in results]
    assert (len({each.id for each in calls}), calls[1].arguments_json) == (5, '{"cut')
    said = [each.text if each.status == "ok" else each.status for each in results]
    assert said == ["interrupted", "late", "first", "second", "legacy"]
    assert (history[3], len(history)) == (UserMessage("Well?"), 9)


def test_responses_other_calls_and_replies_in_a_row():
    output = [{"stdout": "a.txt", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]
    drawn = {"type": "image_generation_call", "id": "i", "status": "completed", "result": "AA=="}
    calling, sql, shell, one, two = import_messages(
        [
            {"type": "custom_tool_call", "call_id": "a", "name": "sql", "input": "SELECT 1"},
            {"type": "shell_call", "call_id": "b", "action": {"commands": ["ls"]}},
            {"type": "shell_call_output", "call_id": "b", "output": output},
            {"type": "custom_tool_call_output", "call_id": "a", "output": "1"},
            drawn,
            {"role": "assistant", "content": "One."},
            {"role": "assistant", "content": "Tw", "status": "incomplete"},
        ],
        "openai",
    )
    arguments = [{"input": "SELECT 1"}, {"action": {"commands": ["ls"]}}]
    assert [each.arguments for each in calling.calls] == arguments
    assert (sql.name, sql.text, shell.name, json.loads(shell.text)) == ("sql", "1", "shell", output)
    assert one.content == (ProviderPart(drawn), TextPart("One."))
    assert two == AssistantMessage("Tw", finish_reason="length")


def test_a_reply_that_was_saved_as_it_streamed_is_not_whole():
    saved = {"role": "assistant", "content": "Tw", "status": "in_progress"}
    assert import_messages([saved], "openai")[0].finish_reason == "interrupted"


def test_anthropics_documents_and_failed_results():
    text = [{"type": "text", "text": "Tea."}]
    blocks = [
        {"type": "document", "source": {"type": "text", "data": "Thé"}, "context": "A menu."},
        {"type": "document", "source": {"type": "content", "content": text}},
        {"type": "document", "source": {"type": "file", "file_id": "file_1"}, "title": "Menu"},
        {"type": "search_result", "source": "wiki", "title": "T", "content": text},
    ]
    use = {"type": "tool_use", "id": "a", "name": "find", "input": {}}
    failed = {"type": "tool_result", "tool_use_id": "a", "content": blocks, "is_error": True}
    _, result, said = import_messages(
        [{"role": "assistant", "content": [use]}, {"role": "user", "content": [*text, failed]}],
        "anthropic",
    )
    parts = ["A menu.", FilePart("Thé".encode(), "text/plain"), "Tea.", "[document: Menu, file_1]"]
    parts += ["[search result: T, wiki]", "Tea."]
    assert (result, said.text) == (ToolResultMessage("a", "find", parts, status="error"), "Tea.")


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


def check_damage(export, format):
    """With anything in any field, the history can be stored, or the error names the message."""
    for index, message in enumerate(export):
        data = [{"role": "system", "content": "", "kind": "request", "parts": []}] * index
        data.append(message := copy.deepcopy(message))
        for holder, key in list(places_in(message)):
            kept = holder[key]
            for holder[key] in None, 7, "?", [7], [{}], {"a": 1}:
                try:
                    history = import_messages(data, format)
                except HistoryError as error:
                    if error.details["index"] != index or f"Message {index} " not in str(error):
                        raise
                else:
                    assert load_messages(dump_messages(history)) == history
            holder[key] = kept


@pytest.mark.parametrize("format", EXPORTS)
def test_damage_is_reported_with_its_message(format):
    check_damage(json.loads(dumped(format)), format)


@pytest.mark.parametrize("format", [*EXPORTS, "pydantic-ai"])
def test_what_is_not_this_format_is_refused(format):
    others = [dumped(other) for other in EXPORTS if other != format]
    for data in None, "[{", b"\xff", '"text"', {"messages": []}, [7], [object()], [{}], *others:
        with pytest.raises(HistoryError):
            import_messages(data, format)
    assert import_messages("[]", format) == ()


def test_an_unknown_format_is_refused_and_none_is_loaded_unasked():
    with pytest.raises(ConfigError, match="pydantic-ai"):
        import_messages([], "langchain")
    script = "import sys, agentloop; sys.exit('agentloop._wire.readers' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("format", ["openai", "anthropic"])
def test_an_older_chat_call_is_not_lost_under_another_format(format):
    old = {"name": "f", "arguments": "{}"}
    with pytest.raises(HistoryError, match="Chat Completions"):
        import_messages([{"role": "assistant", "content": "Wait.", "function_call": old}], format)
