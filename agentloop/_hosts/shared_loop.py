"""`open_asyncio`: an asyncio loop for clients that outlive a turn."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple

import trio

from .._values.errors import ConfigError
from .blocks import opens_block
from .crossings import either_loop

if TYPE_CHECKING:
    from .to_asyncio import Link

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_CLOSE_SECONDS = 30


class AsyncioLoop:
    """The asyncio loop on which `runs_on="asyncio"` tools run. Only `open_asyncio` makes one."""

    def __init__(self, link: "Link", exits: contextlib.AsyncExitStack) -> None:
        self._link: Link | None = link
        self._exits = exits

    async def run(self, function: Callable[[*Ts], Awaitable[T]], /, *args: *Ts) -> T:
        """Call an async function on the loop. Cancelling this cancels it once, and waits for it."""
        from .to_asyncio import run_on_asyncio, running_loop

        async def call() -> T:
            return await function(*args)

        if self._link is None:
            raise ConfigError(
                "The block of open_asyncio has ended.", next_action="Use it inside its block."
            )
        if trio.lowlevel.in_trio_task():
            await trio.lowlevel.checkpoint_if_cancelled()
            return await run_on_asyncio(call())
        if running_loop() is not self._link.loop:
            raise ConfigError(
                "This open_asyncio block belongs to another event loop.",
                next_action="Open one on each loop that needs it.",
            )
        return await call()

    @either_loop
    async def enter(
        self,
        manager: AbstractAsyncContextManager[T] | Callable[[], AbstractAsyncContextManager[T]],
        /,
    ) -> T:
        """Enter an async context manager on the loop, until the block of `open_asyncio` ends.

        Many clients can only be made on a running loop, so this also takes a function that makes
        one, such as `aiohttp.ClientSession`. They are left last first, even when cancelled.
        """
        from .to_asyncio import Entered, run_on_asyncio

        async def leave(_: object, error: BaseException | None, __: object) -> None:
            with trio.move_on_after(_CLOSE_SECONDS, shield=True):
                await run_on_asyncio(entered.leave(error))

        entered = Entered(manager)
        value: T = await self.run(entered.enter)
        self._exits.push_async_exit(leave)
        return value


@opens_block
async def open_asyncio() -> AsyncIterator[AsyncioLoop]:
    """Keep an asyncio loop for the length of the block.

    Under Trio it runs on a thread of its own. Under asyncio it is the caller's.
    """
    from .to_asyncio import using_asyncio

    async with using_asyncio() as link, contextlib.AsyncExitStack() as exits:
        loop = AsyncioLoop(link, exits)
        try:
            yield loop
        finally:
            loop._link = None  # noqa: SLF001
