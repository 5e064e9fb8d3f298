"""The smallest example works."""

from agentloop.testing import Call, ScriptedModel
from examples.ask_about_files import ask


async def test_the_model_sees_the_folders_files(tmp_path):
    """Names and sizes, as JSON."""
    (tmp_path / "notes.txt").write_text("four")
    model = ScriptedModel(Call("list_files"), "notes.txt.")
    assert await ask(model, "Which is the largest?", tmp_path) == "notes.txt."
    assert model.requests[1].messages[-1].text == '{"notes.txt":4}'
