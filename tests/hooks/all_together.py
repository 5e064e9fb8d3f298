"""A process whose agents use every feature for long work at once: one for each conversation.

Run as `python -m tests.hooks.all_together STORE FOLDER CONVERSATION=URL...`. It takes each
conversation as far as it goes, and kills itself once all are inside `migrate`.
"""

import os
import signal
import sys
from pathlib import Path

import trio

from agentloop import Agent, Approve, Limits, ToolContext, open_scheduler, tool
from agentloop.code import CodeMode
from agentloop.hooks import CompactHistory, ShortenResults, TrimHistory
from agentloop.models import Anthropic, Bedrock, Gemini, OpenAIChat, OpenAIResponses
from agentloop.skills import Skills
from agentloop.store import open_store

FORMATS = {
    each.__name__: each for each in (OpenAIChat, OpenAIResponses, Anthropic, Gemini, Bedrock)
}
RULE = "Never touch prod"


def make_agent(conversation, url, folder, wait_to_be_killed):
    format_name, hook = conversation.split("-")
    options = {"region": "us-east-1"} if format_name == "Bedrock" else {}
    model = FORMATS[format_name]("m", base_url=url, api_key="test", **options)
    released = trio.Event()

    def ran(what):
        with (folder / conversation).open("a") as log:
            print(what, file=log)

    async def todo(ctx: ToolContext, items: str) -> str:
        ran(items)
        ctx.pin("todo")
        return f"To do: {items}"

    async def logs(page: int) -> str:
        ran(f"logs {page}")
        return "noise\n" * 400 + f"needle {page}\n" + "noise\n" * 400

    async def price(item: int) -> int:
        ran(f"price {item}")
        return item * 10

    @tool(needs_approval=True)
    async def pay(cents: int) -> str:
        ran(f"pay {cents}")
        return f"paid {cents}"

    @tool(deferred=True)
    async def track_parcel(order: int) -> str:
        """Find a parcel."""
        ran(f"track {order}")
        return "In Lisbon."

    @tool(background_after=0)
    async def build(name: str) -> str:
        ran(f"build {name}")
        await released.wait()
        return "compiling\n" * 500 + "built"

    async def release() -> None:
        released.set()

    async def migrate() -> None:
        ran("migrate")
        await wait_to_be_killed()

    reader = Agent(model, name="reader", instructions="You read.", tools=[logs, ShortenResults()])
    tools = [todo, logs, track_parcel, build, release, migrate, reader.as_tool()]
    tools += [Skills(folder / "skills"), ShortenResults(300), CodeMode([price, pay])]
    if hook == "compact":
        history = CompactHistory(model, max_tokens=4000, instructions="You summarise.")
    else:
        history = TrimHistory(max_tokens=4000)
    ops = Agent(model, name="ops", instructions="You are ops.", tools=tools)
    return Agent(
        model,
        name="lead",
        instructions="You lead.",
        tools=tools,
        handoffs=[ops],
        hooks=[history],
        limits=Limits(max_steps=100),
    )


async def main(store_url, folder, *servers):
    waiting = []

    async def wait_to_be_killed():
        waiting.append(None)
        if len(waiting) == len(servers):
            os.kill(os.getpid(), signal.SIGKILL)
        await trio.sleep_forever()

    async def go_on(conversation, url):
        agent = make_agent(conversation, url, Path(folder), wait_to_be_killed)
        record = await store.latest_turn(conversation)
        if record is None:
            handle = await scheduler.start_turn(agent, f"{RULE}.", conversation_id=conversation)
        elif record.status == "paused":
            answers = {
                call.id: Approve() for call in record.outcome.pending if call.kind == "approval"
            }
            handle = await scheduler.start_turn(
                agent, None, conversation_id=conversation, answers=answers
            )
        else:
            while (await store.get_turn(record.id)).status != "interrupted":  # noqa: ASYNC110
                await trio.sleep(0.05)
            handle = await scheduler.resume_turn(agent, record.id)
        result = await handle.wait()
        print(result.status, result.error or "", flush=True)

    async with (
        open_store(store_url, lease=2) as store,
        open_scheduler(store=store) as scheduler,
        trio.open_nursery() as nursery,
    ):
        for server in servers:
            nursery.start_soon(go_on, *server.split("="))


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
