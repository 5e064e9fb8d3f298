"""A service that drains its turns on SIGTERM or Ctrl-C. Its model is scripted: it needs no key.

python examples/graceful_shutdown.py
"""

import signal

import trio

from agentloop import Agent, ToolContext, open_scheduler
from agentloop.testing import Call, ScriptedModel

GRACE_SECONDS = 1


async def export(ctx: ToolContext, seconds: float) -> str:
    """Export a report, which takes a while."""
    try:
        await trio.sleep(seconds)
        return "exported"
    finally:
        if ctx.stop_reason is not None:
            print(f"{ctx.turn_id}: cleaning up because of {ctx.stop_reason}", flush=True)


def exporter(seconds: float) -> Agent:
    return Agent(ScriptedModel(Call("export", {"seconds": seconds}), "Done."), tools=[export])


async def main() -> None:
    # Opened first, so that no signal falls between starting a turn and listening.
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with open_scheduler(max_turns=100) as scheduler:
            handles = [
                await scheduler.start_turn(exporter(0.5), "Export today.", turn_id="short"),
                await scheduler.start_turn(exporter(3600), "Export it all.", turn_id="long"),
            ]
            print("Running. Send SIGTERM or press Ctrl-C.", flush=True)
            received = signal.Signals(await anext(signals))
            await scheduler.shutdown(grace=GRACE_SECONDS, reason=received.name)
    for handle in handles:
        print(f"{handle.id}: {(await handle.wait()).status}")


if __name__ == "__main__":
    trio.run(main)
