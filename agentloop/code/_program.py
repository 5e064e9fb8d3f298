"""A program in Monty's sandbox, as the model of a sub-agent: each reply is the calls it awaits.

It stays alive from step to step. After a pause it is replayed on the history, which has every
result, its seed and each reading of its clock.
"""

import contextlib
import datetime
import math
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import trio

from .._hosts.threads import in_own_thread, in_stoppable_thread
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
_BYTES_AROUND_A_CALL = 512  # a reply counts its id and name too


class _EndedError(Exception):
    """We end the program, and tell the model why."""


class Program:
    """One run of `run_code`.

    Attributes:
        has_finished: It ran to its end. An error did not end it, nor a guard that took its calls.
        messages_read: How much of the history it has had. Its next request holds only the rest.
    """

    name = "run_code"
    is_free = True

    def __init__(
        self,
        tools: Mapping[str, Tool],
        gives_data: Container[str],
        limits: Limits,
        seed: str,
        seconds: float,
        memory: int,
    ) -> None:
        self.has_finished = False
        self.messages_read = 0
        self._gives_data = gives_data
        self._tools = tools
        self._limits = limits
        self._seconds, self._memory = seconds, memory
        self._printed = HeadAndTail(limits.max_tool_result_bytes // 2)
        self._ending = ""
        self._is_killed = threading.Event()
        self._process = contextlib.ExitStack()
        self._pid: int | None = None
        self._at: Any = None  # where the interpreter waits for us
        self._seed = seed
        self._made = 0
        self._room = 0  # the bytes left for the arguments of this step's calls
        self._unsent: list[tuple[str, str, str]] = []  # the id, tool and arguments of each call
        self._awaited: dict[tuple[str, str], int] = {}  # by our id and tool, Monty's id
        self._readings: deque[float] = deque()  # to be played again, or else to be kept
        self._is_replaying = False
        self._slept = 0.0

    @property
    def text(self) -> str:
        """What it printed, and then its last value or its error."""
        printed = self._printed.text().rstrip("\n")
        ending = self._ending or ("" if self.has_finished else "The program did not finish.")
        return "\n".join(filter(None, [printed, ending]))

    async def respond(self, request: Request, reply: Reply) -> None:
        await in_stoppable_thread(lambda: self._advance(request.messages), self._kill, self.name)
        needs_record = not self.messages_read or self._readings  # the first keeps the seed
        self.messages_read += len(request.messages)
        if self._at is None:
            reply.add_text("The program has ended.")
            return
        if needs_record:
            reply.start("provider").keep({"seed": self._seed, "clock": list(self._readings)})
            self._readings.clear()
        for call_id, name, arguments in self._unsent:
            reply.add_call(name, arguments, id=call_id)
        self._unsent.clear()

    async def aclose(self) -> None:
        """Its process is gone when this returns."""
        # Bounded, as the process is idle or has been killed.
        with trio.CancelScope(shield=True), contextlib.suppress(monty.MontyError):
            await in_own_thread(self._process.close)

    def _kill(self) -> None:
        self._is_killed.set()
        if (pid := self._pid) is not None:
            with contextlib.suppress(OSError):  # it has ended already
                os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    def _advance(self, messages: Sequence[Message]) -> None:
        """Run until it needs the results of new calls, or has ended. On a thread."""
        try:
            self._require_alive()
            if self._at is None:
                self._replay(messages)
            else:
                self._run(self._resumed(_results_in(messages)))
            if not isinstance(self._at, monty.MontyComplete):
                return
            if self._unsent:
                raise _EndedError(f"{self._unsent[0][1]}(...) was not awaited, so never ran.")
            self._ending, self.has_finished = self._as_text(self._at.output), True
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            self._ending = self._ending or error.display()
        except (monty.MontyError, _EndedError) as error:
            self._ending = self._ending or f"The program was ended: {error}"
        self._at = None

    def _replay(self, messages: Sequence[Message]) -> None:
        steps = list(_steps_in(messages))
        self._seed = steps[0][0].get("seed", self._seed) if steps else self._seed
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
                "max_suspensions": min(5 * (self._limits.max_tool_calls + 1000), 2**31),
            },
            # Monty's own sleep would silently end after 10 s, and a stop would wait for it.
            os_policy={
                "datetime": "call_host",
                "sleep": "call_host",
                "random_start": {"seed": self._seed},
            },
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
        if awaited.keys() != {(each.call_id, each.name) for each in results}:
            raise _EndedError("its calls were changed or refused.")
        return self._at.resume(
            {awaited[x.call_id, x.name]: _outcome(x, x.name in self._gives_data) for x in results}
        )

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
        if not self._unsent:
            self._room = self._limits.max_response_bytes
        plain, is_exact = self._checked(by_place | at.kwargs, self._room)
        try:
            if not is_exact:
                raise TypeError("JSON has no NaN or infinity, and its keys 1 and '1' are the same.")
            arguments = json.dumps(plain)
        except TypeError as error:
            return {"exc_type": "TypeError", "message": f"Arguments must be plain data: {error}"}
        if len(self._unsent) > self._limits.max_tool_calls:
            raise _EndedError(f"it made over {self._limits.max_tool_calls:,} calls at once.")
        self._room -= len(arguments) + _BYTES_AROUND_A_CALL
        if self._room < 0:
            raise self._too_large()
        self._made += 1
        self._unsent.append((call_id := f"call_{self._made}", tool.name, arguments.decode()))
        self._awaited[call_id, tool.name] = at.call_id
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

    def _checked(self, value: object, room: int) -> tuple[Any, bool]:
        try:
            plain, size, is_exact = _plain(value, {})
        except RecursionError:
            raise _EndedError("a value that it passed on is nested too deeply.") from None
        if size > room:
            raise self._too_large()
        return plain, is_exact

    def _too_large(self) -> _EndedError:
        cap = format_size(self._limits.max_response_bytes)
        return _EndedError(f"it passed on over {cap} at once. Pass on less at a time.")

    def _as_text(self, value: object) -> str:
        plain, is_exact = self._checked(value, self._limits.max_response_bytes)
        if value is None or isinstance(value, str):
            return value or ""
        with contextlib.suppress(TypeError):
            if is_exact:
                return json.dumps(plain).decode()
        try:
            return repr(plain)
        except (ValueError, RecursionError):
            raise _EndedError("its last value is too long a number, or too deep.") from None


def _named(name: str) -> Any:
    """What a program gets for a tool's bare name. Monty reports calls to it by this name."""

    def function() -> None: ...

    function.__name__ = name
    return function


def _plain(value: Any, seen: dict[int, tuple[Any, int, bool]]) -> tuple[Any, int, bool]:
    """A copy, about its size as text, and whether JSON would keep it as it is.

    Monty's cap counts a shared value once and text repeats it, so it is sized before it is written.
    """
    if isinstance(value, str | bytes):
        return value, len(value) + 3, True
    if isinstance(value, int):
        return value, value.bit_length() // 3 + 2, True
    if isinstance(value, float):
        return value, 8, math.isfinite(value)
    if isinstance(value, monty.MontyClassProxy):
        # Its attributes are held, or another value could take their id.
        fields = value.attributes
        seen[-id(fields)] = fields, 0, True
        seen[id(value)] = seen.get(id(value)) or _plain(fields, seen)
        return seen[id(value)]
    if not isinstance(value, dict | list | tuple | set | frozenset):
        return value, 8, True
    if id(value) not in seen:
        items = [*value, *value.values()] if isinstance(value, dict) else value
        parts = [_plain(each, seen) for each in items]
        copy: Any = [part[0] for part in parts]
        is_exact = all(part[2] for part in parts)
        if isinstance(value, dict):
            copy = dict(zip(value, copy[len(value) :], strict=True))
            is_exact &= not any(type(key) is int and str(key) in value for key in value)
        seen[id(value)] = copy, 2 + sum(part[1] for part in parts), is_exact
    return seen[id(value)]


def _outcome(result: ToolResultMessage, gives_data: bool) -> Any:
    """A hook's own answer has no `form`, so it is read as the tool's stub has promised."""
    problem = None if result.status == "ok" else result.text
    if problem is None and result.form == "cut":
        problem = f"{result.name} ran, but its result passed max_tool_result_bytes. Ask for less."
    if problem is None and not all(isinstance(part, TextPart) for part in result.content):
        problem = f"{result.name} ran, but gave an image or file, which a program cannot take."
    if problem is None:
        try:
            is_json = result.form or gives_data
            return {"return_value": json.loads(result.text) if is_json else result.text}
        except ValueError:  # a hook has put words in its place
            return {"return_value": result.text}
    return {"exc_type": "RuntimeError", "message": problem}


def _results_in(messages: Sequence[Message]) -> list[ToolResultMessage]:
    return [each for each in messages if isinstance(each, ToolResultMessage)]


def _steps_in(messages: Sequence[Message]) -> Iterator[tuple[Any, list[ToolResultMessage]]]:
    """What each earlier reply recorded, and the results of its calls."""
    for index, reply in enumerate(messages):
        if isinstance(reply, AssistantMessage):
            records = [x.provider_data for x in reply.content if isinstance(x, ProviderPart)]
            results = _results_in(messages[index : index + 1 + len(reply.calls)])
            yield (records[0] if records else {}), results
