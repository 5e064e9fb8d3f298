"""Small things that many tests share."""

import trio

from agentloop import Agent, ToolResultMessage
from agentloop.testing import Call, ScriptedModel


def agent_calling(*tools, then="done", **options):
    """An agent whose model calls each tool once, in one step, and then answers."""
    calls = [Call(getattr(tool, "name", None) or tool.__name__) for tool in tools]
    return Agent(ScriptedModel(calls, then), tools=tools, **options)


def tool_results(result):
    return [message for message in result.messages if isinstance(message, ToolResultMessage)]


def statuses(result):
    return [message.status for message in tool_results(result)]


def offered(request):
    return {spec.name for spec in request.tools}


def of_type(events, *classes):
    return [event for event in events if isinstance(event, classes)]


async def read_all(turn):
    return [event async for event in turn]


async def read_until(turn, cls, count=1):
    """Read up to and including the `count`th event of this class."""
    events = []
    async for event in turn:
        events.append(event)
        if len(of_type(events, cls)) == count:
            return events
    raise AssertionError(f"the turn ended without {count} {cls.__name__}: {events}")


def live_tasks():
    """Every task in this Trio run."""
    found, queue = set(), [trio.lowlevel.current_root_task()]
    while queue:
        task = queue.pop()
        found.add(task)
        queue += [child for nursery in task.child_nurseries for child in nursery.child_tasks]
    return found


class StepCounter(trio.abc.Instrument):
    """Counts how often any task is woken."""

    steps = 0

    def before_task_step(self, task):
        self.steps += 1
