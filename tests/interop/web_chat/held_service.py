"""The example service, but its tools, and its model at the word "hold", wait for a file."""

import math
import sys
from pathlib import Path
from types import SimpleNamespace

import trio

from agentloop.testing import Wait

sys.path.insert(0, str(Path(__file__).parents[3] / "examples" / "web_chat"))
import service
import shop


async def sleep(seconds, real_sleep=trio.sleep):
    if seconds < math.inf:
        return await real_sleep(seconds)
    while not await trio.Path("may_end").exists():
        await real_sleep(0.05)
    return None


async def work(ctx, steps, real_work=shop.work):
    part = SimpleNamespace(emit=lambda name, value: ctx.emit(name, {**value, "total": steps}))
    await real_work(part, 2)
    await sleep(math.inf)


def typed(text, real_typed=shop.typed):
    return [Wait(math.inf) if item == "hold " else item for item in real_typed(text)]


trio.sleep, shop.work, shop.typed = sleep, work, typed
service.main()
