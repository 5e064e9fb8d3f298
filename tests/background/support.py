"""A timed model, timed tools and a timed reader, and ways to look at notices."""

import math

import trio

from agentloop import (
    ToolContext,
    ToolResultMessage,
    UserMessage,
    dump_messages,
    load_messages,
    tool,
)
from agentloop.testing import ScriptedModel, check_history

NEVER = 100_000  # virtual seconds, past which a turn counts as hung


def script(*replies, **options):
    """A model whose last reply repeats. `times` has the moment of each request."""
    times = []

    def reply(request):
        times.append(trio.current_time())
        return replies[min(len(times), len(replies)) - 1]

    model = ScriptedModel(reply, **options)
    model.times = times
    return model


class Job:
    """A tool that takes `seconds`, and `cleanup` more to end. It notes what became of its calls."""

    def __init__(self, name, seconds, gives="fine", *, cleanup=0, **options):
        self.began, self.ended, self.cancelled = [], [], 0

        async def work() -> str:
            self.began.append(trio.current_time())
            try:
                await trio.sleep(seconds)
            except trio.Cancelled:
                self.cancelled += 1
                raise
            finally:
                if cleanup:
                    with trio.CancelScope(shield=True):
                        await trio.sleep(cleanup)
                self.ended.append(trio.current_time())
            if isinstance(gives, Exception):
                raise gives
            return gives

        self.tool = tool(work, name=name, **options)


class Daemon:
    """A tool named `serve` that runs until it is cancelled."""

    def __init__(self, **options):
        self.starts = self.running = 0

        async def serve(ctx: ToolContext) -> None:
            self.starts += 1
            self.running += 1
            try:
                ctx.started("Listening on port 8123.", daemon=True)
                await trio.sleep_forever()
            finally:
                self.running -= 1

        self.tool = tool(serve, background_after=math.inf, **options)


async def play(agent, prompt="go", *, at=None, **options):
    """The result and events of a turn, failed or not. `at` maps a moment to an act."""
    events, turn = [], None

    async def later(moment, act):
        await trio.sleep(moment)
        act(turn)

    with trio.fail_after(NEVER):
        async with trio.open_nursery() as nursery:
            try:
                async with agent.open_turn(prompt, **options) as turn:
                    for moment, act in (at or {}).items():
                        nursery.start_soon(later, moment, act)
                    async for event in turn:
                        events.append(event)
            except Exception as error:
                if turn is None or turn.result.error is not error:
                    raise
            nursery.cancel_scope.cancel()
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    if turn.result.status != "paused":
        check_history(turn.result.messages)
    return turn.result, events


def reloaded(result):
    return load_messages(dump_messages(result.messages))


def notices(holder, containing=""):
    """The texts of the notices in a request or a result."""
    texts = [m.text for m in holder.messages if isinstance(m, UserMessage) and m.source == "notice"]
    return [text for text in texts if containing in text]


def cut_off(holder, call_id):
    """The notices that this call was cut off."""
    return [text for text in notices(holder, call_id) if "may have had effects" in text]


def result_of(holder, call_id):
    [result] = [
        m for m in holder.messages if isinstance(m, ToolResultMessage) and m.call_id == call_id
    ]
    return result


def life_of(events, call_id):
    """The names of a call's events, without its deltas."""
    names = [type(event).__name__ for event in events if getattr(event, "call_id", None) == call_id]
    return [name for name in names if name != "ToolCallDelta"]


def named(events, name):
    return [event for event in events if type(event).__name__ == name]
