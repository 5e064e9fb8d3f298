"""Plays a scenario from an asyncio host, whose tools, hooks and reader all await asyncio.

asyncio has no virtual time, so a second is short, and a scenario's interleaving varies a little.
"""

import asyncio
import contextlib

import trio

from agentloop import Agent
from agentloop.testing import ScriptedModel
from tests.promises.playing import Play
from tests.support import live_tasks, read_all


class Host:
    """The task that takes the turns, with the members of a cancel scope that the promises read."""

    def __init__(self, coroutine):
        self.task = asyncio.create_task(coroutine)
        self.cancel_called = self.cancelled_caught = False

    def cancel(self):
        """Again on every tick until it ends, as AnyIO does."""
        self.cancel_called = True
        if self.task is not None and self.task.cancel():
            self.task.get_loop().call_soon(self.cancel)

    async def wait(self):
        """Gives the task's error."""
        await asyncio.wait([self.task])
        task, self.task = self.task, None
        self.cancelled_caught = task.cancelled()
        return None if task.cancelled() else task.exception()


class AsyncioPlay(Play):
    second = 0.0002
    cancelled = asyncio.CancelledError
    now = staticmethod(lambda: 0)  # promptness can be judged only in virtual time

    def run(self):
        asyncio.run(self.main())

    async def sleep(self, seconds):
        for _ in range(min(int(seconds * 6), 30)):
            await asyncio.sleep(0)

    @contextlib.contextmanager
    def shielded(self):
        """A tool is cancelled once, which may land in its clean-up but never cuts that twice."""
        with contextlib.suppress(asyncio.CancelledError):
            yield
        self.cancelled_twice |= asyncio.current_task().cancelling() > 1

    async def emit(self, ctx):
        try:
            await super().emit(ctx)
        except asyncio.CancelledError:  # which may land once the event has been sent
            self.in_doubt[ctx.call_id] += 1
            raise

    async def main(self):
        asked, is_over = asyncio.Event(), asyncio.Event()

        async def answer_last(request):
            asked.set()
            await is_over.wait()
            return "fine"

        sibling = asyncio.create_task(Agent(ScriptedModel(answer_last)).run("go"))
        await asked.wait()
        before = live_tasks() | asyncio.all_tasks()
        trio.lowlevel.add_instrument(self)
        self.host = Host(self.take_turns())
        self.raised = await self.host.wait()
        trio.lowlevel.remove_instrument(self)
        self.tasks_left = (live_tasks() | asyncio.all_tasks()) - before
        self.unreaped_at_exit = set(self.begun) - set(self.cleaned)
        self.events += await read_all(self.turn)
        is_over.set()
        self.sibling_result = await sibling
