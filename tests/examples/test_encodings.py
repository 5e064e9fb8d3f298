"""The examples say when they guessed an encoding, and --encoding replaces the guess."""

import pytest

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
