"""Error responses that the stored traffic lacks."""

import json

import pytest

from tests.wire.harness import DONE, chunk, play, sse

QUOTA = "You exceeded your current quota"


async def fail(status, body, headers=None):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return (await play([body], status=status, headers=headers)).result.error


@pytest.mark.parametrize(
    ("status", "body", "kind", "words"),
    [
        (429, {"error": {"message": QUOTA, "code": "insufficient_quota"}}, "quota", QUOTA),
        (429, [{"error": {"message": QUOTA, "status": "RESOURCE_EXHAUSTED"}}], "rate_limit", QUOTA),
        (400, {"error": {"message": "Your credit balance is too low"}}, "quota", "balance"),
        (400, {"error": {"type": "exceed_context_size_error"}}, "context_overflow", "size"),
        (422, {"detail": [{"msg": "Field required"}]}, "bad_request", "Field required"),
        (502, b"<html><title>Bad Gateway</title><body>", "server", "502: Bad Gateway."),
        (503, b"", "server", "503."),
        (500, b'{"error": {"message": "cut sh', "server", "cut sh"),
        (308, b"", "protocol", "redirect"),
    ],
)
async def test_kinds(status, body, kind, words):
    """Codes decide before statuses, and any body yields something to read."""
    error = await fail(status, body)
    assert (error.kind, error.retryable) == (kind, kind in ("server", "rate_limit"))
    assert words in error.message


@pytest.mark.parametrize(
    "code",
    [
        "credit_balance_exhausted",
        "organization_spend_limit_exceeded",
        "organization_usage_limit_exceeded",
        "project_spend_limit_exceeded",
        "usage_limit_exceeded",
    ],
)
async def test_spent_budgets_are_not_rate_limits(code):
    """Waiting does not mend a spending limit, though it comes as a 429."""
    error = await fail(429, {"error": {"code": code}}, {"x-should-retry": "true"})
    assert (error.kind, error.retryable) == ("quota", False)


@pytest.mark.parametrize(("status", "advice"), [(500, "false"), (429, "false"), (400, "true")])
async def test_the_server_may_say_whether_to_retry(status, advice):
    """The header x-should-retry overrides the status, as in the official SDKs."""
    error = await fail(status, {}, {"x-should-retry": advice})
    assert error.retryable == (advice == "true")


@pytest.mark.parametrize(
    ("headers", "body", "seconds"),
    [
        ({"retry-after": "7"}, {}, 7),
        ({"retry-after": "2", "retry-after-ms": "1500"}, {}, 1.5),
        (
            {
                "retry-after": "Mon, 01 Jan 2024 00:00:30 GMT",
                "date": "Mon, 01 Jan 2024 00:00:00 GMT",
            },
            {},
            30,
        ),
        ({"retry-after": "Mon, 01 Jan 2024 00:00:30 GMT"}, {}, 0),
        ({}, {"error": {"details": [{}, {"retryDelay": "48.5s"}]}}, 48.5),
        ({"retry-after": "nan"}, {}, None),
        ({"retry-after": "soon"}, {}, None),
    ],
)
async def test_retry_after(headers, body, seconds):
    """Each way of asking for a wait is read, and nonsense is ignored."""
    assert (await fail(429, body, headers)).retry_after == seconds


async def test_message_is_bounded_and_printable():
    """A provider's message cannot flood a log or drive a terminal."""
    error = await fail(400, {"error": "bad\x1b[2J\r\n\u202e\ud83d " + "word " * 5000})
    assert error.message.isprintable()
    assert "bad" in error.message
    assert len(error.message) < 2100


@pytest.mark.parametrize(
    ("failure", "kind"),
    [
        (sse({"error": {"message": "no", "code": 429}}), "rate_limit"),
        (sse({"error": "no"}), "server"),
        (sse({"object": "error", "message": "no", "code": 400}), "bad_request"),
        (sse({"choices": [{"finish_reason": "error", "error": {"code": 402}}]}), "quota"),
        (b"event: error\ndata: no\n\n", "server"),
        (b'error: {"code": 400, "message": "no"}\n\n', "bad_request"),
        (sse(chunk("error")), "server"),
        (sse(chunk("something_new")), "protocol"),
        (b"data: not json\n\n", "protocol"),
    ],
)
async def test_failure_inside_a_stream(failure, kind):
    """A failure overrides a finish reason before it and [DONE] after it, and keeps the text."""
    result = (await play([sse(chunk("stop", content="Hi")), failure, DONE])).result
    assert (result.error.kind, result.text) == (kind, "Hi")


@pytest.mark.parametrize(
    ("body", "content_type", "kind"),
    [
        (b"Ollama is running", "text/plain", "protocol"),
        (b'{"status": "ok"}', "application/json", "protocol"),
        (b'{"error": {"code": 401}}', "application/json", "auth"),
        (b"\n<html>", "text/event-stream", "protocol"),
        (sse({"type": "response.created"}) + DONE, "text/event-stream", "protocol"),
        (b"", "text/event-stream", "network"),
    ],
)
async def test_success_with_no_reply(body, content_type, kind):
    """A 200 that holds no reply is never an empty answer."""
    assert (await play([body], content_type=content_type)).result.error.kind == kind
