"""An asyncio context manager, held open in one task, since many must be left where they began."""

import asyncio
import functools
from typing import Any

from .._values.errors import ConfigError
from .._values.groups import without_cancelled

_HOLDER = "agentloop client"


class Entered:
    """Both methods run on asyncio."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    async def enter(self) -> Any:
        loop = asyncio.get_running_loop()
        entered: asyncio.Future[Any] = loop.create_future()
        self._ending: asyncio.Future[BaseException | None] = loop.create_future()
        self._task = loop.create_task(self._hold(entered), name=_HOLDER)
        self._task.cancel = self._hear_cancel  # type: ignore[method-assign]
        self._task.add_done_callback(lambda task: delattr(task, "cancel"))
        try:
            await asyncio.wait([entered, self._task], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self._task.cancel()
            await asyncio.wait([self._task])
            raise
        return entered.result() if entered.done() else self._task.result()

    async def leave(self, error: BaseException | None) -> None:
        """The manager sees what ended the block, so that a transaction can roll back."""
        if error is not None and without_cancelled(error) is None:
            error = asyncio.CancelledError()
        if not self._ending.done():
            self._ending.set_result(error)
        await self._task

    def _hear_cancel(self, msg: object = None) -> bool:
        """When `asyncio.run` ends, tools may need the client to clean up, so it goes last."""
        task, loop = self._task, self._task.get_loop()
        cancel = functools.partial(type(task).cancel, task, msg)
        if loop.is_running():
            return cancel()
        others = [each for each in asyncio.all_tasks(loop) if each.get_name() != _HOLDER]
        if not others:
            return cancel()
        # By then its block has been left, unless nobody is going to leave it.
        asyncio.gather(*others, return_exceptions=True).add_done_callback(lambda _: cancel())
        return True

    async def _hold(self, entered: asyncio.Future[Any]) -> None:
        manager = self._manager
        if callable(manager) and (isinstance(manager, type) or not hasattr(manager, "__aenter__")):
            manager = manager()
        if not hasattr(manager, "__aenter__"):
            if asyncio.iscoroutine(manager):
                manager.close()
            raise ConfigError(
                f"A {type(manager).__name__} is not an async context manager.",
                next_action="Pass enter() what `async with` takes, or a function that makes it. "
                "To await something, use run().",
            )
        error = None
        try:
            async with manager as value:
                entered.set_result(value)
                if (error := await self._ending) is not None:
                    raise error
        except BaseException as raised:
            if raised is not error:
                raise
