"""The end of `asyncio.run` cancels every task at once. Turns must still end as a stop ends them."""

import asyncio
import contextlib

import pytest

from agentloop import open_asyncio, open_scheduler, tool
from agentloop.store import open_store
from tests.hosts.support import calling, results

MANY = 12  # asyncio cancels its tasks in no set order


@pytest.fixture(params=["asyncio", "uvloop"])
def run(request):
    factory = pytest.importorskip(request.param).new_event_loop

    def run(main):
        with asyncio.Runner(loop_factory=factory) as runner:
            return runner.run(main())

    return run


class Bookings:
    def __init__(self):
        self.begun = self.cleaned = 0
        self.tasks, self._changed = [], asyncio.Event()

    async def book(self) -> None:
        self.begun += 1
        self._changed.set()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            self.cleaned += 1

    async def leave_running(self, *coroutines, until=1):
        self.tasks += map(asyncio.create_task, coroutines)
        async with asyncio.timeout(20):
            while self.begun < until:
                await self._changed.wait()
                self._changed.clear()


class Passing:
    async def around_tool(self, ctx, call, call_next):
        return await call_next(call)


def agent_of(shape, book):
    async def gathering() -> None:
        await asyncio.gather(book())

    async def grouping(depth: int = 1) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(grouping(depth - 1) if depth else book())

    async def nesting() -> None:
        await calling(book).run("go")

    class Booking:
        async def around_tool(self, ctx, call, call_next):
            await book()

    async def delegating() -> None: ...

    if shape == "sub-agent":
        child = calling(book).as_tool(name="child", description="Books.")
        return calling(child, arguments={"prompt": "go"})
    return {
        "tool": calling(book),
        "task of a tool": calling(gathering),
        "task groups": calling(grouping),
        "nested turn": calling(nesting),
        "under a hook": calling(book, hooks=[Passing()]),
        "hook": calling(delegating, hooks=[Booking()]),
    }[shape]


@pytest.mark.parametrize(
    "shape",
    ["tool", "task of a tool", "task groups", "nested turn", "sub-agent", "under a hook", "hook"],
)
@pytest.mark.parametrize("owner_dawdles", [False, True])
def test_every_clean_up_ends_and_every_call_is_interrupted(run, shape, owner_dawdles, caplog):
    bookings, turns = Bookings(), []
    agent = agent_of(shape, bookings.book)

    async def serve():
        async with agent.open_turn("go") as turn:
            turns.append(turn)
            try:
                await turn.wait()
            finally:
                if owner_dawdles:
                    await asyncio.sleep(0.03)

    run(lambda: bookings.leave_running(*(serve() for _ in range(MANY)), until=MANY))
    assert (bookings.begun, bookings.cleaned) == (MANY, MANY)
    for turn in turns:
        assert (turn.result.status, turn.result.stop_reason) == ("stopped", "cancelled")
        assert [status for status, _ in results(turn.result)] == ["interrupted"]
    assert not caplog.records


def test_a_gathered_task_that_outlasts_its_call_is_not_cancelled_again(run):
    bookings = Bookings()

    async def work() -> None:
        await asyncio.gather(asyncio.Event().wait(), bookings.book())

    run(lambda: bookings.leave_running(*(calling(work).run("go") for _ in range(MANY)), until=MANY))
    assert bookings.cleaned == MANY


def test_a_failed_gather(run):
    """One turn is still running when the loop ends, and another is already cleaning up."""
    bookings = Bookings()

    async def fail():
        await bookings.leave_running(calling(bookings.book).run("go"), until=2)
        bookings.tasks[0].cancel()
        await asyncio.sleep(0.001)
        raise KeyError

    async def main():
        await asyncio.gather(calling(bookings.book).run("go"), fail())

    with pytest.raises(KeyError):
        run(main)
    assert bookings.cleaned == 2


def test_background_turns_are_stored_as_interrupted(run, tmp_path):
    bookings = Bookings()

    async def serve():
        async with open_store(tmp_path / "db") as store, open_scheduler(store=store) as scheduler:
            for number in range(MANY):
                await scheduler.start_turn(
                    calling(bookings.book), "go", conversation_id=f"c{number}"
                )
            await asyncio.Event().wait()

    async def read():
        async with open_store(tmp_path / "db") as store:
            for number in range(MANY):
                assert (await store.latest_turn(f"c{number}")).status == "stopped"
                messages = [each async for each in store.iter_messages(f"c{number}")]
                assert messages[-1].status == "interrupted"

    run(lambda: bookings.leave_running(serve(), until=MANY))
    assert bookings.cleaned == MANY
    run(read)


def test_an_uninterruptible_tool_is_spared(run):
    bookings, turns = Bookings(), []

    @tool(interruptible=False, timeout=20)
    async def pay() -> str:
        await bookings.leave_running(bookings.book())
        await asyncio.sleep(0.05)
        return "paid"

    async def serve():
        async with calling(pay).open_turn("go") as turn:
            turns.append(turn)
            await turn.wait()

    run(lambda: bookings.leave_running(serve()))
    assert results(turns[0].result) == [("ok", "paid")]


def test_an_entered_client_outlasts_the_tools(run):
    bookings, seen = Bookings(), []

    @contextlib.asynccontextmanager
    async def client():
        try:
            yield
        finally:
            await asyncio.sleep(0.001)
            seen.append(bookings.cleaned)

    async def serve():
        async with open_asyncio() as aio:
            await aio.enter(client)
            await calling(bookings.book).run("go")

    run(lambda: bookings.leave_running(serve()))
    assert seen == [1] and bookings.tasks[0].cancelled()


def test_a_shutdown_handler_that_cancels_every_task(run):
    bookings = Bookings()

    async def main():
        async with open_scheduler() as scheduler:
            agent = calling(bookings.book)
            handle = await scheduler.start_turn(agent, "go")
            await bookings.leave_running(*(agent.run("go") for _ in range(MANY)), until=MANY + 1)
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.wait(others)
            assert [status for status, _ in results(await handle.wait())] == ["interrupted"]

    run(main)
    assert bookings.cleaned == MANY + 1


def test_a_stop_reaches_a_tool_that_took_back_another_cancellation(run):
    bookings, tasks = Bookings(), []

    async def stubborn() -> None:
        tasks.append(asyncio.current_task())
        with contextlib.suppress(asyncio.CancelledError):
            await bookings.book()
        tasks[0].uncancel()
        await bookings.book()

    async def main():
        async with calling(stubborn).open_turn("go"):
            await bookings.leave_running()
            tasks[0].cancel()

    run(main)
    assert bookings.cleaned == 2


@pytest.mark.parametrize("has_factory", [False, True])
def test_the_tasks_of_an_uninterruptible_tool(run, has_factory):
    """They are spared too. The program's own task factory stays, and then a cut is no failure."""
    bookings, turns, ending = Bookings(), [], asyncio.Event()

    def factory(loop, coroutine, **options):
        return asyncio.Task(coroutine, loop=loop, **options)

    async def charge():
        await bookings.leave_running(bookings.book())
        await ending.wait()

    async def witness():
        try:
            await asyncio.Event().wait()
        finally:
            ending.set()

    @tool(interruptible=False, timeout=20)
    async def pay() -> None:
        await asyncio.gather(charge())

    async def serve():
        async with calling(pay).open_turn("go") as turn:
            turns.append(turn)
            await turn.wait()

    async def main():
        asyncio.get_running_loop().set_task_factory(factory if has_factory else None)
        await bookings.leave_running(witness(), serve())

    run(main)
    assert results(turns[0].result)[0][0] == ("interrupted" if has_factory else "ok")
    assert bookings.cleaned == 1


def test_a_stray_task_ends_though_it_took_back_a_cancellation(run):
    bookings, left = Bookings(), asyncio.Event()

    async def stray():
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await left.wait()
            asyncio.current_task().uncancel()
        await bookings.book()

    async def work() -> None:
        task = asyncio.create_task(stray())
        try:
            await bookings.book()
        finally:
            task.cancel()

    async def serve():
        try:
            await calling(work).run("go")
        finally:
            left.set()

    run(lambda: bookings.leave_running(serve()))
    assert bookings.cleaned == 2
