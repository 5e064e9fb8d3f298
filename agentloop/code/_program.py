"""A program in Monty's sandbox, as the model of a sub-agent: each reply is the calls it awaits.

It stays alive from step to step. After a pause it is replayed on the history, which has every
result, its seed and each reading of its clock.
"""

import contextlib
import datetime
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import trio

from .._hosts.threads import in_own_thread
from .._tools.tools import Tool
from .._values import json
from .._values.checks import needs_extra
from .._values.errors import format_size
from .._values.limits import Limits
from .._values.messages import AssistantMessage, Message, ProviderPart, TextPart, ToolResultMessage
from .._wire.request import Request
from ..models._protocol import Reply
from ..toolkit._commands import HeadAndTail

with needs_extra("code"):
    import pydantic_monty as monty

_MAX_PRINTED = 16 * 2**20
_MAX_SLEEP_SECONDS = 60


class _EndedError(Exception):
    """We end the program, and tell the model why."""


class Program:
    """One run of `run_code`.

    Attributes:
        has_failed: Once it has ended, whether that was by an error.
    """

    name = "run_code"
    is_free = True

    def __init__(
        self, tools: Mapping[str, Tool], limits: Limits, seconds: float, memory: int
    ) -> None:
        self.has_failed = False
        self._tools = tools
        self._limits = limits
        self._seconds, self._memory = seconds, memory
        self._printed = HeadAndTail(limits.max_tool_result_bytes // 2)
        self._ending = ""
        self._busy = threading.Lock()
        self._is_killed = threading.Event()
        self._process = contextlib.ExitStack()
        self._pid: int | None = None
        self._at: Any = None  # where the interpreter waits for us
        self._seed = os.urandom(16).hex()
        self._made = 0
        self._unsent: list[tuple[str, str, str]] = []  # the id, tool and arguments of each call
        self._awaited: dict[str, int] = {}  # by our id for a call, Monty's
        self._readings: deque[float] = deque()  # to be played again, or else to be kept
        self._is_replaying = False
        self._slept = 0.0

    @property
    def text(self) -> str:
        """What it printed, and then its last value or its error."""
        printed = self._printed.text().rstrip("\n")
        return "\n".join(filter(None, [printed, self._ending]))

    async def respond(self, request: Request, reply: Reply) -> None:
        await in_own_thread(lambda: self._advance(request.messages), name=self.name, abandon=True)
        if self._at is None:
            reply.add_text("The program has ended.")
            return
        reply.start("provider").keep({"seed": self._seed, "clock": list(self._readings)})
        self._readings.clear()
        for call_id, name, arguments in self._unsent:
            reply.add_call(name, arguments, id=call_id)
        self._unsent.clear()

    async def aclose(self) -> None:
        """Its process is gone when this returns."""
        self._kill()

        def close() -> None:
            with self._busy, contextlib.suppress(monty.MontyError):
                self._process.close()

        with trio.CancelScope(shield=True):  # bounded, as the process has been killed
            await in_own_thread(close)

    def _kill(self) -> None:
        self._is_killed.set()
        if (pid := self._pid) is not None and self._busy.locked():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    def _advance(self, messages: Sequence[Message]) -> None:
        """Run until it needs the results of new calls, or has ended. On a thread."""
        with self._busy:
            try:
                if self._at is None:
                    self._replay(messages)
                else:
                    self._run(self._resumed(_results_at_end(messages)))
                if not isinstance(self._at, monty.MontyComplete):
                    return
                if self._unsent:
                    raise _EndedError(f"{self._unsent[0][1]}(...) was not awaited, so never ran.")
                self._ending = self._as_text(self._at.output)
            except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
                self.has_failed, self._ending = True, self._ending or error.display()
            except (monty.MontyError, _EndedError) as error:
                self.has_failed, self._ending = (
                    True,
                    self._ending or f"The program was ended: {error}",
                )
            self._at = None

    def _replay(self, messages: Sequence[Message]) -> None:
        steps = list(_steps_in(messages))
        self._seed = steps[0][0].get("seed", "") if steps else self._seed
        results: list[ToolResultMessage] | None = None
        for record, given in [*steps, (None, [])]:
            self._is_replaying = record is not None
            self._readings = deque(record.get("clock", ()) if record else ())
            self._unsent.clear()
            self._run(self._start(messages[0].text) if results is None else self._resumed(results))
            if self._is_replaying and not isinstance(self._at, monty.FutureSnapshot):
                raise _EndedError("it did not take the same path again after its pause.")
            results = given

    def _start(self, code: str) -> Any:
        # A pool of its own, so that programs never wait for each other. By the CPU's clock, so
        # that they do not use up each other's time either.
        pool = monty.Monty(
            min_processes=0,
            max_processes=1,
            execution_clock="cpu" if sys.platform == "linux" else "wall",
            request_timeout=self._seconds * 100,
        )
        session = self._process.enter_context(pool).checkout(
            limits={
                "max_feed_duration_secs": self._seconds,
                "max_memory": self._memory,
                "max_suspensions": 5 * (self._limits.max_tool_calls + 1000),
            },
            os_policy={"datetime": "call_host", "random_start": {"seed": self._seed}},
        )
        self._pid = self._process.enter_context(session).worker_pid
        self._require_alive()
        return session.feed_start(code, print_callback=self._print)

    def _require_alive(self) -> None:
        if self._is_killed.is_set():
            raise _EndedError("it was stopped.")

    def _print(self, _: str, text: str) -> None:
        self._printed.add(text.encode(errors="replace"))
        if self._printed.cut > _MAX_PRINTED and not self._is_killed.is_set():
            self._ending = f"The program was ended: it printed over {format_size(_MAX_PRINTED)}."
            self._kill()

    def _resumed(self, results: list[ToolResultMessage]) -> Any:
        self._require_alive()
        awaited, self._awaited = self._awaited, {}
        if awaited.keys() != {each.call_id for each in results}:
            raise _EndedError("its calls were changed or refused.")
        return self._at.resume({awaited[each.call_id]: _outcome(each) for each in results})

    def _run(self, at: Any) -> None:
        """Answer what needs no tool, until every task of the program waits for one."""
        while not isinstance(at, monty.MontyComplete):
            self._require_alive()
            if isinstance(at, monty.NameLookupSnapshot):
                is_tool = at.variable_name in self._tools
                at = at.resume(value=_named(at.variable_name)) if is_tool else at.resume()
            elif isinstance(at, monty.FunctionSnapshot):
                answer = self._system_call(at) if at.is_os_function else self._tool_call(at)
                at = at.resume(answer) if answer else at.resume_not_handled()
            elif sleeps := set(at.pending_call_ids) - set(self._awaited.values()):
                at = at.resume({each: {"return_value": None} for each in sleeps})
            else:
                break
        self._at = at

    def _tool_call(self, at: monty.FunctionSnapshot) -> Any:
        if (tool := self._tools.get(at.function_name)) is None:
            return {"exc_type": "NameError", "message": f"name {at.function_name!r} is not defined"}
        by_place = dict(zip(tool.schema.get("properties", ()), at.args, strict=False))
        if len(by_place) < len(at.args) or by_place.keys() & at.kwargs.keys():
            return {"exc_type": "TypeError", "message": "Pass each argument once, by its name."}
        room = self._limits.max_response_bytes - sum(len(each[2]) for each in self._unsent[-64:])
        try:
            arguments = json.dumps(_plain(by_place | at.kwargs, [room])).decode()
        except (TypeError, RecursionError) as error:
            return {"exc_type": "TypeError", "message": f"Arguments must be plain data: {error}"}
        if len(self._unsent) > self._limits.max_tool_calls:
            raise _EndedError(f"it made over {self._limits.max_tool_calls:,} calls at once.")
        self._made += 1
        self._unsent.append((call_id := f"call_{self._made}", tool.name, arguments))
        self._awaited[call_id] = at.call_id
        return {"future": ...}

    def _system_call(self, at: monty.FunctionSnapshot) -> Any:
        """Only the clock and sleep. Files, the environment and imports get Monty's refusal."""
        name = str(at.function_name)
        if name.endswith("sleep"):
            self._slept += at.args[0]
            if self._slept > _MAX_SLEEP_SECONDS:
                raise _EndedError(f"it would sleep for over {_MAX_SLEEP_SECONDS} s in all.")
            self._is_killed.wait(0 if self._is_replaying else at.args[0])
            return {"future": ...} if "async" in name else {"return_value": None}
        if name not in ("time.time", "datetime.now", "date.today"):
            return None
        if not self._is_replaying:
            self._readings.append(now := time.time())
        elif self._readings:
            now = self._readings.popleft()
        else:
            raise _EndedError("it did not take the same path again after its pause.")
        moment = datetime.datetime.fromtimestamp(now, datetime.UTC)
        if name == "datetime.now":
            zone = at.args[0]
            return {
                "return_value": moment.astimezone(zone) if zone else moment.replace(tzinfo=None)
            }
        return {"return_value": now if name == "time.time" else moment.date()}

    def _as_text(self, value: object) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        try:
            plain = _plain(value, [self._limits.max_response_bytes])
        except RecursionError:
            raise _EndedError("its last value holds itself, or is nested too deeply.") from None
        try:
            return json.dumps(plain).decode()
        except TypeError:
            return repr(plain)


def _named(name: str) -> Any:
    """What a program gets for a tool's bare name. Monty reports calls to it by this name."""

    def function() -> None: ...

    function.__name__ = name
    return function


def _plain(value: Any, room: list[int]) -> Any:
    """A copy that fits `room`. Monty's cap counts a shared value once, and JSON would repeat it."""
    room[0] -= len(value) if isinstance(value, str | bytes) else 8
    if room[0] < 0:
        raise _EndedError("a value that it passed on is too large. Pass on less at a time.")
    if isinstance(value, monty.MontyClassProxy):
        value = value.attributes
    if isinstance(value, dict):
        return {_plain(key, room): _plain(each, room) for key, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return tuple([_plain(each, room) for each in value])
    return value


def _outcome(result: ToolResultMessage) -> Any:
    problem = None if result.status == "ok" else result.text
    if problem is None and result.form == "cut":
        problem = f"{result.name} ran, but its result passed max_tool_result_bytes. Ask for less."
    if problem is None and not all(isinstance(part, TextPart) for part in result.content):
        problem = f"{result.name} ran, but gave an image or file, which a program cannot take."
    if problem is None:
        try:
            return {"return_value": json.loads(result.text) if result.form else result.text}
        except ValueError:  # a hook has put words in its place
            return {"return_value": result.text}
    return {"exc_type": "RuntimeError", "message": problem}


def _results_at_end(messages: Sequence[Message]) -> list[ToolResultMessage]:
    start = len(messages)
    while isinstance(messages[start - 1], ToolResultMessage):
        start -= 1
    return [each for each in messages[start:] if isinstance(each, ToolResultMessage)]


def _steps_in(messages: Sequence[Message]) -> Iterator[tuple[Any, list[ToolResultMessage]]]:
    """What each earlier reply recorded, and the results of its calls."""
    for index, reply in enumerate(messages):
        if isinstance(reply, AssistantMessage):
            records = [x.provider_data for x in reply.content if isinstance(x, ProviderPart)]
            results = _results_at_end(messages[index : index + 1 + len(reply.calls)])
            yield (records[0] if records else {}), results
