"""Trio's task tree under a turn whose daemon and background call run beside a later step's call."""

import math

import trio
import trio.testing

from agentloop import Agent, ToolContext, ToolResultMessage, tool
from agentloop.testing import Call, ScriptedModel

from .task_tree import STYLES, as_svg, label_of, new_graph, tree_under

LEFT_ITS_STEP = {"fillcolor": "#ddf4ff", "color": "#0969da"}


async def watch_a_turn():
    """Gives each task's parent during the third step, and a note and style for those of tools."""
    root, notes = trio.lowlevel.current_task(), {}

    @tool(background_after=math.inf)
    async def dev_server(ctx: ToolContext) -> None:
        notes[trio.lowlevel.current_task()] = "daemon, from step 1", LEFT_ITS_STEP
        ctx.started("Listening.", daemon=True)
        await trio.sleep_forever()

    @tool(background_after=1)
    async def run_tests() -> None:
        notes[trio.lowlevel.current_task()] = "in the background, from step 2", LEFT_ITS_STEP
        await trio.sleep(60)

    async def read_file() -> None:
        notes[trio.lowlevel.current_task()] = "step 3 waits for it", STYLES["running"]
        await trio.sleep(10)

    calls = map(Call, ["dev_server", "run_tests", "read_file"])
    model = ScriptedModel(*calls, "Waiting.", "All green.")
    agent = Agent(model, tools=[dev_server, run_tests, read_file])
    async with agent.open_turn("Go", turn_id="A") as turn:
        await trio.sleep(5)
        parents = dict(tree_under(root))
        result = await turn.wait()
    left = [each.is_background for each in result.messages if isinstance(each, ToolResultMessage)]
    assert (result.output, left) == ("All green.", [True, True, None])
    assert len(notes.keys() & parents.keys()) == 3
    return {root: None} | parents, notes


def draw():
    parents, notes = trio.run(watch_a_turn, clock=trio.testing.MockClock(autojump_threshold=0))
    graph = new_graph("A turn's task tree, with calls in the background")
    names = {task: f"n{number}" for number, task in enumerate(parents)}
    for task, parent in parents.items():
        note, style = notes.get(task, ("running", STYLES["running"]))
        label = f'<{label_of(task, parent)}<br/><font point-size="10">{note}</font>>'
        graph.node(names[task], label, **style)
        if parent:
            graph.edge(names[parent], names[task])
    return as_svg(graph)
