"""One host serves many models, and a conversation goes on whichever of them is asked."""

import json

import httpx
import pytest

from agentloop import Agent, AssistantMessage, ConfigError, ModelError, UserMessage
from agentloop._wire.rules import rules_for
from agentloop.models import OpenAIChat, OpenAIResponses, Retry, WebSearch
from tests.wire.harness import DONE, FORMATS, SSE, chunk, play, sse
from tests.wire.test_provider_rules import look, request_to

SEARCH = {"type": "web_search_call", "id": "ws", "status": "completed", "action": {}}
IMAGE = {"type": "image_generation_call", "id": "ig", "status": "completed", "result": "aGk="}
CODE = {"type": "code_interpreter_call", "id": "ci", "container_id": "cntr", "code": "1"}
TEXT = {"type": "message", "id": "m", "content": [{"type": "output_text", "text": "Hi."}]}


def items(*output):
    done = {"type": "response.output_item.done"}
    events = [{**done, "output_index": n, "item": item} for n, item in enumerate(output)]
    return sse(*events, {"type": "response.completed"})


THOUGHTS = {
    "chat": sse(chunk(reasoning="PRIVATE"), chunk("stop", content="Hi.")),
    "responses": items({"type": "reasoning", "id": "rs", "encrypted_content": "PRIVATE"}, TEXT),
    "gemini": FORMATS["gemini"].last_reply.replace(
        b'"text"', b'"thoughtSignature":"PRIVATE","text"'
    ),
    "anthropic": FORMATS["anthropic"].last_reply.replace(
        b"[", b'[{"type": "thinking", "thinking": "Hm.", "signature": "PRIVATE"},'
    ),
}


@pytest.mark.parametrize(
    ("format", "writer", "reader", "is_sent"),
    [
        ("chat", "openai/gpt-oss-120b", "llama-3.3-70b", False),
        ("chat", "anthropic/claude-sonnet-4.6", "google/gemini-3-pro", False),
        ("chat", "mine", "mine", True),
        ("responses", "gpt-5", "gpt-5-mini", True),
        ("responses", "gpt-5", "gpt-4.1", False),
        ("responses", "gpt-5", "grok-4", False),
        ("gemini", "gemini-3-flash", "gemini-3.1-pro", True),
        ("gemini", "gemini-3-flash", "gemma-4", False),
        ("anthropic", "claude-opus-4-6", "claude-haiku-4-5", True),
        ("anthropic", "kimi-k2", "claude-haiku-4-5", False),
    ],
)
async def test_reasoning_goes_only_to_models_that_take_it(format, writer, reader, is_sent):
    """The host is the same throughout."""
    history = (await play([THOUGHTS[format]], format=format, name=writer)).result.messages
    assert ("PRIVATE" in str(await request_to(format, reader, history=history))) == is_sent


def served(kind, answer, sent, name="m", **options):
    """`answer` gives a stream, or the text of a refusal."""

    def respond(request):
        sent.append(json.loads(request.content))
        if isinstance(given := answer(sent[-1]), str):
            return httpx.Response(400, json={"error": {"message": given}})
        return httpx.Response(200, headers={"content-type": SSE}, content=given)

    client = httpx.AsyncClient(transport=httpx.MockTransport(respond))
    return kind(
        name, base_url="http://127.0.0.1:1", client=client, retry=Retry(attempts=1), **options
    )


async def test_a_wrapped_model_gets_its_own_reasoning():
    """Its replies bear the wrapper's name."""
    sent = []

    class Wrapper:
        name = "wrapper"
        respond = served(OpenAIChat, lambda _: THOUGHTS["chat"] + DONE, sent).respond

    agent = Agent(Wrapper())
    await agent.run("Again.", history=(await agent.run("Hi.")).messages)
    assert sent[1]["messages"][1]["reasoning"] == "PRIVATE"


@pytest.mark.parametrize(
    ("format", "field", "said"),
    [
        ("chat", "stream_options", "Unknown field: stream_options"),
        ("chat", "stream_options", "Extra inputs are not permitted"),
        ("chat", "max_completion_tokens", "max_completion_tokens: Extra inputs are not permitted"),
        ("responses", "include", "Encrypted content is not supported with this model."),
    ],
)
async def test_a_refused_field_of_ours_is_left_out_from_then_on(format, field, said):
    """The limit on tokens still holds. A field that the user gave is never dropped."""
    sent, wire, options = [], FORMATS[format], {"provider": "azure", "max_tokens": 77}

    def answer(body):
        return said if field in body else wire.last_reply

    agent = Agent(served(wire.model, answer, sent, **options))
    assert [(await agent.run("Hi.")).output for _ in range(2)] == ["Done."] * 2
    assert [field in body for body in sent] == [True, False, False]
    assert 77 in sent[-1].values()
    with pytest.raises(ModelError):
        await Agent(served(wire.model, answer, sent, extra_body={field: 1}, **options)).run("Hi.")


async def test_a_guess_that_did_not_help_is_forgotten():
    """Or one bad request would cost every later one its usage."""
    sent = []
    agent = Agent(served(OpenAIChat, lambda _: "Extra inputs are not permitted", sent))
    for _ in range(2):
        with pytest.raises(ModelError):
            await agent.run("Hi.")
    assert ["stream_options" in body for body in sent] == [True, False] * 2


async def test_a_conversation_outlives_its_container():
    """The words stay."""
    sent = []

    def answer(body):
        return "Container is expired." if "cntr" in str(body) else items(CODE, TEXT)

    agent = Agent(served(OpenAIResponses, answer, sent))
    await agent.run("Again.", history=(await agent.run("Hi.")).messages)
    assert [item["content"] for item in sent[2]["input"]] == ["Hi.", "Hi.", "Again."]


@pytest.mark.parametrize(
    ("given", "replayed"),
    [
        ([SEARCH, {**SEARCH, "id": "ws2", "status": "failed"}], [SEARCH]),
        ([{**IMAGE, "status": "generating", "result": None}], []),
        ([{**IMAGE, "action": "generate", "size": "auto"}], [IMAGE]),
        ([{**CODE, "results": []}], [CODE]),
        (
            [
                {"type": "shell_call", "call_id": "c", "status": "failed"},
                {"type": "shell_call_output", "call_id": "c"},
            ],
            [],
        ),
    ],
)
async def test_hosted_items_go_back_as_input_unless_they_failed(given, replayed):
    """Half of a pair never goes."""
    history = (await play([items(*given, TEXT)], format="responses")).result.messages
    assert (await request_to("responses", history=history))["input"][1:-2] == replayed


@pytest.mark.parametrize(
    ("provider", "name", "effort", "sent"),
    [
        ("mistral", "mistral-small-latest", "low", "high"),
        ("mistral", "mistral-medium-2604", "none", "none"),
        ("mistral", "codestral-latest", "high", None),
        ("groq", "openai/gpt-oss-20b", "none", "low"),
    ],
)
async def test_efforts_go_by_model(provider, name, effort, sent):
    """Each gets the nearest that it has."""
    request = await request_to("chat", name, provider=provider, reasoning_effort=effort)
    assert request.get("reasoning_effort") == sent


async def test_azure_gives_other_makers_models_their_own_rules():
    """Mistral's hold there too."""
    history = [UserMessage("Hi"), AssistantMessage("Hello.")]
    options = {"provider": "azure", "max_tokens": 5, "history": history}
    request = await request_to("chat", "Mistral-Large-3", **options)
    assert request.keys() & {"max_tokens", "max_completion_tokens", "stream_options"} == {
        "max_tokens"
    }
    assert "include" not in await request_to("responses", "DeepSeek-V4", **options)


@pytest.mark.parametrize(
    ("format", "ours", "theirs"),
    [
        ("responses", {"type": "web_search"}, {"type": "web_search", "search_context_size": "low"}),
        ("gemini", {"googleSearch": {}}, {"google_search": {}}),
    ],
)
async def test_search_is_asked_for_once(format, ours, theirs):
    """`extra_body` may set it up."""
    tools = [look, WebSearch()]
    assert (await request_to(format, tools=tools))["tools"][1:] == [ours]
    request = await request_to(format, tools=tools, extra_body={"tools": [theirs]})
    assert request["tools"][1:] == [theirs]


async def test_geminis_own_tools_beside_ours():
    """The mix needs a flag, and Gemini 3."""
    flag = {"includeServerSideToolInvocations": True}
    own = {"tools": [{"codeExecution": {}}]}
    assert (await request_to("gemini", extra_body=own))["toolConfig"] == flag
    assert (await request_to("gemini", tools=[look, WebSearch()]))["toolConfig"] == flag
    assert "toolConfig" not in await request_to("gemini", "gemini-2.5-pro", tools=[WebSearch()])
    model = served(FORMATS["gemini"].model, None, [], "gemini-2.5-pro")
    with pytest.raises(ConfigError, match="beside other tools"):
        await Agent(model, tools=[look, WebSearch()]).run("Hi.")


@pytest.mark.parametrize("word", ["australia", "philips", "coherence", "ngrok"])
def test_a_word_in_a_deployments_name_is_no_maker(word):
    assert rules_for("chat", "azure", f"gpt-5-{word}") == rules_for("chat", "azure", "gpt-5")
    for other in ("Phi-4", "Mistral-Large-3", "my_grok4", "Cohere-command-a", "MAI-DS-R1"):
        assert rules_for("chat", "azure", other).max_tokens_field == "max_tokens"


def test_a_project_is_no_pro_model():
    path = "projects/my-project/locations/global/publishers/google/models/gemini-2.5-flash"
    assert rules_for("gemini", "google", path).budgets["none"] == 0


def test_groqs_qwen_only_thinks_or_not():
    efforts = rules_for("chat", "groq", "qwen/qwen3-32b").efforts
    assert {efforts.get(each, each) for each in ("none", "low", "high")} == {"none", "default"}
