"""Running the user's callbacks, such as `elicit`, with the right caller's variables and lifetime.

The SDK runs callbacks in tasks of its own, which outlive a turn and serve every other turn too.
"""

import contextvars
import copy
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import attrs
import trio
from mcp import types
from pydantic import ValidationError

from .._hosts.crossings import resolve
from .._tools.context import ToolContext
from .._turn.family import current_parent
from .._values.checks import require
from .._values.errors import ConfigError
from .._values.groups import bare_errors
from .._values.log import logged_turn, logger, logging_about

T = TypeVar("T")
# A server that has yet to hear of a stop may still ask on behalf of the stopped call.
_LATE_QUESTION_SECONDS = 2
_UNCLEAR = "The client cannot tell which call this question is for. Make the call again, alone."


class CallerLeftError(Exception):
    """The request that the code ran for is over."""


class _Job:
    def __init__(self, owners: int) -> None:
        self.owners = owners
        self.scope = trio.CancelScope()
        self.ended = trio.Event()


class Caller:
    """Made in the task that wants an answer. The SDK may keep it, so it is emptied as it leaves."""

    def __init__(self, tool_context: ToolContext[Any] | None = None) -> None:
        self.tool_context = tool_context
        self.variables = contextvars.copy_context()
        # Equal for the calls of one turn, which serve one user. Two users may pick one `turn_id`.
        link = current_parent() if tool_context else None
        self.turn: object = id(link.state) if link else object()
        self.jobs: set[_Job] = set()
        self.has_left = False

    async def leave(self) -> None:
        """Cancel the code that runs for this caller alone, and wait for it, as a nursery would."""
        self.has_left, self.tool_context, self.variables = True, None, contextvars.Context()
        for job in self.jobs:
            job.owners -= 1
        orphans = [job for job in self.jobs if not job.owners]
        for job in orphans:
            job.scope.cancel()
        with trio.CancelScope(shield=True):
            for job in orphans:
                await job.ended.wait()


# The SDK carries context variables from a request to the tasks that send it and read its reply.
current_caller = contextvars.ContextVar[Caller | None]("agentloop.mcp_caller", default=None)


async def run_for(callers: Sequence[Caller], function: Callable[[], Awaitable[T]]) -> T:
    """Run it with the first caller's variables. Raises `CallerLeftError` once all have left."""
    if callers := [each for each in callers if not each.has_left]:
        job = _Job(len(callers))
        for each in callers:
            each.jobs.add(job)
        try:
            with job.scope:
                return await run_with(callers[0].variables, function)
        finally:
            for each in callers:
                each.jobs.remove(job)
            job.ended.set()
    raise CallerLeftError


async def run_with(variables: contextvars.Context, function: Callable[[], Awaitable[T]]) -> T:
    """Run it with a copy of these context variables, and none of the current task's."""
    values: list[T] = []

    async def run() -> None:
        values.append(await function())

    with bare_errors():
        async with trio.open_nursery() as nursery:
            variables.copy().run(nursery.start_soon, run)
    return values.pop()


@attrs.frozen
class Elicitation:
    """A server's question for the user, as `open_mcp(elicit=...)` gets it.

    Attributes:
        message: What to ask. It is the server's text: show it as text.
        schema: The JSON Schema of the answer, an object with no nesting.
        context: The tool call that caused it, with the turn's `deps`. `None` for a resource or a
            prompt, or if the server does not say which of one turn's calls it is.
    """

    message: str
    schema: dict[str, Any]
    context: ToolContext[Any] | None = None


class Questions:
    def __init__(
        self, elicit: Callable[[Elicitation], Awaitable[Mapping[str, Any] | None]] | None
    ) -> None:
        wanted = "an async function that returns a dict or None"
        require(elicit is None or callable(elicit), "elicit", elicit, wanted)
        self._elicit = elicit
        self._waiting: list[Caller] = []
        self._open: list[list[Caller]] = []  # for each open question, the calls it may be for
        self._unclear_until = float("-inf")

    def client_options(self) -> dict[str, Any]:
        if self._elicit is None:
            return {}
        forms = types.ElicitationCapability(form=types.FormElicitationCapability())
        return {"elicitation_callback": self._answer, "elicitation_capabilities": forms}

    @contextmanager
    def expected_for(self, caller: Caller) -> Iterator[None]:
        self._waiting.append(caller)
        try:
            yield
        except trio.Cancelled:
            # If its question has come already, and no other call could get a second, all is clear.
            if self._waiting != [caller] or not any(caller in each for each in self._open):
                self._unclear_until = trio.current_time() + _LATE_QUESTION_SECONDS
            raise
        finally:
            self._waiting.remove(caller)

    def _possible_askers(self) -> list[Caller]:
        if caller := current_caller.get():
            return [caller]
        # Before 2026-07-28, a question on stdio or on the shared event stream names no call.
        is_one_turn = len({each.turn for each in self._waiting}) == 1
        is_clear = is_one_turn and trio.current_time() >= self._unclear_until
        return list(self._waiting) if is_clear else []

    async def _answer(
        self, _: object, asked: types.ElicitRequestFormParams
    ) -> types.ElicitResult | types.ErrorData:
        if not (callers := self._possible_askers()):
            logger.warning("An MCP server's question is refused, as it could be any turn's.")
            return types.ErrorData(code=types.INVALID_REQUEST, message=_UNCLEAR)
        context = callers[0].tool_context if len(callers) == 1 else None
        question = Elicitation(asked.message, copy.deepcopy(asked.requested_schema), context)
        about = callers[0].variables.get(logged_turn)
        self._open.append(callers)
        try:
            answer = await run_for(callers, partial(self._ask, question))
            return _to_result(answer, asked.requested_schema)
        except CallerLeftError:
            return types.ElicitResult(action="cancel")
        except Exception:
            with logging_about(about):
                logger.exception("The elicit function of open_mcp failed.")
            return types.ErrorData(
                code=types.INTERNAL_ERROR, message="The client failed to ask the user."
            )
        finally:
            self._open.remove(callers)

    async def _ask(self, question: Elicitation) -> object:
        assert self._elicit is not None
        return await resolve(self._elicit(question))


def _to_result(answer: object, schema: Mapping[str, Any]) -> types.ElicitResult:
    if answer is None:
        return types.ElicitResult(action="decline")
    if isinstance(answer, Mapping):
        content = {
            name: field["default"]
            for name, field in schema.get("properties", {}).items()
            if isinstance(field, dict) and field.get("default") is not None
        }
        content.update({name: value for name, value in answer.items() if value is not None})
        try:
            return types.ElicitResult(action="accept", content=content)
        except ValidationError:
            pass  # its text would put what the user typed in the log
    raise ConfigError(
        "elicit returned something that MCP cannot carry.",
        next_action="Return None, or a dict of strings, numbers, bools and lists of strings.",
    )
