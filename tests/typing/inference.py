"""Checked by mypy, never run. A needless ignore is an error, so each marks a rejection."""

from dataclasses import dataclass
from typing import Literal, assert_type

from agentloop import (
    Agent,
    AssistantMessage,
    ModelContext,
    NextModel,
    Scheduler,
    ToolContext,
    TurnResult,
)
from agentloop.models import Request


@dataclass
class City:
    name: str


class Database:
    pass


async def lookup(ctx: ToolContext[Database]) -> None:
    assert_type(ctx.deps, Database)


class Logged:
    async def around_model(
        self, ctx: ModelContext[Database], request: Request, call_next: NextModel
    ) -> AssistantMessage:
        return await call_next(request)


plain = Agent("openai:m")
typed = Agent("openai:m", tools=[lookup], deps_type=Database, output=City, hooks=[Logged()])


async def outputs_are_inferred(scheduler: Scheduler) -> None:
    assert_type((await plain.run("go")).output, str)
    assert_type((await typed.replace(instructions="x").run("go", deps=Database())).output, City)
    assert_type((await Agent("openai:m", output=list[City]).run("go")).output, list[City])
    assert_type((await Agent("openai:m", output=City | None).run("go")).output, City | None)
    assert_type((await Agent("openai:m", output=Literal["a"]).run("go")).output, Literal["a"])
    assert_type((await plain.replace(output=list[City]).run("go")).output, list[City])
    async with scheduler.open_turn(typed, "go", deps=Database()) as turn:
        assert_type(turn.result, TurnResult[City])
    assert_type((await (await scheduler.start_turn(plain, "go")).wait()).output, str)


async def missing_or_wrong_deps_are_rejected(scheduler: Scheduler) -> None:
    await typed.run("go")  # type: ignore[call-arg]
    await typed.run("go", deps="database")  # type: ignore[arg-type]
    await plain.run("go", deps=Database())  # type: ignore[call-overload]
    typed.open_turn("go")  # type: ignore[call-arg]
    await scheduler.start_turn(typed, "go")  # type: ignore[arg-type]
    await scheduler.start_turn(typed, "go", deps="database")  # type: ignore[misc]
    Agent("openai:m", deps_type=Database, instructions=str.upper)  # type: ignore[arg-type]
    plain.replace(instruction="x")  # type: ignore[call-overload]
    plain.replace(model=3)  # type: ignore[call-overload]
    Agent("openai:m", hooks=[Database()])  # type: ignore[list-item]
