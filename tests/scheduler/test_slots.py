"""A state machine: whatever callers do, no slot is lost and `max_turns` is never passed."""

import contextlib
import queue
import threading

import trio
import trio.testing
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from agentloop import Agent, SchedulerBusyError, SchedulerClosedError, open_scheduler
from agentloop.testing import ScriptedModel

MAX_TURNS, MAX_WAITING = 2, 3


class Service:
    """A scheduler on a Trio thread, whose turns run until they are told to end."""

    async def run(self, started):
        self.clock = trio.lowlevel.current_clock()
        self.working, self.most_working = set(), 0
        self.gates, self.scopes, self.refusals = {}, {}, {}
        self.agent = Agent(ScriptedModel(self.work, record=False))
        async with (
            open_scheduler(max_turns=MAX_TURNS, max_waiting=MAX_WAITING) as self.scheduler,
            trio.open_nursery() as self.nursery,
        ):
            started.put(trio.lowlevel.current_trio_token())
            await trio.sleep_forever()

    async def work(self, request):
        name = request.messages[0].text
        self.working.add(name)
        self.most_working = max(self.most_working, len(self.working))
        try:
            await self.gates[name].wait()
        finally:
            self.working.remove(name)
        return "done"

    async def call(self, name, attached):
        try:
            with self.scopes[name]:
                if attached:
                    async with self.scheduler.open_turn(self.agent, name, turn_id=name) as turn:
                        await turn.wait()
                else:
                    await self.scheduler.start_turn(self.agent, name, turn_id=name)
        except (SchedulerBusyError, SchedulerClosedError) as error:
            self.refusals[name] = type(error)


class Slots(RuleBasedStateMachine):
    """The model is one list: its first `MAX_TURNS` names run, and the rest wait."""

    def __init__(self):
        super().__init__()
        self.line, self.attached, self.count = [], set(), 0
        self.closed, self.grace_left = False, None
        self.service, started = Service(), queue.Queue()
        self.thread = threading.Thread(
            target=lambda: trio.run(self.service.run, started, clock=trio.testing.MockClock())
        )
        self.thread.start()
        self.token = started.get()

    def do(self, *actions):
        """Run the actions within one scheduling point, so that they race, then let all settle."""

        async def act():
            for action in actions:
                action()
            await trio.testing.wait_all_tasks_blocked()

        trio.from_thread.run(act, trio_token=self.token)

    @rule(attached=st.booleans(), times=st.integers(1, 3))
    def start(self, attached, times):
        service = self.service
        for _ in range(times):
            self.count += 1
            name = f"t{self.count}"
            service.gates[name], service.scopes[name] = trio.Event(), trio.CancelScope()
            self.do(lambda name=name: service.nursery.start_soon(service.call, name, attached))
            if self.closed:
                assert service.refusals[name] is SchedulerClosedError
            elif len(self.line) == MAX_TURNS + MAX_WAITING:
                assert service.refusals[name] is SchedulerBusyError
            else:
                self.line.append(name)
                self.attached |= {name} if attached else set()

    @precondition(lambda self: self.line)
    @rule(
        ends=st.lists(
            st.tuples(st.integers(0, 4), st.sampled_from(["finish", "stop", "cancel"])),
            min_size=1,
            max_size=3,
        )
    )
    def end(self, ends):
        actions, line = [], list(self.line)
        for place, how in ends:
            name = line[place % len(line)]
            if how == "finish" and name in line[:MAX_TURNS]:
                actions.append(self.service.gates[name].set)
            elif how == "cancel" and name in self.attached:
                actions.append(self.service.scopes[name].cancel)
            else:
                actions.append(lambda name=name: self.service.scheduler.stop(name))
            with contextlib.suppress(ValueError):
                self.line.remove(name)
        self.do(*actions)

    @precondition(lambda self: self.count > 4 and not self.closed)
    @rule(grace=st.integers(0, 2))
    def shut_down(self, grace):
        service = self.service
        self.do(lambda: service.nursery.start_soon(lambda: service.scheduler.shutdown(grace=grace)))
        self.closed, self.grace_left = True, grace
        self.line = self.line[:MAX_TURNS] if grace else []

    @precondition(lambda self: self.grace_left)
    @rule()
    def let_a_second_pass(self):
        self.do(lambda: self.service.clock.jump(1))
        self.do()
        self.grace_left -= 1
        self.line = self.line if self.grace_left else []

    @invariant()
    def slots_match_the_line(self):
        statistics = self.service.scheduler.statistics()
        assert self.service.working == set(self.line[:MAX_TURNS])
        assert statistics.running == len(self.line[:MAX_TURNS])
        assert statistics.waiting == len(self.line[MAX_TURNS:])
        assert self.service.most_working <= MAX_TURNS

    def teardown(self):
        self.token.run_sync_soon(self.service.nursery.cancel_scope.cancel)
        self.thread.join()
        assert self.service.scheduler.statistics().running == 0


TestSlots = Slots.TestCase
TestSlots.settings = settings(
    max_examples=60, stateful_step_count=25, derandomize=True, deadline=None, database=None
)
