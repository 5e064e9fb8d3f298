"""Skills, pins, cuts, programs, search, background calls and teams, through a kill and a pause."""

import signal
import sys
from contextlib import AsyncExitStack
from itertools import pairwise
from pathlib import Path

import pytest
import trio

from agentloop import ToolResultMessage
from agentloop.store import open_store
from agentloop.testing import Call, open_model_server
from tests.hooks.all_together import FORMATS, RULE

SKILL = "Drain the node before you deploy."
SUMMARY = "Work goes on."
PROGRAM = "total = await price(item=1) + await price(item=2)\nawait pay(cents=total)"


def logs(start):
    return [("logs", {"page": page}) for page in range(start, start + 5)]


STEPS = [
    ("load_skill", {"name": "deploy"}),
    ("todo", {"items": "first list"}),
    ("search_tools", {"query": "parcel"}),
    *logs(0),
    ("build", {"name": "cut off"}),
    ("reader", {"prompt": "Read."}),
    *logs(5),
    ("migrate", {}),
    ("track_parcel", {"order": 1}),
    ("transfer_to_ops", {}),
    ("todo", {"items": "second list"}),
    ("build", {"name": "whole"}),
    ("release", {}),
    *logs(10),
    ("run_code", {"code": PROGRAM}),
    *logs(15),
    ("read_result", {"call_id": "step3", "pattern": "needle"}),
    ("track_parcel", {"order": 2}),
]


def step_of(request):
    results = [each for each in request.messages if isinstance(each, ToolResultMessage)]
    return int(results[-1].call_id.removeprefix("step")) + 1 if results else 0


def text_of(request):
    return "\n".join(message.text for message in request.messages)


def reply(request):
    if request.instructions == "You summarise.":
        return SUMMARY  # without the rule, which the cut itself must keep
    if request.instructions == "You read.":
        return "Read." if request.messages[1:] else Call("logs", {"page": 99})
    if (step := step_of(request)) == len(STEPS):
        return "Done."
    name, arguments = STEPS[step]
    if name == "track_parcel" and name not in [each.name for each in request.tools]:
        assert '"order"' in text_of(request), "the found tool's schema is no longer sent"
        name, arguments = "call_found_tool", {"tool_name": name, "tool_arguments": arguments}
    return Call(name, arguments, id=f"step{step}")


def check_requests(requests):
    assert [step_of(each) for each in requests] == list(range(len(STEPS) + 1))
    second_list = STEPS.index(("todo", {"items": "second list"}))
    for step, request in enumerate(requests):
        text = text_of(request)
        assert RULE in text, step
        assert step < 1 or SKILL in text, step
        assert step < 2 or f"To do: {'second' if step > second_list else 'first'}" in text, step
        assert "noise\n" * 200 not in text and "compiling\n" * 200 not in text, step
    cuts = 0
    for old, new in pairwise(requests):
        if new.messages[: len(old.messages)] != old.messages:
            drops_a_pin = step_of(old) == second_list
            assert drops_a_pin or len(new.messages) < len(old.messages), step_of(new)
            cuts += 1
        elif old.instructions == new.instructions:
            assert old.tools == new.tools, step_of(new)
    assert 2 <= cuts <= 8


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/chat.db"


async def test_every_feature_in_every_format_outlives_a_kill_and_a_pause(url, tmp_path):
    (tmp_path / "skills/deploy").mkdir(parents=True)
    (tmp_path / "skills/deploy/SKILL.md").write_text(f"---\ndescription: Deploys.\n---\n{SKILL}")
    async with AsyncExitStack() as stack:
        servers = {
            f"{name}-{hook}": await stack.enter_async_context(open_model_server(reply))
            for name in FORMATS
            for hook in ("compact", "trim")
        }
        command = [sys.executable, "-m", "tests.hooks.all_together", url, str(tmp_path)]
        command += [f"{name}={server.base_url}" for name, server in servers.items()]
        for code, status in (-signal.SIGKILL, None), (0, "paused"), (0, "completed"):
            with trio.fail_after(60):
                process = await trio.run_process(
                    command, cwd=Path(__file__).parents[2], capture_stdout=True, check=False
                )
            assert process.stdout.decode().split() == ([status] * len(servers) if status else [])
            assert process.returncode == code

    expected = [f"logs {page}" for page in (*range(20), 99)]
    expected += ["first list", "second list", "build cut off", "build whole", "migrate"]
    expected += ["track 1", "track 2", "price 1", "price 2", "pay 30"]
    async with open_store(url) as store:
        for name, server in servers.items():
            assert sorted((tmp_path / name).read_text().splitlines()) == sorted(expected), name
            ours = ("You lead.", "You are ops.")
            requests = [each for each in server.requests if each.instructions.startswith(ours)]
            check_requests(requests)
            summarised = [SUMMARY in text_of(each) for each in requests]
            assert summarised == sorted(summarised) and summarised[-1] == name.endswith("compact")
            assert "needle 0" in text_of(requests[-2])
            messages = [message async for message in store.iter_messages(name)]
            results = [each for each in messages if isinstance(each, ToolResultMessage)]
            assert [each.name for each in results if each.status != "ok"] == ["migrate"]
            assert "paid 30" in [each.text for each in results]
