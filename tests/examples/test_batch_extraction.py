"""Batch extraction is bounded, fails one document at a time, and can be resumed."""

import json
import math
import signal
import subprocess

import pytest
import trio

from agentloop import ConfigError, ModelError
from agentloop.testing import ScriptedModel, Wait, open_model_server
from examples.batch_extraction import Batch, build_agent


def echo(request):
    text = request.messages[0].text
    if text == "nonsense":
        return "Not JSON."
    return json.dumps({"title": text, "summary": "", "date": "2020-01-02", "names": []})


def titles(out):
    entries = [json.loads(line) for line in out.read_text().splitlines()]
    return sorted((entry["file"], entry["record"]["title"]) for entry in entries)


def fill(folder, **documents):
    for name, data in documents.items():
        (folder / name).write_bytes(data)
    return folder / "out.jsonl"


async def test_only_so_many_run_at_once(tmp_path):
    """And all are done."""
    out = fill(tmp_path, **{f"d{n}": b"text" for n in range(12)})
    running, peak, full = 0, 0, trio.Event()

    async def reply(request):
        nonlocal running, peak
        running += 1
        peak = max(peak, running)
        if running == 3:
            full.set()
        await full.wait()
        await trio.sleep(0.01)
        running -= 1
        return echo(request)

    await Batch(build_agent(ScriptedModel(reply)), tmp_path, out, jobs=3).run()
    assert (peak, len(titles(out))) == (3, 12)


async def test_bad_documents_fail_alone(tmp_path, run_example):
    """Ordinary files are read as their authors meant, and the rest are named with a reason."""
    good = {name: "é\r\n€".encode(name) for name in ("cp1252", "utf-16", "utf-8-sig")}
    bad = {"[bold]empty\x1b": b"", "pdf": b"%PDF-1.4", "big": b"x" * 200_001, "odd": b"nonsense"}
    out = fill(tmp_path, **good, **bad)
    async with open_model_server(echo) as server:
        status, _, err = await run_example("batch_extraction", server, tmp_path, "--out", out)
    assert (status, titles(out)) == (1, [(name, "é\n€") for name in good])
    for text in ("[bold]empty\\x1b: It is empty", "pdf is binary", "--max-bytes", "odd: "):
        assert text in err
    assert "3 extracted, 0 skipped, 4 failed, 0 left." in err


async def test_ctrl_c_then_rerun(tmp_path, command, run_example):
    """What was finished is kept, and is not asked for again."""
    out = fill(tmp_path, a=b"one", b=b"two")
    hanging = trio.Event()

    def reply(request):
        if request.messages[0].text == "two" and not hanging.is_set():
            hanging.set()
            return Wait(math.inf)
        return echo(request)

    async def interrupt(task_status):
        argv = command(*arguments)
        await trio.run_process(
            argv, stderr=subprocess.DEVNULL, check=False, task_status=task_status
        )

    async with open_model_server(reply) as server:
        arguments = ("batch_extraction", server, tmp_path, "--out", out, "--jobs", "1")
        with trio.fail_after(60):
            async with trio.open_nursery() as nursery:
                process = await nursery.start(interrupt)
                await hanging.wait()
                assert titles(out) == [("a", "one")]
                process.send_signal(signal.SIGINT)
        assert process.returncode == 130
        status, _, _ = await run_example(*arguments)
    assert (status, titles(out)) == (0, [("a", "one"), ("b", "two")])
    assert [request.messages[0].text for request in server.requests] == ["one", "two", "two"]


async def test_a_torn_line_is_redone_and_a_foreign_file_is_kept(tmp_path):
    """Only this program's own unfinished line is ever removed."""
    out = fill(tmp_path, a=b"one")
    batch = Batch(build_agent(ScriptedModel(echo)), tmp_path, out)
    out.write_text('{"file": "a", "rec')
    await batch.run()
    assert titles(out) == [("a", "one")]
    out.write_text("My notes")
    with pytest.raises(ConfigError, match="--out"):
        await batch.run()
    assert out.read_text() == "My notes"


async def test_a_bad_key_ends_the_batch(tmp_path, run_example):
    """It is not tried for every document."""
    out = fill(tmp_path, a=b"one", b=b"two")
    async with open_model_server(lambda request: ModelError("Bad key.", kind="auth")) as server:
        arguments = (tmp_path, "--out", out, "--jobs", "1")
        status, _, err = await run_example("batch_extraction", server, *arguments)
    assert (status, len(server.requests)) == (1, 1)
    assert "Bad key." in err


async def test_a_changed_file_is_extracted_again(tmp_path):
    """Its old record does not pass for its present one."""
    batch = Batch(build_agent(ScriptedModel(echo)), tmp_path, fill(tmp_path, a=b"1", b=b"2"))
    await batch.run()
    fill(tmp_path, b=b"3")
    await batch.run()
    await batch.run()
    assert titles(batch.out) == [("a", "1"), ("b", "2"), ("b", "3")]
