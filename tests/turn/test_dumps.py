"""Messages and events survive their JSON form."""

import json
import pickle

import pytest

import agentloop
from agentloop import (
    AssistantMessage,
    Compacted,
    CustomEvent,
    ErrorInfo,
    Event,
    FilePart,
    HandedOff,
    HistoryError,
    HostedToolCalled,
    ImagePart,
    MediaLeftOut,
    ModelError,
    PendingCall,
    ProviderPart,
    ReasoningDelta,
    ReasoningPart,
    Retrying,
    Steered,
    StepFinished,
    StepStarted,
    SubagentEvent,
    TextDelta,
    TextPart,
    ToolBackgrounded,
    ToolCall,
    ToolCallDelta,
    ToolFinished,
    ToolResultMessage,
    ToolStarted,
    TurnFinished,
    TurnStarted,
    Usage,
    UserMessage,
    dump_event,
    dump_messages,
    load_event,
    load_messages,
)

MESSAGES = (
    UserMessage(["naïve \u2028 question", ImagePart(b"\x89PNG", "image/png")]),
    AssistantMessage(
        [
            ReasoningPart("pondering", signature="c2ln"),
            ProviderPart({"type": "web_search", "results": [None, 1.5]}),
            TextPart("an answer", provider_data={"quoted": "an answer"}),
            ToolCall("a", "find", {"q": 1}, idempotency_key="k"),
            ToolCall("b", "find", '{"cut'),
        ],
        finish_reason="length",
        model="m",
        origin="chat:example.com",
    ),
    ToolResultMessage("a", "find", FilePart(b"%PDF", "application/pdf", name="a.pdf")),
    ToolResultMessage("b", "find", "no", status="not_run"),
)
USAGE = Usage(input_tokens=3, requests=1, by_model={"m": Usage(input_tokens=3, requests=1)})
ERROR = ErrorInfo(code="model_server", message="down", details={"status": 500})
EVENTS = [
    TurnStarted(turn_id="t", seq=1),
    StepStarted(step=1),
    TextDelta(text="a\nb"),
    ReasoningDelta(text="hm"),
    ToolCallDelta(call_id="a", name="find", text="{"),
    Retrying(attempt=1, delay=0.5, error=ERROR),
    MediaLeftOut(media_type="image/tiff", reason="too large", name="a.tif", call_id="c1"),
    StepFinished(finish_reason="stop", usage=USAGE),
    ToolStarted(call_id="a", name="find", arguments={"q": None}),
    CustomEvent(call_id="a", name="progress", value=None),
    ToolFinished(call_id="a", name="find", status="ok", content=MESSAGES[0].content),
    HandedOff(agent="billing"),
    ToolBackgrounded(call_id="c", name="build"),
    Compacted(messages=4),
    HostedToolCalled(name="web_search", arguments={"query": "tides"}),
    Steered(content=MESSAGES[0].content),
    SubagentEvent(call_id="a", event=SubagentEvent(call_id="b", event=TextDelta(text="x", seq=3))),
    TurnFinished(
        status="paused", pending=(PendingCall(id="a", name="f", arguments={}, kind="client"),)
    ),
    TurnFinished(status="failed", usage=USAGE, error=ERROR),
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_messages_round_trip_however_the_file_was_saved(encoding):
    """Signatures and provider data included."""
    pretty = json.dumps(json.loads(dump_messages(MESSAGES)), indent=2).replace("\n", "\r\n")
    assert load_messages(pretty.encode(encoding)) == MESSAGES


def test_every_event_class_round_trips_on_one_line():
    """A new class fails here until it has an example."""
    exported = [getattr(agentloop, name) for name in agentloop.__all__]
    classes = {item for item in exported if isinstance(item, type) and issubclass(item, Event)}
    assert {type(event) for event in EVENTS} == classes - {Event}
    for event in EVENTS:
        assert "\n" not in dump_event(event)
        assert load_event(dump_event(event)) == event


def test_usage_without_a_cost_is_dumped_as_it_always_was():
    """To the byte, for those who compare or hash events."""
    assert (
        '"usage":{"by_model":{},"cache_read_tokens":0,"cache_write_tokens":0,"input_tokens":3,'
        '"output_tokens":0,"reasoning_tokens":0,"requests":0}'
    ) in dump_event(StepFinished(finish_reason="stop", usage=Usage(input_tokens=3)))


def test_fields_from_a_later_release_are_ignored():
    """Adding a field is not a new format version."""
    assert load_event('{"version":1,"type":"text_delta","text":"a","mood":1}') == TextDelta(
        text="a"
    )


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (dump_messages(MESSAGES)[:-9], "whole text"),
        ('[{"role": "user"}]', '"version"'),
        ('{"version": 99, "messages": []}', "Upgrade"),
        ('{"version": 1, "messages": [{"type": "system"}]}', "message 0, 'system'"),
        ('{"version": 1, "messages": [{"type": "user"}]}', "content"),
        (
            '{"version":1,"messages":[{"type":"user","content":[{"type":"text","text":1}]}]}',
            "text.text",
        ),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_an_unreadable_dump_names_the_cause(data, cause):
    """Always as a HistoryError."""
    with pytest.raises(HistoryError, match=cause):
        load_messages(data)


def test_a_repr_shows_each_text_whole_and_once():
    """And no bytes or signatures."""
    shown = repr(MESSAGES)
    assert (shown.count("an answer"), shown.count("pondering")) == (1, 1)
    assert "c2ln" not in shown
    assert "PNG" not in shown


def test_half_a_surrogate_pair_never_reaches_a_dump():
    """As in a file name that is not UTF-8."""
    assert load_messages(dump_messages([UserMessage("caf\udce9")]))[0].text == "caf\ufffd"


def test_a_calls_arguments_cannot_be_changed_through_it():
    """Each read is a fresh copy."""
    call = ToolCall("a", "find", {"tags": []})
    call.arguments["tags"].append("x")
    assert call.arguments == {"tags": []}


def test_errors_cross_process_boundaries():
    """Their keywords survive pickling."""
    error = pickle.loads(pickle.dumps(ModelError("slow down", kind="rate_limit", retry_after=2)))
    assert (error.message, error.kind, error.retry_after) == ("slow down", "rate_limit", 2)
