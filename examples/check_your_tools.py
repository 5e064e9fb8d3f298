"""Catch three planted cancellation bugs, replay one, and pass the fixed tools. Runs offline."""

import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import trio

from agentloop import Agent, ToolContext, tool
from agentloop.testing import (
    Call,
    CancellationCheckError,
    CancellationReport,
    ScriptedModel,
    check_cancellation,
)


@dataclass
class Bank:
    nursery: trio.Nursery
    checking: int = 100
    savings: int = 0


@contextlib.asynccontextmanager
async def open_bank() -> AsyncIterator[Bank]:
    async with trio.open_nursery() as nursery:
        yield Bank(nursery)


async def fetch_rate() -> str:
    try:
        await trio.sleep(1)
    except BaseException:  # bug: this catches trio.Cancelled too
        return "unknown"
    return "3%"


async def transfer(ctx: ToolContext[Bank]) -> None:
    ctx.deps.checking -= 10
    await trio.sleep(1)  # bug: a stop here loses the money
    ctx.deps.savings += 10


async def export(ctx: ToolContext[Bank]) -> None:
    done = trio.Event()
    ctx.deps.nursery.start_soon(done.wait)
    await trio.sleep(1)  # bug: a stop here leaves that task behind
    done.set()


async def fixed_fetch_rate() -> str:
    try:
        await trio.sleep(1)
    except OSError:
        return "unknown"
    return "3%"


async def fixed_export() -> None:
    done = trio.Event()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(done.wait)
        await trio.sleep(1)
        done.set()


BUGGY: list[Callable[..., Any]] = [fetch_rate, transfer, export]
FIXED: list[Callable[..., Any]] = [
    tool(fixed_fetch_rate, name="fetch_rate"),
    tool(transfer, interruptible=False, timeout=10),
    tool(fixed_export, name="export"),
]


def check(tools: Sequence[Callable[..., Any]], replay: str | None = None) -> CancellationReport:
    model = ScriptedModel(Call("fetch_rate"), Call("transfer"), Call("export"), "Done.")
    return check_cancellation(
        Agent(model, tools=tools, deps_type=Bank),
        "Save 10.",
        make_deps=open_bank,
        invariant=lambda result, bank: bank.checking + bank.savings == 100,
        replay=replay,
    )


def main() -> None:
    try:
        check(BUGGY)
    except CancellationCheckError as failure:
        print(failure)
        try:
            check(BUGGY, replay=failure.findings[0].point)
        except CancellationCheckError as again:
            print(f"\nReplayed: {again.findings[0].problem}")
    print(f"Fixed: {check(FIXED)}")


if __name__ == "__main__":
    main()
