"""Plays one scenario in virtual time, and records everything that the promises speak of."""

import collections
import weakref

import trio
import trio.testing

from agentloop import (
    Agent,
    AssistantMessage,
    Limits,
    ModelError,
    ToolContext,
    ToolError,
    TurnFinished,
    Usage,
    tool,
)
from agentloop.models import Retry
from agentloop.testing import Call, ScriptedModel, Wait
from tests.promises.scenarios import TOOL_KINDS
from tests.support import live_tasks, read_all

RESULT_CAP = 400
REPLY_CAP = 20_000


class BodyError(Exception):
    pass


class Deps:
    pass


class Play(trio.abc.Instrument):
    """One run. With `interrupt_at`, it is interrupted after that many task steps."""

    def __init__(self, scenario, interrupt_at=None):
        self.scenario = scenario
        self.interrupt_at = interrupt_at
        self.points = 0
        self.turn = None
        self.events = []
        self.attempts = collections.Counter()
        self.emitted = collections.defaultdict(list)
        self.begun, self.cleaned, self.returned = [], [], []
        self.begun_after_stop, self.reasons_seen = [], set()
        self.interrupted_at = None
        self.due_by = 0  # the earliest interruption that the clean-ups so far were prompt for
        self.leaving = False
        self.unreaped_at_finish = None
        self.most_buffered = 0
        self.raised = None
        self.body_cancelled = False
        self.agent = Agent(
            ScriptedModel(self.reply, retry=Retry(attempts=2), record=False),
            tools=[tool(self.work, name=kind, **options) for kind, options in TOOL_KINDS.items()],
            limits=Limits(
                event_buffer=scenario.event_buffer,
                max_tool_workers=scenario.workers,
                max_tool_result_bytes=RESULT_CAP,
                max_response_bytes=REPLY_CAP,
            ),
        )
        trio.run(self.main, clock=trio.testing.MockClock(autojump_threshold=0))

    def reply(self, request):
        index = sum(isinstance(message, AssistantMessage) for message in request.messages)
        self.attempts[index] += 1
        usage = Usage(input_tokens=1)
        if index >= len(self.scenario.steps):
            return {
                "answer": [usage, "all ", Wait(1), "done"],
                "model_error": [usage, "all ", ModelError("refused", kind="bad_request")],
                "oversized": [usage, "x" * REPLY_CAP, "x"],
            }[self.scenario.ending]
        step = self.scenario.steps[index]
        if self.attempts[index] <= step.failed_attempts:
            return [usage, "void", ModelError("cut", kind="network")]
        calls = [
            Call(call.kind, {"step": index, "place": place}, id=f"{index}.{place}")
            for place, call in enumerate(step.calls)
        ]
        return [usage, *["word "] * step.deltas, Wait(1), *calls]

    async def work(self, ctx: ToolContext, step: int, place: int):
        plan = self.scenario.steps[step].calls[place]
        self.begun.append(ctx.call_id)
        if ctx.stop_reason is not None:
            self.begun_after_stop.append(ctx.call_id)
        try:
            for _ in range(plan.emits):
                await self.emit(ctx)
            await trio.sleep(plan.seconds)
        except trio.Cancelled:
            if "timeout" not in TOOL_KINDS[plan.kind]:
                self.reasons_seen.add(ctx.stop_reason)
            if plan.outcome == "crash_in_cleanup":
                raise OSError from None
            if plan.outcome != "swallow":
                raise
        finally:
            with trio.CancelScope(shield=True):
                for _ in range(plan.cleanup_emits):
                    await self.emit(ctx)
            self.cleaned.append(ctx.call_id)
            grace = 2.5 if plan.kind == "uninterruptible" else 0
            self.due_by = max(self.due_by, trio.current_time() - grace)
        if plan.outcome == "tool_error":
            raise ToolError("no")
        if plan.outcome == "crash":
            raise OSError
        self.returned.append(ctx.call_id)
        return "x" * 10 * RESULT_CAP if plan.outcome == "huge" else "fine"

    async def emit(self, ctx):
        value = len(self.emitted[ctx.call_id])
        await ctx.emit("n", value)
        self.emitted[ctx.call_id].append(value)

    def after_task_step(self, task):
        if self.turn is None:
            return
        self.points += 1
        if self.interrupted_at is None and not self.leaving:
            self.most_buffered = max(self.most_buffered, self.turn.statistics().events_buffered)
        if self.points == self.interrupt_at:
            if self.scenario.interruption in ("break", "raise"):
                self.leaving = True
                return
            self.interrupted_at = trio.current_time()
            self.turn.stop("asked") if self.scenario.interruption == "stop" else self.host.cancel()

    async def main(self):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.sibling)
            await trio.testing.wait_all_tasks_blocked()
            before = live_tasks()
            trio.lowlevel.add_instrument(self)
            with trio.CancelScope() as self.host:
                try:
                    await self.read()
                except Exception as error:
                    self.raised = error
            trio.lowlevel.remove_instrument(self)
            self.tasks_left = live_tasks() - before
            self.unreaped_at_exit = set(self.begun) - set(self.cleaned)
            self.events += await read_all(self.turn)

    async def sibling(self):
        self.sibling_result = await Agent(ScriptedModel([Wait(10**6), "fine"])).run("go")

    async def read(self):
        deps = Deps()
        self.deps_ref = weakref.ref(deps)
        async with self.agent.open_turn("go", deps=deps) as self.turn:
            try:
                await self.read_events()
            except trio.Cancelled:
                self.body_cancelled = True
                raise

    async def read_events(self):
        async for event in self.turn:
            self.events.append(event)
            if isinstance(event, TurnFinished):
                self.unreaped_at_finish = set(self.begun) - set(self.cleaned)
            if self.leaving:
                self.interrupted_at = trio.current_time()
                if self.scenario.interruption == "raise":
                    raise BodyError
                break
            await trio.sleep(self.scenario.reader_delay)
