"""Context variables pass between callbacks on asyncio just as they do on Trio."""

import contextvars

import httpx

from agentloop import Agent, open_scheduler
from agentloop.asgi import Caller, create_app
from agentloop.models import OpenAIChat
from agentloop.store import open_store
from agentloop.testing import open_model_server
from tests.hosts.support import calling, hosts

trail = contextvars.ContextVar("trail", default=())


def mark(name):
    trail.set((*trail.get(), name))


@hosts
def test_the_key_is_the_one_that_authenticate_set(run, tmp_path):
    key = contextvars.ContextVar("key", default="operator")

    async def authenticate(request):
        if tenant := request.headers.get("tenant"):
            key.set(tenant)
        return Caller(tenant or "operator")

    async def get_key():
        return key.get()

    async def main():
        async with (
            open_model_server("Hi.", "Hi.") as server,
            open_store(tmp_path / "chat.db") as store,
            open_scheduler(store=store) as scheduler,
        ):
            agent = Agent(OpenAIChat("m", base_url=server.base_url, api_key=get_key))
            app = create_app(agent, scheduler=scheduler, authenticate=authenticate)
            message = {"id": "m", "role": "user", "content": "Hi"}
            body = {"threadId": "t", "runId": "r", "messages": [message]}
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
                for tenant in ("ann", "bob"):
                    await client.post("http://app/", json=body, headers={"tenant": tenant})
        assert [each["authorization"] for each in server.headers] == ["Bearer ann", "Bearer bob"]

    run(main)


@hosts
def test_variables_pass_in_and_out_of_hooks_and_stay_in_their_call(run):
    seen = []

    async def instructions(deps):
        if not trail.get():
            mark("instructions")
        return "Be brief."

    class Hook:
        async def around_tool(self, ctx, call, call_next):
            mark("before")
            result = await call_next(call)
            mark("after")
            seen.append(trail.get())
            return result

    async def first() -> None:
        mark("tool")

    async def second() -> None:
        mark("tool")

    async def main():
        await calling(first, second, instructions=instructions, hooks=[Hook(), Hook()]).run("go")
        assert trail.get() == ()

    run(main)
    inner = ("instructions", "before", "before", "tool", "after")
    assert sorted(seen) == [inner, inner, (*inner, "after"), (*inner, "after")]
