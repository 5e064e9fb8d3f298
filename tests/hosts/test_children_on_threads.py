"""However a tool opens a turn, that turn is its child."""

import asyncio
import contextlib
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sniffio
import trio

from agentloop import (
    Agent,
    AgentloopError,
    AssistantMessage,
    ConfigError,
    CustomEvent,
    LimitExceededError,
    Limits,
    SubagentEvent,
    ToolContext,
    ToolFinished,
    TurnFinished,
    Usage,
    tool,
)
from agentloop.hooks import Guard
from agentloop.testing import ScriptedModel
from tests.hosts.support import calling, results, threads
from tests.support import statuses


def in_block(agent):
    with agent.open_turn_sync("go") as turn:
        return turn.wait()


OPENERS = {
    "run_sync": lambda agent: agent.run_sync("go"),
    "open_turn_sync": in_block,
    "asyncio.run": lambda agent: asyncio.run(agent.run("go")),
    "trio.run": lambda agent: trio.run(agent.run, "go"),
}


def in_sync_tool(work, **options):
    def consult() -> str:
        return work().text

    return tool(consult, **options)


def in_to_thread(work, **options):
    async def consult() -> str:
        return (await asyncio.to_thread(work)).text

    return tool(consult, runs_on="asyncio", **options)


def in_executor(work, **options):
    async def consult() -> str:
        return (await asyncio.get_running_loop().run_in_executor(None, work)).text

    return tool(consult, runs_on="asyncio", **options)


def in_trio_thread(work, **options):
    async def consult() -> str:
        return (await trio.to_thread.run_sync(work)).text

    return tool(consult, runs_on="trio", **options)


async def read(agent, see):
    async with agent.open_turn("go") as turn:
        async for event in turn:
            see(turn, event)
    return turn.result


def read_sync(agent, see):
    with agent.open_turn_sync("go") as turn:
        for event in turn:
            see(turn, event)
    return turn.result


HOSTS = {
    "trio": lambda *given: trio.run(read, *given),
    "asyncio": lambda *given: asyncio.run(read(*given)),
    "sync": read_sync,
}
PLACES = [in_sync_tool, in_to_thread, in_executor, in_trio_thread]


# Every pair of a host, a place and an opener is in one of these.
each_way = pytest.mark.parametrize(
    ("host", "consulting", "opener"),
    [
        (list(HOSTS)[(row + column) % len(HOSTS)], place, opener)
        for row, place in enumerate(PLACES)
        for column, opener in enumerate(OPENERS)
    ],
    indirect=True,
)


@pytest.fixture(params=HOSTS)
def host(request):
    return lambda agent, see=lambda *_: None: HOSTS[request.param](agent, see)


@pytest.fixture(params=OPENERS)
def opener(request):
    return OPENERS[request.param]


@pytest.fixture(params=PLACES)
def consulting(request, opener):
    return lambda agent, **options: request.param(lambda: opener(agent), **options)


def hanging(cleaned):
    async def hang(ctx: ToolContext) -> None:
        try:
            await ctx.emit("started")
            await asyncio.sleep(20)
        finally:
            await asyncio.sleep(0.002)
            cleaned.append(ctx.stop_reason)

    return calling(tool(hang, runs_on="asyncio"))


@each_way
def test_spending_and_depth_count(host, consulting):
    """The parent's limits hold for the child."""
    child = consulting(Agent(ScriptedModel(["Yes.", Usage(input_tokens=5000)])))
    with pytest.raises(LimitExceededError, match="max_total_tokens") as raised:
        host(calling(child, limits=Limits(max_total_tokens=1000)))
    assert raised.value.result.usage.input_tokens >= 5000
    grandchild = tool(lambda: Agent(ScriptedModel("Deep.")).run_sync("go").text, name="deeper")
    with pytest.raises(LimitExceededError, match="max_depth"):
        host(calling(consulting(calling(grandchild)), limits=Limits(max_depth=1)))


@each_way
def test_every_event_goes_up_in_order(host, consulting):
    """A small buffer loses none, and the child's last comes before its call's."""

    async def count(ctx: ToolContext) -> None:
        for number in range(80):
            await ctx.emit("n", number)

    events = []
    agent = calling(consulting(calling(count)), limits=Limits(event_buffer=2))
    assert results(host(agent, lambda _, event: events.append(event))) == [("ok", "done")]
    inner = [each.event for each in events if isinstance(each, SubagentEvent)]
    assert [each.value for each in inner if isinstance(each, CustomEvent)] == list(range(80))
    assert isinstance(inner[-1], TurnFinished)
    last = [each for each in events if isinstance(each, SubagentEvent | ToolFinished)][-1]
    assert isinstance(last, ToolFinished)


@each_way
def test_a_stop_reaps_the_child(host, consulting):
    """Its tool has cleaned up by the time the parent ends."""
    cleaned, ends = [], []

    def see(turn, event):
        if isinstance(event, SubagentEvent) and isinstance(event.event, CustomEvent):
            turn.stop("enough")
        elif isinstance(event, SubagentEvent) and isinstance(event.event, TurnFinished):
            ends.append(event.event.status)
        elif isinstance(event, TurnFinished):
            ends.extend(cleaned)

    assert statuses(host(calling(consulting(hanging(cleaned))), see)) == ["interrupted"]
    assert ends == ["stopped", "enough"]


def test_a_timeout_reaps_the_child(consulting):
    """The model hears of the timeout, and not of half an answer."""
    agent = calling(consulting(hanging([]), timeout=0.05))
    [(status, text)] = results(agent.run_sync("go"))
    assert status == "error" and "timed out" in text


def test_a_call_that_is_not_interruptible_keeps_its_child(opener):
    """A stop leaves both to finish."""
    stopped = threading.Event()

    def pay() -> bool:
        return stopped.wait(20)

    def see(turn, event):
        if isinstance(event, SubagentEvent):
            turn.stop()
            stopped.set()

    consult = in_sync_tool(lambda: opener(calling(pay)), timeout=20, interruptible=False)
    assert results(read_sync(calling(consult), see)) == [("ok", "done")]


@pytest.mark.parametrize("runs_on", ["asyncio", "trio"])
def test_a_sync_call_on_the_parents_own_loop(host, runs_on):
    """The parent could neither stop it nor take its events, so it is refused."""

    async def nest() -> str:
        with pytest.raises(ConfigError) as refused:
            Agent(ScriptedModel("inner")).run_sync("go")
        return refused.value.next_action

    [(status, text)] = results(host(calling(tool(nest, runs_on=runs_on))))
    assert status == "ok" and "await agent.run" in text


def test_the_hosts_loop_is_left_as_it_was():
    """Nothing of ours stays on it, and no thread either."""

    async def main():
        child = Agent(ScriptedModel("Yes."))
        await calling(in_executor(lambda: child.run_sync("go"))).run("go")
        assert "run_in_executor" not in vars(asyncio.get_running_loop())
        assert asyncio.get_running_loop().get_task_factory() is None

    before = threads()
    asyncio.run(main())
    assert threads() <= before


def this_loop():
    is_trio = sniffio.current_async_library() == "trio"
    return trio.lowlevel.current_trio_token() if is_trio else asyncio.get_running_loop()


def redacted_on_one_loop(host, consult):
    loops, events = [], []

    async def redact(ctx, message):
        loops.append(this_loop())
        return AssistantMessage("clean") if "secret" in message.text else None

    agent = calling(consult, hooks=[Guard(reply=redact)])
    assert results(host(agent, lambda _, event: events.append(event))) == [("ok", "clean")]
    assert "secret" not in repr(events)
    assert loops == [loops[0]] * 3


@each_way
def test_the_parents_guard_stays_on_its_own_loop(host, consulting):
    """Its clients and locks belong to that loop, whichever the child is on."""
    redacted_on_one_loop(host, consulting(Agent(ScriptedModel("secret"))))


@pytest.mark.parametrize("runs_on", ["asyncio", "trio"])
def test_the_parents_guard_ignores_the_tools_loop(host, runs_on):
    async def consult() -> str:
        return (await Agent(ScriptedModel("secret")).run("go")).text

    redacted_on_one_loop(host, tool(consult, runs_on=runs_on))


def test_a_stop_reaps_the_guard_of_a_childs_reply(opener):
    turns, cleaned = [], []

    async def check(ctx, message):
        if message.text == "secret":
            try:
                turns[0].stop()
                await trio.sleep_forever()
            finally:
                cleaned.append(True)

    async def main():
        consult = in_sync_tool(lambda: opener(Agent(ScriptedModel("secret"))))
        async with calling(consult, hooks=[Guard(reply=check)]).open_turn("go") as turn:
            turns.append(turn)
            return await turn.wait()

    assert statuses(trio.run(main)) == ["interrupted"] and cleaned


def test_a_shared_guard_sees_the_childs_own_deps():
    async def redact(ctx, message):
        return AssistantMessage("clean") if ctx.deps in message.text else None

    hooks = [Guard(reply=redact)]
    child = Agent(ScriptedModel("inner key"), hooks=hooks)
    consult = in_sync_tool(lambda: child.run_sync("go", deps="inner key"))
    result = calling(consult, hooks=hooks).run_sync("go", deps="outer key")
    assert results(result) == [("ok", "clean")]


def test_a_tools_timeout_does_not_bind_its_hooks_later_turn():
    async def slow() -> None:
        await asyncio.Event().wait()

    class FallBack:
        async def around_tool(self, ctx, call, call_next):
            result = await call_next(call)
            other = await asyncio.to_thread(Agent(ScriptedModel("Yes.")).run_sync, "go")
            assert other.text == "Yes."
            return result

    agent = calling(tool(slow, timeout=0.01), hooks=[FallBack()])
    assert agent.run_sync("go").status == "completed"


def test_a_subclass_of_the_thread_pool(host):
    class Pool(ThreadPoolExecutor):
        pass

    async def consult() -> None:
        child = Agent(ScriptedModel(["Yes.", Usage(input_tokens=5000)]))
        with Pool() as pool:
            await asyncio.get_running_loop().run_in_executor(pool, child.run_sync, "go")

    assert host(calling(tool(consult, runs_on="asyncio"))).usage.input_tokens >= 5000


@pytest.mark.parametrize("place", ["thread", "pool"])
def test_a_thread_of_the_tools_own_that_is_given_its_variables(host, place):
    def work():
        with contextlib.suppress(AgentloopError):
            Agent(ScriptedModel(["Yes.", Usage(input_tokens=5000)])).run_sync("go")

    def consult() -> None:
        if place == "pool":
            with ThreadPoolExecutor() as pool:
                pool.submit(contextvars.copy_context().run, work).result()
        else:
            thread = threading.Thread(target=contextvars.copy_context().run, args=[work])
            thread.start()
            thread.join()

    with pytest.raises(LimitExceededError):
        host(calling(consult, limits=Limits(max_total_tokens=4000)))
