"""Schemas that others wrote are sent in a form that the provider accepts."""

import json
import re

import pytest
from jsonschema import Draft202012Validator

from agentloop import ToolCallDelta, tool
from tests.wire.harness import FORMATS, chunk, play, sse

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def taking(schema, received=None):
    async def look(**arguments):
        received.append(arguments)

    return tool(look, schema=schema)


def schema_in(request):
    (entry,) = request.get("toolConfig", request)["tools"]
    if "toolSpec" in entry:
        return entry["toolSpec"]["inputSchema"]["json"]
    entry = entry.get("function") or entry.get("functionDeclarations", [entry])[0]
    return entry.get("parameters") or entry.get("input_schema") or entry["parametersJsonSchema"]


async def sent(schema, format):
    fitted = schema_in((await play(format=format, tools=[taking(schema)])).requests[0])
    Draft202012Validator.check_schema(fitted)
    return fitted


def having(**properties):
    return {"properties": properties, "required": list(properties)}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"anyOf": [having(id=NUMBER), having(title=TEXT)]},
            [{"id": 1}, {"title": ""}],
            {"id": ""},
        ),
        ({"allOf": [having(a=NUMBER), having(b=TEXT)]}, [{"a": 1, "b": ""}], {"a": 1}),
        (
            {
                "oneOf": [{"$ref": "#/$defs/a"}, having(kind={"const": "b"}, size=NUMBER)],
                "$defs": {"a": having(kind={"const": "a"})},
            },
            [{"kind": "a"}, {"kind": "b", "size": 1}],
            {"kind": "c"},
        ),
        (
            {"anyOf": [having(a=NUMBER), having(b={"$ref": "#/anyOf/0/properties/a"})]},
            [{"b": 1}],
            {"b": ""},
        ),
        ({"anyOf": [having(a=NUMBER), {"$ref": "#"}]}, [{"a": 1}], {"a": ""}),
    ],
)
async def test_alternatives_at_the_root_become_one_object(format, schema, good, bad):
    """It allows what the original does, keeps each property's type, and says the rest in words."""
    fitted = await sent(schema, format)
    assert not fitted.keys() & {"anyOf", "oneOf", "allOf"}
    assert next(iter(schema)) in fitted["description"]
    assert all(map(Draft202012Validator(fitted).is_valid, good))
    assert not Draft202012Validator(fitted).is_valid(bad)


@pytest.mark.parametrize("format", ["chat", "responses", "gemini"])
async def test_every_array_has_items(format):
    """At any depth, but a default that looks like a schema is left alone."""
    rows = {"type": ["array", "null"], "items": {"type": "array"}, "default": {"type": "array"}}
    fitted = await sent(having(rows=rows), format)
    assert fitted["properties"]["rows"] == {**rows, "items": {"type": "array", "items": {}}}


@pytest.mark.parametrize("format", FORMATS)
async def test_older_drafts_are_respelled(format):
    """Tuples, exclusive bounds and `required` on a property."""
    pair = {"type": "array", "items": [TEXT, NUMBER], "required": True}
    size = {"minimum": 0, "exclusiveMinimum": True}
    assert (await sent(having(pair=pair, size=size), format))["properties"] == {
        "pair": {"type": "array", "items": {}, "prefixItems": [TEXT, NUMBER]},
        "size": {"exclusiveMinimum": 0},
    }


@pytest.mark.parametrize("format", FORMATS)
async def test_a_schema_that_will_do_is_sent_as_it_is(format):
    """Even the order of its keys."""
    schema = {"type": "object", **having(anyOf={"anyOf": [TEXT, having(**{"$x": NUMBER})]})}
    assert json.dumps(await sent(schema, format)) == json.dumps(schema)


def anthropic_call(pieces):
    block = {"type": "tool_use", "id": "c1", "name": "look", "input": {}}
    deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
    return sse(
        {"type": "message_start", "message": {"content": []}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}},
        {"type": "message_stop"},
    )


def chat_call(pieces):
    calls = [{"index": 0, "id": "c1", "function": {"name": "look"}}]
    calls += [{"index": 0, "function": {"arguments": piece}} for piece in pieces]
    return sse(*(chunk(tool_calls=[call]) for call in calls), chunk("tool_calls"))


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize(("format", "call"), [("anthropic", anthropic_call), ("chat", chat_call)])
async def test_renamed_keys_are_seen_only_by_the_provider(format, call, size):
    """The tool, the events and the history have the original keys, however the stream is cut."""
    meant = {"$top": 'a\\",{"top_1', "top": {"top_1": [1, "top_1"]}, "城市": 1, "": 2, "x" * 70: 3}
    received = []
    options = {"format": format, "name": "anthropic/claude-opus-5"}
    options["tools"] = [taking(having(**{key: {} for key in meant}), received)]
    schema = schema_in((await play(**options)).requests[0])
    assert all(re.fullmatch(r"[\w.-]{1,64}", key, re.ASCII) for key in schema["properties"])
    assert schema["required"] == list(schema["properties"])
    text = json.dumps(dict(zip(schema["properties"], meant.values(), strict=True)))
    played = await play([call([text[i : i + size] for i in range(0, len(text), size)])], **options)
    streamed = "".join(event.text for event in played.events if isinstance(event, ToolCallDelta))
    assert received == [meant] == [json.loads(streamed)]
    assert played.result.messages[1].calls[0].arguments_json == streamed
    assert "$top" not in json.dumps(played.requests[1]["messages"])


@pytest.mark.parametrize(
    ("properties", "is_strict"),
    [
        ({"size": {"type": "string", "enum": ["24 inch"]}}, True),
        ({"size": {"type": "string", "enum": ['24"']}}, False),
        ({"size": {"type": "string", "const": "a\nb"}}, False),
        ({'24"': TEXT}, False),
        ({"size": {"type": "array", "items": NUMBER, "enum": [[1]]}}, False),
        ({"size": {"$ref": "#/properties/other"}, "other": TEXT}, False),
    ],
)
async def test_strict_mode_is_off_for_what_it_refuses(properties, is_strict):
    """The schema itself still goes."""
    schema = {"type": "object", **having(**properties), "additionalProperties": False}
    (entry,) = (await play(format="responses", tools=[taking(schema)])).requests[0]["tools"]
    assert (entry["strict"], entry["parameters"]) == (is_strict, schema)


@pytest.mark.parametrize("format", FORMATS)
async def test_values_that_no_draft_allows_are_mended_or_dropped(format):
    """Providers check a schema against the draft, and refuse the request for one such value."""
    pairs = [
        ("string", TEXT),
        (None, {}),
        ({"type": "int", "minimum": "1", "maximum": None}, NUMBER),
        ({"type": "STRING", "examples": "x", "format": None}, TEXT),
        ({"type": ["string", "any"], "anyOf": []}, {}),
        ({"type": ["string", "string"]}, {"type": ["string"]}),
        ({"required": ["b", "b", 1], "additionalProperties": None}, {"required": ["b"]}),
        ({"$ref": "#/$defs/gone", "description": "d"}, {"description": "d"}),
    ]
    fitted = await sent(having(**{f"p{at}": pair[0] for at, pair in enumerate(pairs)}), format)
    assert list(fitted["properties"].values()) == [right for _, right in pairs]
