"""A call must fit a raw JSON Schema."""

import json
import subprocess
import sys

import pytest

from agentloop import Agent, ToolDefinitionError, client_tool, tool
from agentloop._tools.definition import untrusted_client_tool
from agentloop.testing import Call, ScriptedModel
from tests.asgi.support import history, post, refusal, say, serving
from tests.tools.support import call, complaint

DRAFT_7 = "http://json-schema.org/draft-07/schema#"
LOWER = {"pattern": "^[a-z]+$"}


def holding(schema, **more):
    return {"type": "object", "properties": {"v": schema}, **more}


def passes(made, value):
    call(made, v=value).close()
    return True


async def echo(**arguments):
    return arguments


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (holding({"type": "integer"}), 3, "3"),
        (holding({"type": "number"}), 3, float("inf")),
        (holding(LOWER), "a", "a\n"),
        (holding({"pattern": r"^[$]\$$"}), "$$", "$$\n"),
        (holding({"multipleOf": 0.01}), 19.99, 19.995),
        (holding({"uniqueItems": True}), [1, True, {"a": 0}], [{"a": 1}, {"a": 1.0}]),
        (holding({"$ref": "#/$defs/a"}, **{"$defs": {"a": {"maximum": 1}}}), 1, 2),
        (holding({"$ref": "#"}, **{"$schema": DRAFT_7}), {"v": {}}, {"v": 1}),
        (holding({"$schema": DRAFT_7, **LOWER}), "a", "a\n"),
        (holding({"items": [{"type": "string"}]}), ["a", 1], [1]),
        (holding({"minimum": 0, "exclusiveMinimum": True}), 1, 0),
        (holding({"type": "int", "required": True, "minimum": "9", "multipleOf": 0}), 1, "1"),
        (holding({"type": "text", "$ref": "#/$defs/gone", "maximum": 1}), "a", 2),
        (holding({"$ref": "#/required/x", "maximum": 1}, required=["v"]), 1, 2),
        (holding({"$ref": "#/components/a"}, components={"a": {"type": "STRING"}}), "a", 1),
        (holding({"$ref": "#/$defs/a/items/0"}, **{"$defs": {"a": {"items": ["int"]}}}), 1, "1"),
        (holding({"$ref": "#a"}, definitions={"a": {"$id": "#a", "maximum": 1}}), 1, 2),
        (holding({"type": "string", "nullable": True}), None, 1),
        (holding({"dependencies": {"a": ["b"]}}), {"a": 1, "b": 1}, {"a": 1}),
        (holding({"dependencies": {"a": {"maxProperties": 1}}}), {"a": 1}, {"a": 1, "b": 1}),
        (
            holding({"patternProperties": {"^a$": {}}, "additionalProperties": False}),
            {"a": 1},
            {"a\n": 1},
        ),
    ],
)
def test_a_raw_schema_is_enforced(schema, good, bad):
    """In any draft, and on a copy of the tool too."""
    made = tool(tool(echo, schema=schema), timeout=1)
    assert passes(made, good)
    assert "\n- v" in complaint(made, v=bad)


async def test_an_invalid_call_pauses_nothing():
    """The model is told why, and only its corrected call reaches a person or a client."""
    schema = holding({"maximum": 100})
    for made in client_tool("echo", schema=schema), tool(echo, schema=schema, needs_approval=True):
        model = ScriptedModel(Call("echo", {"v": 5000}), Call("echo", {"v": 50}))
        result = await Agent(model, tools=[made]).run("go")
        assert [each.arguments for each in result.pending] == [{"v": 50}]
        assert "v: 5000 is greater than the maximum of 100" in result.messages[2].text


@pytest.mark.parametrize(
    ("schema", "told"),
    [
        (holding({"pattern": "("}), "cannot read the pattern"),
        (holding({"$ref": "#missing"}), "leads to no part"),
    ],
)
def test_an_invalid_schema_is_refused_at_once(schema, told):
    """The error names the tool and the fault."""
    with pytest.raises(ToolDefinitionError, match=f"Tool 'echo'.*{told}"):
        tool(echo, schema=schema)


def test_a_reference_is_never_fetched(tmp_path):
    """The target exists, and jsonschema by itself would read it."""
    (target := tmp_path / "schema.json").write_text("{}")
    with pytest.raises(ToolDefinitionError, match="Nothing is fetched"):
        client_tool("echo", schema=holding({"$ref": target.as_uri()}))


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (LOWER, "A"),
        ({"pattern": "("}, "A"),
        ({"$schema": DRAFT_7, "allOf": [LOWER]}, "A"),
        ({"propertyNames": LOWER}, {"A": 1}),
        ({"patternProperties": {"(": False}, "additionalProperties": False}, {"a": 1}),
        ({"allOf": [{"patternProperties": {"(": {}}}], "unevaluatedProperties": False}, {"a": 1}),
        ({"oneOf": [LOWER, {"pattern": "^[0-9]$"}]}, "a"),
        ({"not": LOWER}, "A"),
        ({"if": LOWER, "then": False}, "A"),
    ],
)
def test_a_web_client_s_patterns_are_not_run(schema, value):
    """Leaving them out refuses nothing valid, and the rest of the schema holds."""
    made = untrusted_client_tool("echo", schema=holding(schema, required=["v"]))
    assert passes(made, value)
    assert "'v' is a required property" in complaint(made)


def test_a_web_client_s_schema_has_a_bounded_cost():
    """One would take 2**40 steps, and the other never end."""
    parts = {f"{n}": {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    schema = holding({"$ref": "#/$defs/0"}, **{"$defs": parts | {"40": {}}})
    assert "too costly" in complaint(untrusted_client_tool("echo", schema=schema), v=1)
    assert "too deeply" in complaint(untrusted_client_tool("echo", schema={"$ref": "#"}), v=1)


def test_jsonschema_is_imported_only_for_a_raw_schema():
    """A tool without arguments, such as a handoff, has no need of it."""
    code = "import sys, agentloop; agentloop.client_tool('a'); print('jsonschema' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


async def test_arguments_that_are_encoded_twice_run():
    """They are checked like any others."""
    made = tool(echo, schema=holding({"maximum": 100}))
    calls = [Call("echo", json.dumps(json.dumps({"v": v}))) for v in (50, 5000)]
    result = await Agent(ScriptedModel(calls, "done"), tools=[made]).run("go")
    assert result.messages[2].text == '{"v":50}'
    assert "maximum" in result.messages[3].text


async def test_the_web_app_checks_calls_to_a_client_s_tool(tmp_path):
    """It runs no pattern, and refuses a schema that is invalid or vast."""
    model = ScriptedModel(Call("echo", {"v": "ABC"}), Call("echo", {"v": "A"}))

    def offering(schema):
        return say(tools=[{"name": "echo", "parameters": holding(schema)}])

    async with serving(Agent(model), tmp_path) as client:
        for schema in {"$ref": "other.json"}, {"allOf": [{}] * 6000}, {"allOf": ["int"] * 6000}:
            assert refusal(await client.post("/", json=offering(schema))) == (400, "invalid_tool")
        await post(client, offering({"maxLength": 2, **LOWER}))
        assert (await history(client))["turn"]["status"] == "paused"
    assert "too long" in model.requests[1].messages[-1].text
