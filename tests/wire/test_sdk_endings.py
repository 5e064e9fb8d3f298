"""Every ending and error code that the official SDKs list has a meaning here."""

from typing import get_args

from anthropic.types.beta import BetaStopReason
from google.genai.types import FinishReason
from openai.types.responses import ResponseError
from openai.types.responses.response import IncompleteDetails

from tests.wire.harness import read, sse


def outcomes(format, names, event_for):
    """The finish reason, or else the kind of error, that each name leads to."""
    found = {}
    for name in names:
        reply, error = read([sse(event_for(name))], format=format)
        found[name] = error.kind if error else reply.finish_reason
    return found


def having(outcome, found):
    return {name for name in found if found[name] == outcome}


def test_anthropic_stop_reasons():
    """A reply that the server disowns is asked for again, and a compaction goes on."""
    found = outcomes(
        "anthropic",
        get_args(BetaStopReason),
        lambda name: {"type": "message_delta", "delta": {"stop_reason": name}},
    )
    assert not having("protocol", found)
    assert having("server", found) == {"schema_enforcement_failed", "server_timeout"}
    assert having("continue", found) == {"pause_turn", "compaction"}


def test_gemini_finish_reasons():
    """A reply that could be continued keeps its text, as one cut by a limit does."""
    found = outcomes(
        "gemini",
        [reason.value for reason in FinishReason],
        lambda name: {"candidates": [{"finishReason": name}]},
    )
    assert not having("protocol", found)
    assert having("length", found) == {"MAX_TOKENS", "CONTINUATION"}
    assert having("stop", found) == {"STOP"}
    assert found["ESCALATION"] == "refusal"


def test_responses_incomplete_reasons():
    """Only steering, which needs a WebSocket, is unexpected."""
    reasons, _ = get_args(IncompleteDetails.model_fields["reason"].annotation)
    found = outcomes(
        "responses",
        get_args(reasons),
        lambda name: {
            "type": "response.incomplete",
            "response": {"incomplete_details": {"reason": name}},
        },
    )
    assert having("protocol", found) == {"steered"} & found.keys()  # older SDKs do not list it
    assert found["max_output_tokens"] == "length"


def test_responses_error_codes():
    """A bad image or a policy's refusal has no status inside a stream, and is not sent again."""
    found = outcomes(
        "responses",
        get_args(ResponseError.model_fields["code"].annotation),
        lambda name: {"type": "response.failed", "response": {"error": {"code": name}}},
    )
    passing = {"server_error", "rate_limit_exceeded", "vector_store_timeout"}
    assert having("bad_request", found) == found.keys() - passing
