"""The examples say when they guessed an encoding, and --encoding replaces the guess."""

import contextvars

import pytest

from agentloop import ToolError
from agentloop.testing import Call, open_model_server

REMEDY = "a.txt is not UTF-8, so it was read as cp1252. Choose another with --encoding"


async def test_the_flag_reaches_the_tools(tmp_path, run_example):
    """The user is told once of a guess, however often the file is read."""
    (tmp_path / "a.txt").write_text("Привет", "cp1251")
    (tmp_path / "empty").touch()
    script = Call("search", {"text": "x"}), Call("read_file", {"path": "a.txt"}), "Done."
    async with open_model_server(*script, *script) as server:
        _, _, err = await run_example("coding_agent", server, tmp_path, "Go")
        assert (err.count(REMEDY), "REPLACEMENT" in err) == (1, False)
        _, _, err = await run_example("coding_agent", server, tmp_path, "Go", "--encoding=cp1251")
    assert (server.requests[-1].messages[-1].text, "UTF-8" in err) == ("Привет", False)


async def test_the_flag_reaches_a_batch(tmp_path, run_example):
    """Its documents are read in threads of its own."""
    (tmp_path / "a.txt").write_text("Привет", "cp1251")
    record = '{"title": "", "summary": "", "date": null, "names": []}'
    async with open_model_server(record, record) as server:
        batch = "batch_extraction", server, tmp_path, "--out"
        assert REMEDY in (await run_example(*batch, tmp_path / ".1"))[2]
        _, _, err = await run_example(*batch, tmp_path / ".2", "--encoding=cp1251")
    assert (server.requests[-1].messages[0].text, "UTF-8" in err) == ("Привет", False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_file_cut_inside_a_character(tmp_path, encoding):
    """It is still read in its own encoding."""
    from _shared import load

    text = "aé€😀" * 4
    (tmp_path / "f").write_text(text, encoding)
    for size in range(12, 24):
        file = load(tmp_path / "f", max_bytes=size)
        assert file.text
        assert text.startswith(file.text)


def load_as(path, data, named):
    from _shared import ENCODING, load

    path.write_bytes(data)
    context = contextvars.copy_context()
    context.run(ENCODING.set, named)
    return context.run(load, path)


@pytest.mark.parametrize(
    ("text", "saved", "named"),
    [
        ("Привет", "utf-16-le", "utf-16-le"),
        ("日本", "iso2022_jp", "iso2022_jp"),
        ("Привет", "utf-8-sig", "cp1251"),
        ("", "utf-16", None),
    ],
)
def test_a_named_encoding_is_obeyed(tmp_path, text, saved, named):
    """A byte order mark names one too, and comes first."""
    file = load_as(tmp_path / "f", text.encode(saved), named)
    assert (file.text, file.bom + text.encode(file.encoding)) == (text, text.encode(saved))


@pytest.mark.parametrize(("data", "named"), [(b"\xcf\x98", "cp1251"), (b"caf\xe9 \x81 ok", None)])
def test_what_does_not_fit_is_refused(tmp_path, data, named):
    """No other encoding is tried, whichever detectors are installed."""
    with pytest.raises(ToolError, match="Save it as UTF-8"):
        load_as(tmp_path / "f", data, named)
