"""Trio's task tree under two running turns, read before, during and after a stop of one."""

import re

import graphviz
import trio
import trio.testing

from agentloop import Agent, ToolResultMessage
from agentloop.testing import Call, ScriptedModel

FONT = "Helvetica,Arial,sans-serif"
STYLES = {
    "running": {"fillcolor": "#dafbe1", "color": "#1a7f37"},
    "cancelled": {"fillcolor": "#fff1c2", "color": "#9a6700", "penwidth": "2"},
    "waiting": {"fillcolor": "#ffffff", "color": "#9a6700"},
    "ended": {"style": "rounded,dashed", "color": "#8c959f", "fontcolor": "#6e7781"},
}


def tree_under(task):
    """Each task below `task`, with its parent, in the order that puts A on top of the drawing."""
    children = [child for nursery in task.child_nurseries for child in nursery.child_tasks]
    for child in sorted(children, key=lambda child: child.name, reverse=True):
        yield child, task
        yield from tree_under(child)


async def watch_a_stop():
    """Gives the whole tree, and for each moment a caption and the state of each task."""
    root = trio.lowlevel.current_task()
    cleaning_up = set()

    async def search() -> None:
        try:
            await trio.sleep(60)
        finally:
            cleaning_up.add(trio.lowlevel.current_task())
            with trio.CancelScope(shield=True):
                await trio.sleep(1)

    async def look():
        await trio.testing.wait_all_tasks_blocked()
        states = dict.fromkeys(parents, "ended") | {root: "running"}
        for task, _ in tree_under(root):
            is_cancelled = task in cleaning_up or task._cancel_status.effectively_cancelled
            states[task] = "cancelled" if is_cancelled else "running"
        for task, parent in parents.items():
            # A turn's own task outlives the cancellation, to see its work end and give the result.
            if (states[task], states[parent]) == ("cancelled", "running"):
                states[parent] = "waiting"
        return states

    def agent(*tools):
        calls = [Call("search"), *(Call(each.name, {"prompt": "Go"}) for each in tools)]
        return Agent(ScriptedModel(calls, "Done."), tools=[search, *tools])

    with_subagent = agent(agent().as_tool(name="researcher"))
    async with (
        with_subagent.open_turn("Go", turn_id="A") as a,
        agent().open_turn("Go", turn_id="B") as b,
    ):
        await trio.testing.wait_all_tasks_blocked()
        parents = dict(tree_under(root))
        moments = {"1. Two turns run. A has called a tool and a sub-agent.": await look()}
        a.stop()
        moments["2. a.stop() cancels all that A began, and its tools clean up."] = await look()
        stopped = await a.wait()
        moments["3. a.wait() returns: nothing of A is left. B and your task run on."] = await look()
        assert (await b.wait()).status == "completed"
    results = [each.status for each in stopped.messages if isinstance(each, ToolResultMessage)]
    assert (stopped.status, results) == ("stopped", ["interrupted"] * 2)
    return {root: None} | parents, moments


def label_of(task, parent):
    if parent is None:
        return "your task"
    return re.sub(r"^turn:.{2,}", "turn:ID", task.name)  # a sub-agent's turn has a random id


def new_graph(title):
    return graphviz.Digraph(
        title,
        graph_attr={
            "rankdir": "LR",
            "fontname": FONT,
            "nodesep": "0.12",
            "ranksep": "0.25",
            "pad": "0.15",
        },
        node_attr={
            "shape": "box",
            "style": "rounded,filled",
            "fontname": FONT,
            "fontsize": "12",
            "width": "0.95",
        },
        edge_attr={"arrowhead": "none", "color": "#57606a"},
    )


def as_svg(graph):
    return re.sub(rb"<!--.*?-->\n|<!DOCTYPE.*?>\n", b"", graph.pipe("svg"), flags=re.DOTALL)


def draw():
    clock = trio.testing.MockClock(autojump_threshold=0)
    parents, moments = trio.run(watch_a_stop, clock=clock)
    graph = new_graph("A turn's task tree, and what a stop does")
    numbers = {task: number for number, task in enumerate(parents)}
    # Graphviz stacks clusters from the bottom up.
    for moment, (caption, states) in reversed(list(enumerate(moments.items()))):
        with graph.subgraph(name=f"cluster_{moment}") as panel:
            panel.attr(
                label=f"<<b>{caption}</b>>",
                labeljust="l",
                fontsize="13",
                peripheries="0",
                margin="12",
            )
            for task, parent in parents.items():
                node, state = f"n{moment}_{numbers[task]}", states[task]
                label = f'<{label_of(task, parent)}<br/><font point-size="10">{state}</font>>'
                panel.node(node, label, **STYLES[state])
                if parent:
                    style = "dashed" if state == "ended" else "solid"
                    panel.edge(f"n{moment}_{numbers[parent]}", node, style=style)
    return as_svg(graph)
