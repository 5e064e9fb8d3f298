"""Stored provider traffic reads as its row says, wherever the bytes are split."""

import json

import pytest

from agentloop import ModelError, StepFinished, TextDelta, tool
from agentloop._wire import failures
from tests.wire.harness import (
    SSE,
    cases,
    cut_at,
    play,
    random_pieces,
    read,
    single_bytes,
)


def recording_tool(name, ran):
    async def record(**arguments):
        ran.append({"name": name, "arguments": arguments})
        return "ok"

    return tool(record, name=name, schema={"type": "object"}, sequential=True)


def outcome(row, pieces):
    reply, error = read(pieces, format=row["format"], content_type=row.get("content_type", SSE))
    return reply.to_message(), reply.usage, error and (error.kind, error.message)


@pytest.mark.parametrize("row", cases("quirks", "recorded", "bedrock"))
async def test_turn_reads_the_row(row):
    """A turn shows the row's text, runs exactly its calls and counts its tokens."""
    names = {call.name for call in outcome(row, [row["body"]])[0].calls}
    for pieces in ([row["body"]], random_pieces(row["body"], 0)):
        ran = []
        played = await play(
            pieces,
            format=row["format"],
            content_type=row.get("content_type", SSE),
            tools=[recording_tool(name, ran) for name in names],
        )
        deltas = [e.text for e in played.events if isinstance(e, TextDelta) and e.step == 1]
        assert "".join(deltas) == row["text"]
        assert ran == row["calls"]
        assert played.result.status == ("failed" if row["error"] else "completed")
        if row["error"]:
            assert isinstance(played.result.error, ModelError)
        else:
            assert played.result.messages[1].text == row["text"]
        if row["output_tokens"] is not None:
            steps = [e.usage for e in played.events if isinstance(e, StepFinished)]
            usage = steps[0] if steps else played.result.usage
            assert (usage.output_tokens, usage.is_estimate) == (row["output_tokens"], False)


@pytest.mark.parametrize("row", cases("quirks", "recorded"))
def test_splits_change_nothing(row):
    """Byte by byte, event by event, at random and with CRLF, the reply is the same."""
    body = row["body"]
    whole = outcome(row, [body])
    assert outcome(row, single_bytes(body)) == whole
    assert outcome(row, [event + b"\n\n" for event in body.split(b"\n\n")]) == whole
    for seed in range(3):
        assert outcome(row, random_pieces(body, seed)) == whole
    assert outcome(row, random_pieces(body.replace(b"\n", b"\r\n"), 0)) == whole


@pytest.mark.parametrize("row", cases("quirks"))
def test_a_cut_anywhere_is_retryable_or_harmless(row):
    """A body cut at any byte gives a network error, or the same message as the whole body."""
    body = row["body"]
    message, _, error = outcome(row, [body])
    for end in range(len(body)):
        cut_message, _, cut_error = outcome(row, cut_at(body, [end])[:1])
        if cut_error is None:
            assert (cut_message, None) == (message, error)
        else:
            assert cut_error[0] == "network" or cut_error == error


@pytest.mark.parametrize("row", cases("errors", "bedrock/errors"))
async def test_turn_fails_with_the_rows_error(row):
    """An error response fails the turn with its kind, its status and the provider's words."""
    for pieces in ([row["body"]], single_bytes(row["body"]), random_pieces(row["body"], 0)):
        played = await play(
            pieces,
            format=row["format"],
            status=row["status"],
            content_type="application/json",
            headers={"x-amzn-errortype": row["error_type"]} if row.get("error_type") else {},
        )
        error = played.result.error
        assert (error.kind, error.status) == (row["kind"], row["status"])
        assert row["message"] in str(error)


@pytest.mark.parametrize("row", cases("errors", formats=None))
def test_one_classifier_serves_every_format(row):
    """Each format's error bodies are classified, and keep their words inside a stream too."""
    error = failures.from_response(row["status"], {}, row["body"])
    assert error.kind == row["kind"]
    assert row["message"] in error.message
    assert row["message"] in failures.from_event(json.loads(row["body"])).message
