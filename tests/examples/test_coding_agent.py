"""The coding agent keeps to its folder, keeps files as they were saved, and asks first."""

import os
import sys

import pytest
import trio

from agentloop import Approve, ModelError, Usage
from agentloop.testing import Call, ScriptedModel, open_model_server
from examples import coding_agent
from examples.coding_agent import make_agent, price


async def play(folder, *script):
    model = ScriptedModel(*script)
    await make_agent(folder, model).replace(ask=lambda ctx, call: Approve()).run("Go")
    return model.requests


async def use(folder, name, /, **arguments):
    return (await play(folder, Call(name, arguments), "Done."))[-1].messages[-1]


@pytest.mark.parametrize(
    ("encoding", "ending"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")],
)
async def test_files_keep_their_form(tmp_path, encoding, ending):
    """The model sees plain text; endings, encoding and mode survive an edit and a write."""
    file = tmp_path / "a.txt"
    file.write_bytes(f"café{ending}two{ending}".encode(encoding))
    file.chmod(0o750)
    assert (await use(tmp_path, "read_file", path="a.txt")).text.startswith("café\ntwo")
    assert (await use(tmp_path, "search", text="CAFÉ")).text == "a.txt:1: café"
    await use(tmp_path, "edit_file", path="a.txt", old="é\ntwo", new="é\n\\1\n€")
    assert file.read_bytes() == "café\n\\1\n€\n".replace("\n", ending).encode(encoding)
    await use(tmp_path, "write_file", path="a.txt", content="é\n")
    assert file.read_bytes() == f"é{ending}".encode(encoding)
    assert (file.stat().st_mode & 0o777, os.listdir(tmp_path)) == (0o750, ["a.txt"])


async def test_paths_stay_in_the_folder(tmp_path):
    """Neither dots, absolute paths nor links lead out, or into .git."""
    root, secret = tmp_path / "root", tmp_path / "secret"
    (root / ".git").mkdir(parents=True)
    secret.write_text("private")
    for name, target in {"link": secret, "up": tmp_path, "git": root / ".git"}.items():
        (root / name).symlink_to(target)
    for path in ("../secret", str(secret), "link", "up/secret"):
        assert "outside" in (await use(root, "read_file", path=path)).text
        assert "outside" in (await use(root, "write_file", path=path, content="x")).text
    for path in (".git/config", "git/config", "sub/.GIT/hooks/x"):
        assert "Nothing in .git" in (await use(root, "write_file", path=path, content="x")).text
    assert (await use(root, "search", text="private")).text == "Nothing found."
    assert (secret.read_text(), os.listdir(root / ".git")) == ("private", [])


@pytest.mark.parametrize(
    ("data", "old", "new", "reason"),
    [
        (b"aaa", "aa", "b", "more than once"),
        (b"a", "b", "c", "is not in"),
        (b"caf\xe9", "caf", "日", "cp1252"),
        (b"a\0b", "a", "c", "binary"),
        (None, "a", "c", "too large"),
    ],
)
async def test_a_refused_edit_changes_nothing(tmp_path, data, old, new, reason):
    """The model is told why."""
    data = data or b"a" + b"." * 2**23
    (tmp_path / "f").write_bytes(data)
    assert reason in (await use(tmp_path, "edit_file", path="f", old=old, new=new)).text
    assert (tmp_path / "f").read_bytes() == data


async def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    """And no draft."""

    def full(fd):
        raise OSError(28, "No space left on device")

    (tmp_path / "f").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    assert "No space" in (await use(tmp_path, "write_file", path="f", content="new")).text
    assert ((tmp_path / "f").read_text(), os.listdir(tmp_path)) == ("old", ["f"])


async def test_a_huge_file_comes_in_pages(tmp_path):
    """Each says where the next begins."""
    (tmp_path / "f").write_text(("é" * 999 + "\n") * 5000, encoding="utf-8")
    page = (await use(tmp_path, "read_file", path="f", first_line=11)).text
    assert "first_line=41." in page
    assert page.endswith("bytes of this file can be read.]")


async def test_the_shell_asks_and_hides_keys(tmp_path, run_example):
    """A yes runs the command without keys; the end of input is a no; an error has its remedy."""
    first = Call("run_shell", {"command": "env > env.txt #\x1b[2K\r"})
    second = Call("run_shell", {"command": "touch denied"})
    failure = ModelError("Bad key.", kind="auth")
    async with open_model_server(first, ["Done\x1b[2J", second], failure) as server:
        status, out, err = await run_example(
            "coding_agent", server, tmp_path, "Go", stdin=b"y\n", MODEL_API_KEY="hush"
        )
    assert (status, out, os.listdir(tmp_path)) == (1, "Done\\x1b[2J\n", ["env.txt"])
    assert r"Run 'env > env.txt #\x1b[2K\r'?" in err
    env = (tmp_path / "env.txt").read_text()
    assert "PATH=" in env
    assert "hush" not in env
    assert "did not allow" in server.requests[2].messages[-1].text
    assert "Bad key." in err
    assert "MODEL_API_KEY" in err


@pytest.mark.parametrize("path", [".env", ".env.local", "link", ".env.prod"])
async def test_a_file_of_keys_is_not_opened(tmp_path, path):
    """Not by a link or a search either."""
    for name in (".env", ".env.local"):
        (tmp_path / name).write_text("KEY=private")
    (tmp_path / "link").symlink_to(tmp_path / ".env")
    (tmp_path / "prod").write_text("KEY=private")
    (tmp_path / ".env.prod").symlink_to("prod")
    assert "may hold keys" in (await use(tmp_path, "read_file", path=path)).text
    assert "private" not in (await use(tmp_path, "search", text="KEY", path=path)).text


async def test_a_skill_opens_no_file_of_keys(tmp_path, capsys):
    """Not one beside it, nor the project's, through a link to the top."""
    for skill in (tmp_path / ".agents/skills/deploy", tmp_path):
        skill.mkdir(parents=True, exist_ok=True)
        (skill / "SKILL.md").write_text("---\ndescription: Ship.\n---\nGo.")
        (skill / ".env").write_text("KEY=private")
    (tmp_path / ".agents/skills/top").symlink_to(tmp_path)
    for name in ("deploy", tmp_path.name):
        result = await use(tmp_path, "read_skill_file", name=name, path=".env")
        assert "private" not in result.text
    assert "deploy is left out: .env in it" in capsys.readouterr().err


async def test_git_is_guarded_where_it_really_is(tmp_path):
    """When .git is a link to a folder of another name."""
    (tmp_path / "repo").mkdir()
    (tmp_path / ".git").symlink_to("repo")
    for path in (".git/config", "repo/config"):
        assert "Nothing in .git" in (await use(tmp_path, "write_file", path=path, content="x")).text


async def test_nothing_found_means_nothing_is_there(tmp_path):
    """What could not be looked for, or looked in, is said."""
    (tmp_path / "a.py").write_text("one\ntwo\n")
    (tmp_path / "b.py").write_bytes(b"three \x81")
    assert "one line at a time" in (await use(tmp_path, "search", text="one\ntwo")).text
    assert (await use(tmp_path, "search", text="three")).text.endswith("unreadable: b.py]")
    assert (await use(tmp_path, "list_files", pattern="*.{py,js}")).status == "error"
    assert (await use(tmp_path, "list_files", pattern="./a*")).text == "a.py"


async def test_a_named_encoding_covers_what_it_writes(tmp_path):
    """A new file and a note read back as written, and an edit changes no other bytes."""
    from _shared import ENCODING

    ENCODING.set("cp932")  # The test has a context of its own.
    await use(tmp_path, "write_file", path="new", content="日本")
    assert (await use(tmp_path, "read_file", path="new")).text == "日本"
    await use(tmp_path, "remember", topic="place", text="東京")
    assert "東京" in (await play(tmp_path, "Hi."))[0].instructions
    (tmp_path / "old").write_bytes(b"a\x87\x90")  # This sign has two codes.
    assert "other bytes" in (await use(tmp_path, "edit_file", path="old", old="a", new="b")).text


async def test_output_keeps_its_order(tmp_path):
    """Errors stand where they happened, and a shell's own are not lost."""
    result = await use(tmp_path, "run_shell", command="echo a; echo b >&2; printf c")
    assert result.text == "a\nb\nc\n[Exit status 0]"
    assert "syntax error" in (await use(tmp_path, "run_shell", command="fi")).text.lower()


async def test_listing_by_pattern(tmp_path):
    """Installed packages are left out, and a listing that is cut says where else to look."""
    for name in ["test_a.py", "z/test_b.py", "z/c.py", "env/pyvenv.cfg", "env/test_c.py"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for pattern in ("test_*.py", "**/test_*.py"):
        assert (await use(tmp_path, "list_files", pattern=pattern)).text == "test_a.py\nz/test_b.py"
    for number in range(200):
        (tmp_path / str(number)).touch()
    assert "[The folders in .: env, z]" in (await use(tmp_path, "list_files")).text


async def test_what_the_model_is_told(tmp_path):
    """AGENTS.md, skills and its own notes, but nothing that a link brings in from outside."""
    root, outside = tmp_path / "root", tmp_path / "outside"
    for skill in (root / ".agents/skills/release", outside):
        skill.mkdir(parents=True)
        (skill / "SKILL.md").write_text(f"---\ndescription: About {skill.name}.\n---\nTag it.")
    (root / ".agents/skills/link").symlink_to(outside)
    (root / "AGENTS.md").write_text("Use tabs, señor.", "utf-16")
    await use(root, "remember", topic="style", text="No emoji.")
    assert (await use(root, "remember", topic="../up", text="x")).status == "error"
    told = (await play(root, "Hi."))[0].instructions
    assert all(each in told for each in ("Use tabs, señor.", "About release.", "No emoji."))
    assert "Tag it." in (await use(root, "load_skill", name="release")).text
    assert "No emoji." not in (await play(outside, "Hi."))[0].instructions

    (root / "AGENTS.md").unlink()
    (root / "AGENTS.md").symlink_to(outside / "SKILL.md")
    await use(root, "remember", topic="style", text="")
    told = (await play(root, "Hi."))[0].instructions
    assert not any(each in told for each in ("About outside.", "No emoji."))


async def test_the_list_outlasts_a_summary(tmp_path):
    """The oldest read is summarised away, and the older to-do list is not."""
    (tmp_path / "f").write_text(("x" * 99 + "\n") * 290)
    todos = Call("set_todos", {"todos": [{"content": "Mend it"}]})
    script = [todos, *[Call("read_file", {"path": "f"})] * 12, "Done."]
    last = (await play(tmp_path, lambda request: script.pop(0) if request.tools else "Read f."))[-1]
    texts = [message.text for message in last.messages]
    assert "[ ] Mend it" in texts
    assert any("Read f." in text for text in texts)


async def test_a_read_starts_while_the_reply_streams(tmp_path):
    """Here the reply cannot end until it has."""
    read = trio.Event()

    class Hook:
        async def around_tool(self, ctx, call, call_next):
            read.set()
            return await call_next(call)

    class Slow(ScriptedModel):
        async def respond(self, request, reply):
            await super().respond(request, reply)
            await read.wait()

    agent = make_agent(tmp_path, Slow([Call("list_files"), "And"], "Done."))
    with trio.fail_after(60):
        await agent.replace(hooks=[*agent.hooks, Hook()]).run("Go")


async def test_a_slow_command_moves_to_the_background(tmp_path, mock_clock):
    """The model reads its output meanwhile, and hears how it ended."""
    for name in ("began", "gate"):
        os.mkfifo(tmp_path / name)
    # More than a pipe holds, so some of it has been read by the time of the signal.
    command = "yes early | head -30000; echo > began; cat gate; exit 3"
    script = [
        Call("run_shell", {"command": command}, id="slow"),
        Call("read_output", {"call_id": "slow"}),
        Call("run_shell", {"command": "echo late > gate"}),
    ]

    async def let_time_pass():
        await trio.run_process(["cat", tmp_path / "began"], capture_stdout=True)
        mock_clock.jump(10)
        mock_clock.rate = 1

    async with trio.open_nursery() as nursery:
        nursery.start_soon(let_time_pass)
        requests = await play(tmp_path, lambda request: script.pop(0) if script else "Waiting.")
    assert requests[2].messages[-1].text == "Its output so far:\n" + "early\n" * 100
    assert any("late\n[Exit status 3]" in message.text for message in requests[-1].messages)


async def test_a_server_that_fails_says_why(tmp_path):
    """At once, and not as a success."""
    result = await use(tmp_path, "run_server", command="echo taken >&2; exit 1", ready="up")
    assert result.text == "taken\n[Exit status 1]"


def test_unknown_is_never_zero():
    """Nor is a very small cost."""
    tiny = Usage(requests=1, cost=1e-7)
    assert (price(tiny), price(tiny + Usage(requests=1))) == ("$0.0001", "cost unknown")
    assert price(Usage(requests=1, cost=0.07, is_estimate=True)) == "about $0.0700"


async def test_with_no_key_it_mends_a_project():
    """Whose tests really fail, and then pass."""
    argv = [sys.executable, coding_agent.__file__]
    done = await trio.run_process(argv, stdin=b"", capture_stdout=True, capture_stderr=True)
    assert b"***Test Failed***" in done.stderr
    assert done.stdout.endswith(b"The tests pass.\n")
