"""A user's tests. pytest-asyncio enters a fixture, runs a test and leaves in three tasks."""

import pytest
import pytest_asyncio
import service
import trio

from agentloop import open_scheduler


@pytest_asyncio.fixture
async def hanging():
    service.cleaned.clear()
    async with open_scheduler() as scheduler, scheduler.open_turn(service.agent, "hang") as turn:
        await service.until_hanging(turn)
        yield turn
    assert turn.result.status == "stopped"
    assert len(service.cleaned) == 1


@pytest.mark.asyncio
async def test_a_fixture_holds_a_turn(hanging):
    """It runs beside the test's own, and its teardown stops it."""
    assert (await service.agent.run("nap")).text == "rested"
    assert not service.cleaned


def test_nothing_is_left():
    """So a Trio test can follow on this thread."""
    assert not service.left_behind()
    trio.run(trio.sleep, 0)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def held(tmp_path_factory):
    async with service.open_service(tmp_path_factory.mktemp("held")) as held:
        yield held


@pytest.mark.asyncio(loop_scope="module")
async def test_a_wider_fixture(held):
    """Its loop stops after this test, with the blocks open."""
    await service.use_everything(held, "first")


@pytest.mark.asyncio
async def test_another_loop_meanwhile():
    """The thread's one Trio run belongs to the stopped loop."""
    assert (await service.agent.run("nap")).text == "rested"


def test_a_sync_call_meanwhile():
    """It needs neither loop."""
    assert service.agent.run_sync("nap").text == "rested"


@pytest.mark.asyncio(loop_scope="module")
async def test_the_wider_fixture_again(held):
    """The blocks go on where they were."""
    await service.use_everything(held, "second")
