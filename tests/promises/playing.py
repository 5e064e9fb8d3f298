"""Plays one scenario in virtual time, and records everything that the promises speak of.

A turn that pauses is resumed by another, so a play is a chain of turns.
"""

import collections
import functools
import weakref
from types import SimpleNamespace

import trio
import trio.testing

from agentloop import (
    Agent,
    Approve,
    AssistantMessage,
    Deny,
    GuardError,
    Limits,
    ModelError,
    ToolContext,
    ToolError,
    TurnFinished,
    Usage,
    dump_messages,
    load_messages,
    tool,
)
from agentloop.hooks import Guard
from agentloop.models import Price, Retry
from agentloop.testing import Call, ScriptedModel, Wait
from tests.promises.scenarios import STOP_CALL, SUBAGENTS, TOOL_KINDS, may_leave_its_step
from tests.support import live_tasks, read_all

RESULT_CAP = 400
REPLY_CAP = 20_000
ONE_TOKEN = Usage(input_tokens=1, output_tokens=1)
A_DOLLAR_EACH = Price(input=1e6, output=0)


class BodyError(Exception):
    pass


class Deps:
    pass


class SlowHook:
    """Waits on both sides of everything, so that a stop can land inside a hook."""

    def __init__(self, play):
        self.play, self.sleep = play, play.sleep

    async def around_turn(self, ctx, deps, call_next):
        await self.sleep(0.5)
        try:
            status = await call_next(deps)
        finally:
            self.play.unreaped_at_finish |= set(self.play.begun) - set(self.play.cleaned)
        await self.sleep(0.5)
        return status

    async def around_model(self, ctx, request, call_next):
        await self.sleep(0.5)
        reply = await call_next(request.replace(instructions="edited"))
        await self.sleep(0.5)
        return reply

    async def around_tool(self, ctx, call, call_next):
        await self.sleep(0.5)
        result = await call_next(call)
        await self.sleep(0.5)
        self.play.passed_hook.append(call.id)
        return result


class SilentModel:
    """Plays replies as a `ScriptedModel` does, but reports no usage."""

    name = "silent"

    def __init__(self, script, sleep, price, retry):
        self.script, self.sleep, self.price, self.retry = script, sleep, price, retry

    async def respond(self, request, reply):
        for item in self.script(request):
            if isinstance(item, ModelError):
                raise item
            if isinstance(item, Wait):
                await self.sleep(1)
            elif isinstance(item, Call):
                reply.add_call(item.name, item.arguments_json, id=item.id)
            else:
                reply.add_text(item)
            await reply.flush()


class Play(trio.abc.Instrument):
    """One run. With `interrupt_at`, it is interrupted after that many task steps."""

    second = 1
    cancelled = trio.Cancelled
    # With an end, so that a clean-up that is stuck fails `reaped` and does not hang the test.
    shielded = staticmethod(lambda: trio.move_on_after(10**5, shield=True))
    now = staticmethod(trio.current_time)

    def __init__(self, scenario, interrupt_at=None):
        self.scenario = scenario
        self.interrupt_at = interrupt_at
        self.points = 0
        self.turn = None
        self.turns, self.events = [], []
        self.attempts = collections.Counter()
        self.emitted = collections.defaultdict(list)
        self.begun, self.cleaned, self.returned = [], [], []
        self.asking = self.most_asked = 0
        self.notified = []
        self.cut_off, self.passed_hook = [], []
        self.approved, self.denied, self.steered = [], [], []
        self.begun_after_stop, self.reasons_seen = [], set()
        self.interrupted_at = None
        self.due_by = 0  # the earliest interruption that the clean-ups so far were prompt for
        self.leaving = False
        self.unreaped_at_finish = set()
        self.most_buffered = 0
        self.in_doubt = collections.Counter()  # emits that raised, and yet may have been sent
        self.raised = None
        self.body_cancelled = self.cancelled_twice = False
        limits = Limits(
            event_buffer=scenario.event_buffer,
            max_tool_workers=scenario.workers,
            max_tool_result_bytes=RESULT_CAP,
            max_response_bytes=REPLY_CAP,
            max_background_calls=2,
            max_cost=10**9,
        )
        tools = [self.make_tool(kind, **options) for kind, options in TOOL_KINDS.items()]
        children = [
            Agent(
                self.make_model(functools.partial(self.child_reply, kind)),
                name=name,
                tools=tools,
                limits=limits,
            )
            for name, kind in SUBAGENTS.items()
        ]
        other = Agent(
            self.make_model(self.reply),
            name="other",
            tools=[*tools, SimpleNamespace(tools=list(map(self.delegate_to, children)))],
            handoffs=lambda: [other],
        )
        guarded = scenario.guarded | ({"reply"} if scenario.ending == "refused" else set())
        guards = [Guard(**{kind: getattr(self, f"check_{kind}")}) for kind in sorted(guarded)]
        hooks = [SlowHook(self)] * scenario.hooked + guards
        self.agent = other.replace(
            name="root", limits=limits, hooks=hooks, ask=self.ask if scenario.asks else None
        )
        self.run()

    def run(self):
        trio.run(self.main, clock=trio.testing.MockClock(autojump_threshold=0))

    async def sleep(self, seconds):
        await trio.sleep(seconds)

    def make_tool(self, kind, timeout=None, **options):
        if "background_after" in options:
            options["background_after"] *= self.second
        return tool(self.work, name=kind, timeout=timeout and timeout * self.second, **options)

    def delegate_to(self, child):
        return tool(child.as_tool(), background_after=0 if may_leave_its_step(child.name) else None)

    async def ask(self, ctx, pending):
        """Leaves those that emit nothing to a pause."""
        self.asking += 1
        self.most_asked = max(self.most_asked, self.asking)
        try:
            await self.sleep(1)
        finally:
            self.asking -= 1
            self.due_by = max(self.due_by, self.now())
        own_id = pending.id.rpartition("/")[2]
        return self.answer(own_id) if self.plan_of(own_id).emits else None

    def answer(self, own_id):
        is_denied = self.plan_of(own_id).outcome == "crash"
        (self.denied if is_denied else self.approved).append(own_id)
        return Deny() if is_denied else Approve()

    async def check_prompt(self, ctx, message):
        await self.sleep(1.5)  # a little longer than the model takes

    async def check_reply(self, ctx, message):
        await self.sleep(0.5)
        if message.text == "forbidden":
            raise GuardError("no")

    def make_model(self, script):
        options = {"price": A_DOLLAR_EACH, "retry": Retry(attempts=2, initial_delay=self.second)}
        if self.scenario.reports_usage:
            return ScriptedModel(lambda each: [ONE_TOKEN, *script(each)], record=False, **options)
        return SilentModel(script, self.sleep, **options)

    def reply(self, request):
        index = sum(isinstance(message, AssistantMessage) for message in request.messages)
        self.attempts[index] += 1
        if index >= len(self.scenario.steps):
            return {
                "answer": ["all ", Wait(self.second), "done"],
                "refused": ["forbidden"],
                "model_error": ["all ", ModelError("refused", kind="bad_request")],
                "oversized": ["x" * REPLY_CAP, "x"],
            }[self.scenario.ending]
        step = self.scenario.steps[index]
        if self.attempts[index] <= step.failed_attempts:
            void = Call("read_only", {"prompt": f"{index}.0"}, id=f"{index}.0.void")
            return ["void", void, Wait(self.second), ModelError("cut", kind="network")]
        calls = []
        for place, call in enumerate(step.calls):
            name = f"{index}.{place}"
            arguments = {"call_id": "0.0"} if call.kind == STOP_CALL else {"prompt": name}
            calls.append(Call(call.kind, arguments, id=name))
        return [*["word "] * step.deltas, *calls, Wait(self.second)]

    def child_reply(self, kind, request):
        self.attempts["child"] += 1
        name = request.messages[0].text
        if len(request.messages) > 1:
            return ["child ", Wait(self.second), "done"]
        return [Call(kind, {"prompt": name}, id=f"{name}.child")]

    def plan_of(self, call_id):
        step, place = map(int, call_id.split(".")[:2])
        return self.scenario.steps[step].calls[place]

    async def work(self, ctx: ToolContext, prompt: str):
        plan = self.plan_of(prompt)
        is_void = ctx.call_id.endswith(".void")
        self.begun.append(ctx.call_id)
        # On asyncio its code runs a tick after its call began, from when no stop may cancel it.
        may_be_late = plan.kind == "uninterruptible" and self.cancelled is not trio.Cancelled
        if ctx.stop_reason not in (None, "after the step") and not may_be_late:
            self.begun_after_stop.append(ctx.call_id)
        try:
            for _ in range(plan.emits):
                await self.emit(ctx)
            if plan.kind == "daemon" and not is_void:
                ctx.started("up", daemon=True)
            await self.sleep(plan.seconds * (4 if may_leave_its_step(plan.kind) else 1))
        except self.cancelled:
            if "timeout" not in TOOL_KINDS.get(plan.kind, {}) and not is_void:
                # These may be cancelled alone, or by the turn's failure.
                if not (may_leave_its_step(plan.kind) or plan.kind == "read_only"):
                    self.reasons_seen.add(ctx.stop_reason)
                self.cut_off += [ctx.call_id] * (plan.outcome != "swallow")
            if plan.outcome == "crash_in_cleanup":
                raise OSError from None
            if plan.outcome != "swallow":
                raise
        finally:
            with self.shielded():
                for _ in range(plan.cleanup_emits):
                    await self.emit(ctx)
            self.cleaned.append(ctx.call_id)
            grace = 2.5 if plan.kind == "uninterruptible" else 0
            self.due_by = max(self.due_by, self.now() - grace)
        if plan.outcome == "tool_error":
            raise ToolError("no")
        if plan.outcome == "crash":
            raise OSError
        self.returned.append(ctx.call_id)
        return "x" * 10 * RESULT_CAP if plan.outcome == "huge" else "fine"

    async def emit(self, ctx):
        value = len(self.emitted[ctx.call_id]) + self.in_doubt[ctx.call_id]
        await ctx.emit("n", value)
        self.emitted[ctx.call_id].append(value)

    def after_task_step(self, task):
        if self.turn is None:
            return
        self.points += 1
        if self.interrupted_at is None and not self.leaving:
            self.most_buffered = max(self.most_buffered, self.turn.statistics().events_buffered)
        if self.points in self.scenario.steer_at:
            text = f"steer {self.points}"
            if self.points % 2:
                self.notified += [text] * self.turn.notify(text)
            else:
                self.steered += [text] * self.turn.steer(text)
        if self.points == self.interrupt_at:
            self.interrupt(self.scenario.interruption)

    def interrupt(self, how):
        if how in ("break", "raise"):
            self.leaving = True
        elif how == "after_step":
            self.turn.stop("after the step", after_step=True)
        else:
            self.interrupted_at = self.now()
            self.turn.stop("asked") if how == "stop" else self.host.cancel()

    async def main(self):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.sibling)
            await trio.testing.wait_all_tasks_blocked()
            before = live_tasks()
            trio.lowlevel.add_instrument(self)
            with trio.CancelScope() as self.host:
                try:
                    await self.take_turns()
                except Exception as error:
                    self.raised = error
            trio.lowlevel.remove_instrument(self)
            self.tasks_left = live_tasks() - before
            self.unreaped_at_exit = set(self.begun) - set(self.cleaned)
            self.events += await read_all(self.turn)

    async def sibling(self):
        self.sibling_result = await Agent(ScriptedModel([Wait(10**6), "fine"])).run("go")

    async def take_turns(self):
        deps = Deps()
        self.deps_ref = weakref.ref(deps)
        prompt, history, answers = "go", (), None
        while True:
            opened = self.agent.open_turn(prompt, history=history, deps=deps, answers=answers)
            async with opened as self.turn:
                self.turns.append(self.turn)
                try:
                    await self.read_events()
                except self.cancelled:
                    self.body_cancelled = True
                    raise
            result = self.turn.result
            if result.status != "paused" or self.interrupted_at is not None:
                return
            # One answer at a time, so that the other calls pause again.
            call = next(call for call in reversed(result.pending) if call.kind == "approval")
            own_id = call.id.rpartition("/")[2]  # a sub-agent's call, as that knows it
            prompt, history = None, load_messages(dump_messages(result.messages))
            answers = {call.id: self.answer(own_id)}

    async def read_events(self):
        async for event in self.turn:
            self.events.append(event)
            if isinstance(event, TurnFinished):
                self.unreaped_at_finish |= set(self.begun) - set(self.cleaned)
            if self.leaving:
                self.interrupted_at = self.now()
                if self.scenario.interruption == "raise":
                    raise BodyError
                break
            await self.sleep(self.scenario.reader_delay)
