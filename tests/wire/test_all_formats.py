"""What holds in every format."""

import json

import pytest

from agentloop import AssistantMessage, ConfigError, FilePart, ImagePart, ReasoningPart
from tests.wire.harness import FORMATS, chunk, play, sse


@pytest.mark.parametrize("format", FORMATS)
async def test_a_part_that_cannot_be_carried_does_not_end_the_conversation(format):
    """It is an error once, and a note from the next prompt on."""
    options = {"provider": "azure"} if format == "chat" else {}
    archive = FilePart(b"PK", "application/zip")
    failed = await play(format=format, prompt=["Read this.", archive], options=options)
    assert "cannot carry 'application/zip'" in str(failed.result.error)
    later = await play(format=format, history=failed.result.messages, options=options)
    assert "application/zip left out" in json.dumps(later.requests)
    assert later.result.messages[0].content[1] == archive


@pytest.mark.parametrize("format", FORMATS)
async def test_a_404_says_which_url_was_asked(format):
    """A doubled or missing version shows at once."""
    played = await play([b""], format=format, status=404)
    assert "went to http://127.0.0.1:1/v1/" in str(played.result.error)


async def test_reasoning_stays_with_its_route_on_a_gateway():
    """One host may stand for several providers."""
    first = await play([sse(chunk(reasoning_content="secret"), chunk("stop", content="Hi."))])
    reply = first.result.messages[1]
    assert isinstance(reply, AssistantMessage)
    assert isinstance(reply.content[0], ReasoningPart)
    for path, is_sent in [("v1/", True), ("other/v1", False)]:
        options = {"base_url": f"http://127.0.0.1:1/{path}"}
        later = await play(history=first.result.messages, options=options)
        assert ("secret" in json.dumps(later.requests)) == is_sent


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (400, {"message": "You have reached your specified API usage limits."}, "quota"),
        (429, "Your team has used all available credits.", "quota"),
        (
            429,
            {"message": "Your prepayment credits are depleted.", "status": "RESOURCE_EXHAUSTED"},
            "quota",
        ),
        (
            413,
            {"message": "Too large for this minute.", "code": "rate_limit_exceeded"},
            "rate_limit",
        ),
    ],
)
async def test_exhaustion_under_an_odd_status_is_recognised(status, error, kind):
    """So that Fallback moves on."""
    played = await play([json.dumps({"error": error}).encode()], status=status)
    assert played.result.error.kind == kind


def test_media_types_are_checked_and_normalised():
    """`mimetypes.guess_type` gives None for an unknown file."""
    assert ImagePart(b"", "Image/JPG; q=1").media_type == "image/jpeg"
    for wrong in (None, "png"):
        with pytest.raises(ConfigError, match="image/png"):
            FilePart(b"", wrong)
