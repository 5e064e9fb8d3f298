"""The workloads through agentloop as a service holds it: every turn through one scheduler."""

import common  # isort: skip

import contextlib
import tempfile

import trio

from agentloop import Agent, Limits, TextDelta, models, open_scheduler, tool

FORMATS = ["OpenAIChat", "OpenAIResponses", "Anthropic", "Gemini"]


@contextlib.asynccontextmanager
async def store_on_disk():
    from agentloop.store import open_store

    with tempfile.TemporaryDirectory(prefix="agentloop-bench-") as folder:
        async with open_store(f"sqlite:///{folder}/bench.db") as store:
            yield store


async def main(port, options, gather):
    conversations = []

    def build(base_url, model, tools):
        if options.format in ("Anthropic", "Gemini"):  # these add the version themselves
            base_url = base_url.removesuffix("/v1")
        llm = getattr(models, options.format)(model, base_url=base_url, api_key="none")
        if options.workload == "early":
            tools = [tool(each, read_only=True) for each in tools]
        agent = Agent(llm, tools=tools, limits=Limits(max_steps=1000))
        conversations.clear()

        async def turn():
            seen, conversation = 0, None
            if store is not None:
                conversation = f"{model}-{len(conversations)}"
                conversations.append(conversation)
            async with scheduler.open_turn(agent, "go", conversation_id=conversation) as events:
                async for event in events:
                    seen += isinstance(event, TextDelta)
            return seen

        return turn

    async with (
        store_on_disk() if options.store else contextlib.nullcontext() as store,
        open_scheduler(max_turns=2000, store=store) as scheduler,
    ):
        figures = await common.measure(build, gather, port, options)
        load = common.WORKLOADS[options.workload].shrunk(options.shrink)
        for conversation in conversations:
            stored = [message async for message in store.iter_messages(conversation)]
            common.expect("stored messages", len(stored), 2 + load.steps * (1 + load.width))
    return figures


if __name__ == "__main__":
    parser = common.make_parser()
    parser.add_argument("--format", choices=FORMATS, default=FORMATS[0])
    parser.add_argument("--store", action="store_true", help="keep each turn in a SQLite file")
    parser.add_argument("--host", choices=["trio", "asyncio"], default="trio")
    options = parser.parse_args()
    if options.format == "OpenAIResponses" and common.WORKLOADS[options.workload].steps:
        parser.error("the server calls no tools in OpenAIResponses' format; use burst or paced")
    if options.format != "OpenAIChat" and options.workload == "early":
        parser.error("the server paces calls only in OpenAIChat's format")
    with common.serving(options.port) as port:
        if options.host == "trio":
            common.report(trio.run(main, port, options, common.gather_trio))
        else:
            import asyncio  # here, so that `cold` under Trio does not pay for it

            common.report(asyncio.run(main(port, options, common.gather_asyncio)))
