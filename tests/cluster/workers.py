"""`agentloop` processes on one database and task queue, and a client in the test's own process."""

import contextlib
import json
import os
import subprocess
import sys
import uuid

import pytest
import trio

from agentloop import StoreError
from agentloop.store import open_store
from agentloop.temporal import open_client
from tests.cluster import worker_agent

PATIENCE_SECONDS = 120
TEST_SECONDS = 300


async def until(condition, what):
    """Gives the condition's first true value."""
    with trio.move_on_after(PATIENCE_SECONDS):
        while not (value := condition()):  # noqa: ASYNC110
            await trio.sleep(0.05)
        return value
    pytest.fail(f"Waited {PATIENCE_SECONDS} s in vain until {what}.")


class Command:
    """A running `agentloop` command."""

    def __init__(self, name, arguments, folder):
        self.name = name
        self._output = folder / f"{name}.txt"
        # No setting or profile of the developer's may name another Temporal.
        ignored = ("TEMPORAL_", "XDG_CONFIG_HOME", "AGENTLOOP_TOKEN")
        env = {key: value for key, value in os.environ.items() if not key.startswith(ignored)}
        with self._output.open("w") as output:
            self._process = subprocess.Popen(
                [os.path.join(os.path.dirname(sys.executable), "agentloop"), *arguments],
                cwd=folder,
                env=env | {"HOME": str(folder), "WORKER_NAME": name},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self.send_signal = self._process.send_signal

    @property
    def output(self):
        return self._output.read_text(errors="replace")

    @property
    def is_running(self):
        return self._process.poll() is None

    async def says(self, text):
        await until(lambda: text in self.output or not self.is_running, f"it said {text!r}")
        assert text in self.output

    async def exit_code(self):
        await until(lambda: not self.is_running, f"{self.name} exited")
        return self._process.returncode

    def kill(self):
        self._process.kill()
        self._process.wait()


class Cluster:
    """
    Attributes:
        seen: By turn, the events that its live follower has had so far.
        rejoins: How often a follower lost the store, and went on after its last `seq`.
    """

    def __init__(self, client, nursery, folder, flags, task_queue):
        self.client, self.store, self.task_queue = client, client.store, task_queue
        self.commands, self.handles, self.seen, self.rejoins = [], {}, {}, 0
        self._nursery, self._folder, self._flags = nursery, folder, flags
        self._following = set()
        self._log = []
        self._log_read = 0
        (folder / worker_agent.LOG).touch()

    def run(self, name, subcommand, *flags):
        arguments = [subcommand, f"{worker_agent.__file__}:agent", *self._flags, *flags]
        self.commands.append(Command(name, arguments, self._folder))
        return self.commands[-1]

    async def start_workers(self, names, *flags):
        """One for each letter."""
        deps = f"{worker_agent.__file__}:make_deps"
        workers = [self.run(name, "worker", "--deps", deps, *flags) for name in names]
        for worker in workers:
            await worker.says("Working on task queue")
        return workers

    async def start(self, script, *, follow=True, conversation_id=None, **options):
        """Gives the turn's id, which is also that of a new conversation."""
        turn = uuid.uuid4().hex
        self.handles[turn] = await self.client.start_turn(
            worker_agent.agent,
            script,
            turn_id=turn,
            conversation_id=conversation_id or turn,
            metadata={"turn": turn, "caller_id": "tenant"},
            **options,
        )
        if follow:
            self.seen[turn] = []
            self._following.add(turn)
            self._nursery.start_soon(self._follow, turn)
        return turn

    async def start_on(self, worker, script):
        """Start such turns until this worker takes one. `@` alone stands for its name."""
        while True:
            turn = await self.start(script.replace("@", f"@{worker.name}"))
            if await until(lambda t=turn: self.workers_of(t), "it was taken") == [worker.name]:
                return turn

    async def finish(self):
        """By turn, its result, once it and its follower have ended."""
        await until(lambda: not self._following, "every follower had its turn's end")
        return {turn: await handle.wait() for turn, handle in self.handles.items()}

    def open_gate(self, worker, tool):
        (self._folder / f"gate-{worker.name}-{tool}").touch()

    def logged(self, what, **fields):
        """The lines of the workers' log that have these values."""
        with (self._folder / worker_agent.LOG).open("rb") as file:
            file.seek(self._log_read)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._log_read += len(whole + newline)
        self._log += map(json.loads, whole.splitlines())
        wanted = (fields | {"what": what}).items()
        return [line for line in self._log if wanted <= line.items()]

    async def logs(self, what, **fields):
        """Wait for such a line, and give it."""
        return (await until(lambda: self.logged(what, **fields), f"{what} {fields}"))[0]

    def workers_of(self, turn):
        return [line["worker"] for line in self.logged("taken", turn=turn)]

    async def _follow(self, turn):
        seen = self.seen[turn]
        while turn in self._following:
            try:
                async with self.client.follow(turn, after=seen[-1].seq if seen else 0) as events:
                    async for event in events:
                        seen.append(event)
                self._following.remove(turn)
            except StoreError as error:
                if error.code != "store_unavailable":
                    raise
                self.rejoins += 1


@contextlib.asynccontextmanager
async def open_cluster(url, address, folder):
    task_queue = uuid.uuid4().hex
    flags = ["--store", url, "--temporal", address, "--task-queue", task_queue]
    with trio.fail_after(TEST_SECONDS):
        async with (
            open_store(url) as store,
            open_client(address, store=store, task_queue=task_queue) as client,
            trio.open_nursery() as nursery,
        ):
            cluster = Cluster(client, nursery, folder, flags, task_queue)
            try:
                yield cluster
            except BaseException:
                for command in cluster.commands:
                    print(f"\n--- The end of {command.name}'s output\n{command.output[-3000:]}")
                raise
            finally:
                for command in cluster.commands:
                    command.kill()
                nursery.cancel_scope.cancel()
