"""Stopping the turns around a callback whose asyncio task someone else has cancelled."""

from collections.abc import Callable

from trio.lowlevel import Task

# How to stop each running turn, by the task that drives it.
stop_of_driver: dict[Task, Callable[[str], None]] = {}
# What to do first for the turns under a task, if their asyncio loop is ending.
at_loop_end: dict[Task, Callable[[], None]] = {}


class CutOffError(RuntimeError):
    """A callback's asyncio task was cancelled from outside. The callback did not fail."""


def stop_turns_around(task: Task | None, is_loop_ending: bool) -> bool:
    """On Trio's thread. False if the task is in no turn."""
    stops = []
    while task is not None and (nursery := task.parent_nursery) is not None:
        if stop := stop_of_driver.get(task := nursery.parent_task):
            stops.append(stop)
        elif is_loop_ending and stops and task in at_loop_end:
            at_loop_end[task]()
    for stop in reversed(stops):
        stop("cancelled")
    return bool(stops)
