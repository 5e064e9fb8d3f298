"""Typed output."""

import dataclasses
import json
from typing import Literal

import jsonschema
import pytest

from agentloop import Agent, Limits, OutputError, ToolDefinitionError
from agentloop.models import Anthropic, Gemini, OpenAIChat, OpenAIResponses
from agentloop.testing import Finish, ScriptedModel, open_model_server


@dataclasses.dataclass
class City:
    name: str
    people: int


@dataclasses.dataclass
class Tree:
    children: "list[Tree]"


@pytest.mark.parametrize(
    ("output", "text", "expected"),
    [
        (City, '{"name": "Oslo", "people": 7}', City("Oslo", 7)),
        (City, 'Here:\n```json\n{"name": "Oslo", "people": 7}\n```', City("Oslo", 7)),
        (list[int], "[1, 2]", [1, 2]),
        (list[int], '{"value": [1, 2]}', [1, 2]),
        (Literal["yes", "no"], '"no"', "no"),
        (City | None, "null", None),
        (dict[str, int], '{"value": 1}', {"value": 1}),
        (list[Tree], '{"value": [{"children": []}]}', [Tree([])]),
    ],
)
async def test_the_answer_has_the_type(output, text, expected):
    """The model is always asked for an object, and replace() keeps the type."""
    agent = Agent(ScriptedModel(text), output=output).replace(instructions="x")
    assert (await agent.run("go")).output == expected
    assert agent.output == output
    schema = agent.model.requests[0].output_schema
    assert schema["type"] == "object"
    if text.startswith("{"):
        jsonschema.validate(json.loads(text), schema)


async def test_an_invalid_answer_goes_back_with_the_reason():
    """Until max_output_retries."""
    replies = ["Oslo!", '{"name": "Oslo"}', '{"name": "Oslo", "people": 7}']
    result = await Agent(ScriptedModel(*replies), output=City).run("go")
    assert "not valid JSON" in result.messages[2].text
    assert "people: missing" in result.messages[4].text
    with pytest.raises(OutputError, match="max_output_retries") as caught:
        await Agent(ScriptedModel(*replies), output=City, limits=Limits(max_output_retries=1)).run(
            "go"
        )
    assert (caught.value.code, caught.value.details["attempts"]) == ("invalid_output", 2)


@pytest.mark.parametrize(
    ("reason", "code"), [("length", "output_truncated"), ("refusal", "output_refused")]
)
async def test_a_cut_or_refused_answer_is_an_error_even_if_it_parses(reason, code):
    """12 may have been the start of 1234."""
    with pytest.raises(OutputError) as caught:
        await Agent(ScriptedModel(["12", Finish(reason)]), output=int).run("go")
    assert caught.value.code == code


def test_a_type_that_cannot_work_fails_when_the_agent_is_built():
    """Naming the setting."""
    with pytest.raises(ToolDefinitionError, match="output="):
        Agent(ScriptedModel(), output=complex)


@pytest.mark.parametrize("kind", [OpenAIChat, OpenAIResponses, Anthropic, Gemini])
async def test_a_refusal_that_ends_on_an_example_is_no_answer(kind):
    """The provider's mark tells it from the same text as an answer."""
    text = 'I cannot do that. The format would be {"value": 12}'
    async with open_model_server([text, Finish("refusal")], text) as server:
        agent = Agent(kind("m", base_url=server.base_url), output=int)
        with pytest.raises(OutputError) as caught:
            await agent.run("go")
        assert (caught.value.code, (await agent.run("go")).output) == ("output_refused", 12)
