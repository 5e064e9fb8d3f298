"""The coding agent keeps to its folder, keeps files as they were saved, and asks first."""

import os

import pytest

from agentloop import ModelError
from agentloop.testing import Call, ScriptedModel, open_model_server
from examples.coding_agent import build_agent


async def use(folder, name, **arguments):
    result = await build_agent(ScriptedModel(Call(name, arguments), "Done.")).run("Go", deps=folder)
    return result.messages[-2]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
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
    """A yes runs the command without keys; the end of input is a no."""
    first = Call("shell", {"command": "env > env.txt #\x1b[2K\r"})
    second = Call("shell", {"command": "touch denied"})
    async with open_model_server(first, second, "Done\x1b[2J") as server:
        status, out, err = await run_example(
            "coding_agent", server, tmp_path, "Go", stdin=b"y\n", MODEL_API_KEY="hush"
        )
    assert (status, out, os.listdir(tmp_path)) == (0, "Done\\x1b[2J\n", ["env.txt"])
    assert r"run: 'env > env.txt #\x1b[2K\r'" in err
    env = (tmp_path / "env.txt").read_text()
    assert "PATH=" in env
    assert "hush" not in env
    assert "did not allow" in server.requests[2].messages[-1].text


async def test_an_error_gives_its_remedy(tmp_path, run_example):
    """Without a traceback."""
    async with open_model_server(ModelError("Bad key.", kind="auth")) as server:
        status, _, err = await run_example("coding_agent", server, tmp_path, "Go")
    assert status == 1
    assert "Bad key." in err
    assert "MODEL_API_KEY" in err


@pytest.mark.parametrize("path", [".env", ".env.local", "link"])
async def test_a_file_of_keys_is_not_opened(tmp_path, path):
    """Not by a link or a search either."""
    for name in (".env", ".env.local"):
        (tmp_path / name).write_text("KEY=private")
    (tmp_path / "link").symlink_to(tmp_path / ".env")
    assert "may hold keys" in (await use(tmp_path, "read_file", path=path)).text
    assert "private" not in (await use(tmp_path, "search", text="KEY", path=path)).text
