"""Tool hooks see a result uncut. The cut and the pin come after them, on a stop too."""

import attrs
import pytest
import trio

from agentloop import AgentloopError, Limits, ToolContext, ToolError, ToolStarted
from tests.support import agent_calling, read_until, tool_results

SMALL = Limits(max_tool_result_bytes=200)


class Redact:
    def __init__(self):
        self.seen = []

    async def around_tool(self, ctx, call, call_next):
        result = await call_next(call)
        self.seen.append(result.text)
        return attrs.evolve(result, content=result.text.replace("secret" * 100, "*" * 600))


@pytest.mark.parametrize("is_stopped", [False, True])
async def test_a_secret_across_the_cut_is_redacted(is_stopped):
    text, began = "a" + "secret" * 100 + "z", trio.Event()

    async def read(ctx: ToolContext) -> str:
        ctx.pin("file")
        began.set()
        with trio.CancelScope(shield=True):
            await trio.sleep(0.01)
        return text

    async with agent_calling(read, hooks=[hook := Redact()], limits=SMALL).open_turn("go") as turn:
        await read_until(turn, ToolStarted)
        await began.wait()
        if is_stopped:
            turn.stop()
        (result,) = tool_results(await turn.wait())
    assert (hook.seen, result.status, result.pin, result.form) == ([text], "ok", "file", None)
    assert (len(result.text), "secret" in result.text) == (200, False)


@pytest.mark.parametrize("hooks", [[], [Redact()]])
async def test_only_a_running_call_that_succeeds_is_pinned(hooks):
    kept = []

    async def good(ctx: ToolContext) -> None:
        kept.append(ctx)
        ctx.pin("first")
        ctx.pin("last")

    async def bad(ctx: ToolContext) -> None:
        ctx.pin("bad")
        raise ToolError("no")

    result = await agent_calling(good, bad, hooks=hooks).run("go")
    assert [each.pin for each in tool_results(result)] == ["last", None]
    with pytest.raises(AgentloopError, match="has returned"):
        kept[0].pin("late")
