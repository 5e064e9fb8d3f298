"""The `async with` blocks that users open, with errors for the usual ways of getting one wrong."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, NoReturn, ParamSpec, TypeVar

import trio

from .crossings import block_for_asyncio

P = ParamSpec("P")
T = TypeVar("T")


class Block:
    __slots__ = ("_inner", "_is_used", "name")

    def __init__(self, inner: AbstractAsyncContextManager[Any], name: str) -> None:
        self.name = name
        self._inner = inner
        self._is_used = False

    # Ctrl-C waits for a checkpoint in these, or it could leave a block half entered or never left.
    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> Any:
        if self._is_used:
            raise RuntimeError(f"This block has been entered before. Call {self.name}(...) again.")
        if not trio.lowlevel.in_trio_task():
            self._inner = block_for_asyncio(Block(self._inner, self.name))
        self._is_used = True
        return await self._inner.__aenter__()

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(self, kind: Any, error: BaseException | None, trace: Any) -> Any:
        try:
            return await self._inner.__aexit__(kind, error, trace)
        finally:
            # Each frame that holds the error must leave its traceback, or the two form a cycle.
            # From Python 3.13 the generator's frame leads to contextlib's, which holds it.
            if error is not None:
                error.__traceback__ = trace
            del error, trace

    def __repr__(self) -> str:
        return f"<the block of {self.name}(...)>"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or name in self.__slots__:  # `copy` asks before any slot is set
            raise AttributeError(name)
        raise AttributeError(self._how_to_enter())

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(self._how_to_enter())

    def _how_to_enter(self) -> str:
        return (
            f"{self.name}(...) opens a block. Write `async with ...{self.name}(...) as it:`, "
            "and use `it` inside."
        )

    __aiter__ = __await__ = __enter__ = __exit__ = _refuse


def opens_block(
    function: Callable[P, AsyncIterator[T]],
) -> Callable[P, AbstractAsyncContextManager[T, None]]:
    """As `asynccontextmanager`, for Trio code that swallows no error. asyncio may enter it too."""
    make, name = contextlib.asynccontextmanager(function), function.__name__.lstrip("_")

    @functools.wraps(function)
    def opener(*args: P.args, **kwargs: P.kwargs) -> Any:
        return Block(make(*args, **kwargs), name)

    return opener
