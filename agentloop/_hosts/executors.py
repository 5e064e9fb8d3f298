"""`run_in_executor` drops context variables, so a turn opened there would escape its parent."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent import futures
from typing import Any

from .context import loop_keeper


def pass_variables_to_threads(loop: asyncio.AbstractEventLoop) -> Callable[[], None]:
    """For a turn's code alone, have it pass them on as `to_thread` does. Returns how to undo it."""
    own, plain = getattr(loop, "__dict__", {}), loop.run_in_executor
    before = own.get("run_in_executor")

    def run_in_executor(executor: futures.Executor | None, func: Any, *args: Any) -> Any:
        # Any other executor may pickle its work, as 3.14's pool of interpreters does.
        pickles = getattr(futures, "InterpreterPoolExecutor", ())
        is_thread = isinstance(executor, futures.ThreadPoolExecutor | None)
        if is_thread and not isinstance(executor, pickles) and loop_keeper.get() is not None:
            return plain(executor, contextvars.copy_context().run, func, *args)
        return plain(executor, func, *args)

    def undo() -> None:
        if own.get("run_in_executor") is run_in_executor:
            del own["run_in_executor"]
            if before is not None:
                own["run_in_executor"] = before

    own["run_in_executor"] = run_in_executor
    return undo
