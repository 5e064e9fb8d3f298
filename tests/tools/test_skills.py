"""Skills, from folders as people save them."""

import os
import subprocess
import sys

import pytest

from agentloop import Agent, ConfigError, ToolResultMessage
from agentloop.hooks import ShortenResults, TrimHistory
from agentloop.skills import Skills
from agentloop.testing import Call, ScriptedModel


def write(folder, text="---\ndescription: Folds.\n---\nFold it.\n", name="SKILL.md"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


async def results_of(skills, *calls):
    result = await Agent(ScriptedModel(list(calls), "done"), tools=[skills]).run("go")
    return [each for each in result.messages if isinstance(each, ToolResultMessage)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("fields", "listed"),
    [
        ("name: 2048\ndescription: no", "2048: no"),
        ("name:\xa0x\ndescription:\xa0Pasted", "x: Pasted"),
        ("description: Café --- menus", "folder: Café --- menus"),
        ("description: >-\n  One\n  two.\nname: x # y: z", "x: One two."),
        ('description: Use when: a "map"\n  is due:\nname: x', 'x: Use when: a "map" is due:'),
        ("description: 'A: b'\nlicense: See: it\nmetadata:\n  name: y\n\n  a: b", "folder: A: b"),
    ],
)
async def test_front_matter(tmp_path, fields, listed, encoding):
    text = f"--- \n{fields}\n---\n\n  Body\n---\nEnd\n"
    write(tmp_path / "folder", text.replace("\n", "\r\n").encode(encoding))
    skills = Skills(tmp_path)
    assert skills.instructions.splitlines()[1:] == [f"- {listed}"]
    (loaded,) = await results_of(skills, Call("load_skill", {"name": listed.split(":")[0]}))
    assert loaded.text == "  Body\n---\nEnd"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# Only a body", "no front matter"),
        ("---\ndescription: Never ends.\n", "no front matter"),
        ("---\n---\n", "no fields"),
        ("---\ndescription:\nname: a: b\n---\n", "no description"),
        ("---\ndescription: [a, b]\n---\n", "no description"),
        ('---\nname: x\ndescription: "Open\n---\n', "not YAML at line 3"),
        (b"\x89PNG\0", "not text"),
    ],
)
def test_a_broken_skill_is_left_out(tmp_path, caplog, text, cause):
    write(tmp_path / "broken", text)
    write(tmp_path / "sound")
    assert Skills(tmp_path).instructions.splitlines()[1:] == ["- sound: Folds."]
    (warning,) = caplog.messages
    assert str(tmp_path / "broken" / "SKILL.md") in warning and cause in warning


def test_folders(tmp_path, caplog):
    write(tmp_path / "mine" / "fold", "---\ndescription: Mine.\n---")
    write(tmp_path / "shared" / "fold")
    skills = Skills(tmp_path / "mine" / "fold", tmp_path / "mine", tmp_path / "shared")
    assert skills.instructions.splitlines()[1:] == ["- fold: Mine."]
    empty = Skills(tmp_path)
    assert (empty.tools, empty.instructions) == ([], "")
    shadowed, nothing = caplog.messages
    assert "has its name" in shadowed and "holds no skill" in nothing
    for wrong in [], [""], [[tmp_path]], [tmp_path / "no"], [tmp_path / "mine/fold/SKILL.md"]:
        with pytest.raises(ConfigError, match="folder"):
            Skills(*wrong)


async def test_only_text_files_inside_the_folder_are_read(tmp_path):
    folder = tmp_path / "fold"
    write(folder)
    write(folder, "Crease.", "notes/crane.md")
    write(folder, b"\0\1", "binary")
    write(folder, "x" * (4 * 2**20 + 1), "huge")
    write(tmp_path / "fold-too", "PRIVATE", "key")
    (folder / "link").symlink_to(tmp_path / "fold-too" / "key")
    (folder / "loop").symlink_to("loop")
    (folder / "alias").symlink_to("notes")
    os.mkfifo(folder / "pipe")
    refused = ["../fold-too/key", str(tmp_path / "fold-too/key"), "link", "loop/../link", "loop"]
    refused += ["pipe", "binary", "huge", "notes", "", "no", "a\0b", "x" * 5000]
    loaded, read, *others = await results_of(
        Skills(folder),
        Call("load_skill", {"name": "fold"}),
        *(
            Call("read_skill_file", {"name": "fold", "path": x})
            for x in ["alias/crane.md", *refused]
        ),
    )
    assert "notes/crane.md" in loaded.text and read.text == "Crease."
    for each in others:
        assert each.status == "error" and "cannot be read" in each.text


async def test_a_loaded_skill_stays_whole(tmp_path):
    async def work() -> str:
        return "Routine. " * 30

    body = "Fold it with care. " * 30
    write(tmp_path / "fold", f"---\ndescription: Folds.\n---\n{body}")
    model = ScriptedModel(Call("load_skill", {"name": "fold"}), *[Call("work")] * 30, "done")
    tools = [work, Skills(tmp_path), ShortenResults(100)]
    result = await Agent(model, tools=tools, hooks=[TrimHistory(max_tokens=2000)]).run("go")
    assert len(model.requests[-1].messages) < len(result.messages) - 10
    assert all(body in [m.text for m in each.messages] for each in model.requests[1:])


def test_a_missing_extra_is_named():
    script = "import sys; sys.modules['yaml'] = None; import agentloop.skills"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "agentloop[skills]" in done.stderr
