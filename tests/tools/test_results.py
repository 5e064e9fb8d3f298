"""What the model is sent for a tool's return value."""

import pytest

from agentloop import ImagePart, TextPart
from tests.tools.support import Item, Order, result_of

IMAGE = ImagePart(b"x" * 100, "image/png")


async def returning(value, **limits):
    async def give():
        return value

    return await result_of(give, **limits)


@pytest.mark.parametrize(
    ("value", "content"),
    [
        ("hi", [TextPart("hi")]),
        (None, [TextPart("null")]),
        (["a", "é"], [TextPart('["a","é"]')]),
        (Item(title="a"), [TextPart('{"title":"a","count":1}')]),
        (Order([]), [TextPart('{"items":[],"colour":"red","tags":[]}')]),
        (IMAGE, [IMAGE]),
        (["See:", IMAGE, {"a": 1}], [TextPart("See:"), IMAGE, TextPart('{"a":1}')]),
    ],
)
async def test_values_become_parts(value, content):
    """Strings and parts are kept, and all else is JSON."""
    assert list((await returning(value)).content) == content


async def test_a_value_with_no_json_form_is_an_error():
    """Its repr is not sent in its place."""
    assert (await returning(object())).status == "error"


@pytest.mark.parametrize("cap", [1, 30, 100, 101, 102, 103, 999])
async def test_long_text_keeps_head_and_tail(cap):
    """The cap counts UTF-8 bytes over all parts, splits no character and spares images."""
    value = ["A" + "€" * 200, IMAGE, "middle" * 100, "😀" * 200 + "Z"]
    result = await returning(value, max_tool_result_bytes=cap)
    text = "".join(part.text for part in result.content if part != IMAGE)
    assert cap - 6 <= len(text.encode()) <= cap
    assert IMAGE in result.content
    if cap >= 100:
        assert (text[:2], text[-2:], text.count("2,002 bytes")) == ("A€", "😀Z", 1)


async def test_text_at_the_cap_is_whole():
    """Only text past the cap is cut."""
    assert (await returning("é" * 50, max_tool_result_bytes=100)).text == "é" * 50


async def test_binary_parts_are_never_cut():
    """Past their cap the result is an error that names the setting."""
    assert (await returning([IMAGE] * 2, max_tool_binary_bytes=200)).content == (IMAGE, IMAGE)
    result = await returning([IMAGE] * 2, max_tool_binary_bytes=199)
    assert result.status == "error"
    assert "max_tool_binary_bytes" in result.text
