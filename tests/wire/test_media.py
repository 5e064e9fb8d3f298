"""Images and files that a provider refuses."""

import base64
import gc
import io
import json
import tracemalloc

import attrs
import httpx
import imagesize
import pytest
from PIL import Image

from agentloop import (
    Agent,
    AssistantMessage,
    FilePart,
    ImagePart,
    MediaLeftOut,
    ModelError,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    dump_messages,
    load_messages,
)
from agentloop.models import Retry
from tests.wire.harness import FORMATS, SSE, chunk, play, sse


def picture(shade, kind="png", size=(8, 8)):
    Image.new("L", size, shade).save(data := io.BytesIO(), kind)
    return ImagePart(data.getvalue(), f"image/{kind}")


OLD, NEW, ODD = picture(1), picture(2), picture(3)
PDF = FilePart(b"%PDF-1.7\n", "application/pdf", name="a.pdf")


def holds(body, part):
    return f'{base64.b64encode(part.data).decode()}"' in body


def fetched(*parts):
    return [
        UserMessage("Fetch them."),
        AssistantMessage([ToolCall("c1", "fetch")]),
        ToolResultMessage("c1", "fetch", parts),
    ]


@attrs.define
class Server:
    """Answers `status` and `message` to each request that `refuses`."""

    refuses: object = lambda body: False
    message: str = "Could not process image"
    status: int = 400
    replies: list = attrs.Factory(list)
    bodies: list = attrs.Factory(list)

    async def talk(self, history, format="chat", prompt="Go on.", tools=(), **options):
        """The turn's `MediaLeftOut` events."""

        def respond(request):
            self.bodies.append(body := request.content.decode())
            if self.refuses(body):
                return httpx.Response(self.status, json={"error": {"message": self.message}})
            reply = self.replies.pop(0) if self.replies else FORMATS[format].last_reply
            return httpx.Response(200, headers={"content-type": SSE}, content=reply)

        async with httpx.AsyncClient(transport=httpx.MockTransport(respond)) as client:
            options = {"base_url": "http://127.0.0.1:1/v1", "retry": Retry(attempts=1), **options}
            model = FORMATS[format].model("m", api_key="key-for-tests", client=client, **options)
            async with Agent(model, tools=tools).open_turn(prompt, history=history) as turn:
                events = [event async for event in turn if isinstance(event, MediaLeftOut)]
        assert turn.result.output == "Done."
        assert list(turn.result.messages[: len(history)]) == history
        return events


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("bad", "message", "requests"),
    [
        (picture(0, "tiff"), "You uploaded an unsupported image.", 2),
        (ImagePart(b"<html>Sign in</html>", "image/png"), "Could not process image", 2),
        (ImagePart(ODD.data[:12], "image/png"), "Invalid base64 image_url.", 2),
        (picture(0, size=(8, 3000)), "Image dimensions exceed 2048 pixels", 2),
        (ImagePart(ODD.data + bytes(200_000), "image/png"), "Image is over 150000 bytes", 2),
        (PDF, "The PDF is password protected.", 2),
        (ODD, "Unable to process input image.", 3),
    ],
)
async def test_only_the_refused_part_is_left_out(format, bad, message, requests, caplog):
    """The model and the caller are both told, and the parts around it still go."""
    server = Server(lambda body: holds(body, bad), message)
    [event] = await server.talk(fetched(OLD, bad, NEW), format)
    assert (event.media_type, event.call_id) == (bad.media_type, "c1")
    assert f"left out: {event.reason}]" in server.bodies[-1]
    assert event.reason in caplog.text
    assert holds(server.bodies[-1], OLD)
    assert holds(server.bodies[-1], NEW)
    assert len(server.bodies) <= requests


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "this model does not support image input"),
        (400, "messages[1]: unknown variant `image_url`, expected `text`"),
        (400, "messages[1].content must be a string"),
        (404, "No endpoints found that support image input"),
        (500, "image input is not supported - hint: provide the mmproj"),
    ],
)
async def test_a_model_with_no_vision_costs_one_request_in_a_turn(status, message):
    """A later step leaves out a new image unasked, and reports only that one."""

    async def look() -> ImagePart:
        return ODD

    call = {"index": 0, "id": "c2", "function": {"name": "look", "arguments": "{}"}}
    replies = [sse(chunk("tool_calls", tool_calls=[call]))]
    server = Server(lambda body: "image_url" in body, message, status, replies)
    events = await server.talk([UserMessage([OLD, NEW]), AssistantMessage("Hm.")], tools=[look])
    assert [(event.step, event.call_id) for event in events] == [(1, None), (1, None), (2, "c2")]
    assert len(server.bodies) == 3


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("status", "message", "kept"),
    [(400, "At most 5 image(s) may be provided.", 5), (400, "Too many images.", 4), (413, "", 4)],
)
async def test_of_too_many_images_the_newest_stay(format, status, message, kept):
    """By the stated limit, or by halving where there is none."""
    parts = [ImagePart(OLD.data + bytes([n]) * 99, "image/png") for n in range(8)]
    server = Server(lambda body: sum(holds(body, part) for part in parts) > 5, message, status)
    assert len(await server.talk(fetched(*parts), format)) == 8 - kept
    assert [part for part in parts if holds(server.bodies[-1], part)] == parts[-kept:]


async def test_known_rules_cost_no_request():
    """The mock transport stands in for the host whose rules they are."""
    tall, wide = picture(0, size=(8, 8001)), picture(0, size=(2001, 8))
    server = Server()
    history = fetched(wide, *[OLD] * 20, tall, picture(0, "tiff"))
    events = await server.talk(history, "anthropic", base_url="https://api.anthropic.com")
    assert [event.reason for event in events] == [
        "this model takes no more images in one request",
        "a side of 8001 pixels is too long for this model",
        "this model cannot read it",
    ]
    assert len(server.bodies) == 1


async def test_an_unknown_server_gets_everything_once():
    """It may take what the format's owner does not."""
    server, parts = Server(), [picture(0, "tiff"), picture(0, size=(8, 9000))]
    assert await server.talk(fetched(*parts)) == []
    assert [all(holds(body, part) for part in parts) for body in server.bodies] == [True]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("true", [*(picture(0, x) for x in ("png", "jpeg", "gif", "webp")), PDF])
async def test_a_wrong_label_is_corrected(format, true):
    """Also in the newest prompt."""
    wrong = [ImagePart(true.data, "image/bmp"), FilePart(true.data, "application/octet-stream")]
    played = await play(format=format, prompt=wrong)
    label = f'"{true.media_type.partition("/")[2]}"' if format == "bedrock" else true.media_type
    assert json.dumps(played.requests).count(label) == 2


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "temperature must be at most 2"),
        (400, "Invalid schema for function 'crop': 'image' has no type"),
        (400, "The prompt is too long, with its images"),
        (429, "Too many images per minute"),
        (500, "The image service is down"),
    ],
)
async def test_another_error_is_raised_at_once(status, message):
    """Though the request holds an image."""
    server = Server(lambda body: True, message, status)
    with pytest.raises(ModelError, match=message):
        await server.talk(fetched(OLD))
    assert len(server.bodies) == 1


async def test_an_error_that_no_guess_mends_is_raised():
    """The search has an end."""
    server = Server(lambda body: True, "Too many images")
    with pytest.raises(ModelError, match="Too many images"):
        await server.talk(fetched(*map(picture, range(100))))
    assert len(server.bodies) <= 32


@pytest.mark.parametrize("format", FORMATS)
async def test_a_prompt_is_not_answered_without_its_image(format):
    """It fails, and the next prompt goes on."""
    server = Server(lambda body: holds(body, ODD))
    with pytest.raises(ModelError, match="new prompt") as failed:
        await server.talk([], format, prompt=["Read this.", ODD])
    assert len(server.bodies) == 1
    assert len(await server.talk(list(failed.value.result.messages), format)) == 1


async def test_audio_is_refused_by_name_on_responses():
    """Chat Completions has a place for it, and Responses has none."""
    played = await play(format="responses", prompt=FilePart(b"a", "audio/mpeg"))
    assert "cannot carry 'audio/mpeg'" in str(played.result.error)
    assert played.requests == []


@pytest.mark.parametrize("format", FORMATS)
async def test_a_text_file_is_read_in_its_charset(format):
    """Also after a dump. A charset that nobody knows is ignored."""
    part = FilePart("Привет".encode("cp1251"), 'Text/Plain; Charset="CP1251"')
    assert (part.media_type, part.charset) == ("text/plain", "cp1251")
    odd = FilePart(b"caf\xe9", "text/plain; charset=nonsense")
    history = load_messages(dump_messages([UserMessage([part, odd])]))
    sent = json.dumps((await play(format=format, history=history)).requests, ensure_ascii=False)
    assert "Привет" in sent
    assert "café" in sent


@pytest.mark.parametrize("claimed", ["image/png", "image/jpeg"])
async def test_an_image_is_worked_on_once_and_then_forgotten(claimed, monkeypatch):
    await Server().talk(fetched(OLD))
    looks, measure = [], imagesize.get
    monkeypatch.setattr(imagesize, "get", lambda file: looks.append(1) or measure(file))
    tracemalloc.start()
    try:
        part = ImagePart(NEW.data + bytes(3_000_000), claimed)
        for _ in range(2):
            await (server := Server()).talk(fetched(part))
            assert (
                f'"data:image/png;base64,{base64.b64encode(part.data).decode()}"'
                in server.bodies[0]
            )
        del part, server
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(looks) == 1
    assert held < 1_000_000
