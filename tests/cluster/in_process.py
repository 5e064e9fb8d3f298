"""Clients and workers in the test's own process, on a task queue that no other test has."""

import contextlib
import uuid

import temporalio.client
import trio

from agentloop import Agent, AssistantMessage, ToolContext, open_asyncio, tool
from agentloop.store import open_store
from agentloop.temporal import open_client, open_worker
from agentloop.testing import Call, ScriptedModel


class Rig:
    """Each client and worker opens the store for itself, as another process would."""

    def __init__(self, address, url):
        self.address, self.url, self.queue = address, url, uuid.uuid4().hex

    @contextlib.asynccontextmanager
    async def client(self, address=None, **options):
        address = address or self.address
        async with (
            open_store(self.url) as store,
            open_client(address, store=store, task_queue=self.queue, **options) as client,
        ):
            yield client

    @contextlib.asynccontextmanager
    async def worker(self, agent, address=None, *, store=None, **options):
        address = address or self.address
        async with (
            contextlib.nullcontext(store) if store else open_store(self.url, lease=2) as store,
            open_worker(agent, address, store=store, task_queue=self.queue, **options) as worker,
        ):
            yield worker

    async def workflow(self, turn_id, action):
        """Do what an operator might, through Temporal's own client."""

        async def act():
            client = await temporalio.client.Client.connect(self.address)
            return await action(client.get_workflow_handle(f"{self.queue}/{turn_id}"))

        async with open_asyncio() as aio:
            return await aio.run(act)

    async def history(self, turn_id):
        """The workflow's history, once it has ended."""

        async def fetch(handle):
            with contextlib.suppress(temporalio.client.WorkflowFailureError):
                await handle.result()
            return await handle.fetch_history()

        return await self.workflow(turn_id, fetch)


def scripted(*replies, price=None, **options):
    """An agent that picks its reply by the history, so any worker can go on with it."""

    def reply(request):
        count = sum(isinstance(message, AssistantMessage) for message in request.messages)
        return replies[min(count, len(replies) - 1)]

    return Agent(ScriptedModel(reply, record=False, price=price), **options)


class Gate:
    """An agent whose one tool waits until `opened` is set. `exits` has each run's stop reason."""

    def __init__(self, **options):
        self.entered, self.opened = trio.Event(), trio.Event()
        self.keys, self.exits = [], []

        async def wait(ctx: ToolContext):
            self.keys.append(ctx.idempotency_key)
            self.entered.set()
            try:
                await self.opened.wait()
                return "through"
            finally:
                self.exits.append(ctx.stop_reason)

        self.agent = scripted(Call("wait"), "done", tools=[tool(wait, **options)])


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await trio.sleep(0.01)


class Proxy:
    """A loopback way to Temporal that can be cut."""

    def __init__(self, target):
        self._host, port = target.split(":")
        self._port, self._scope = int(port), trio.CancelScope()

    def cut(self):
        self._scope.cancel()

    async def serve(self, task_status):
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        self.address = f"127.0.0.1:{listeners[0].socket.getsockname()[1]}"
        task_status.started(self)
        with self._scope:
            await trio.serve_listeners(self._relay, listeners)

    async def _relay(self, near):
        async def copy(source, target):
            with contextlib.suppress(trio.BrokenResourceError):
                async for data in source:
                    await target.send_all(data)
            nursery.cancel_scope.cancel()

        far = await trio.open_tcp_stream(self._host, self._port)
        async with far, trio.open_nursery() as nursery:
            nursery.start_soon(copy, near, far)
            nursery.start_soon(copy, far, near)
