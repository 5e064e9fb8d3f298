"""`agentloop chat`: a conversation, a line at a time."""

import argparse
import functools
import re
import signal
from collections.abc import Awaitable, Sequence
from typing import Any, TextIO

import trio

from .. import (
    Agent,
    Answer,
    Approve,
    ConfigError,
    Deny,
    GuardError,
    Message,
    PendingCall,
    Provide,
    ToolResultMessage,
    Turn,
    TurnResult,
)
from ._hosting import FAILED, PAUSED, reserve_stdout, run_main, until_signal
from ._input import InterruptedLineError, Prompter
from ._loading import choose_agent
from ._mcp_servers import choose_servers, with_servers
from ._narration import (
    Narrator,
    answer_as_json,
    as_json,
    note_cost,
    note_failure,
    note_flaw,
    path_of,
)
from ._terminal import DIM, note


def run(options: argparse.Namespace) -> int:
    with reserve_stdout(shows_events=True) as out:
        agent = choose_agent(options.target, options)
        prompter = Prompter(options.encoding, options.history_file)
        chat = _Chat(out, prompter)
        servers = choose_servers(options, can_ask=prompter.is_terminal)
        work = functools.partial(with_servers, agent, servers, chat.work)
        return run_main(options.runs_on, until_signal, work, chat.absorb_signal)


class _Chat:
    def __init__(self, out: TextIO, prompter: Prompter) -> None:
        self._narrator = Narrator(out)
        self._prompter = prompter
        self._history: Sequence[Message] = ()
        self._turn: Turn[Any] | None = None
        self._reading: trio.CancelScope | None = None
        self._can_retry = False
        self._has_input_ended = False
        self._exit_code = 0

    def absorb_signal(self, number: int) -> bool:
        if number != signal.SIGINT:
            return False
        if self._turn is not None:
            self._turn.stop("interrupted")
        elif self._reading is not None and self._prompter.is_terminal:
            self._reading.cancel()
        else:
            return False
        return True

    async def work(self, agent: Agent[Any, Any]) -> int:
        if self._prompter.is_terminal:
            note("Ctrl-C stops a turn, Ctrl-D leaves, /clear starts afresh.", DIM)
        while not self._has_input_ended:
            try:
                line = await self._wait_for(self._prompter.read_prompt())
            except InterruptedLineError:
                note("Press Ctrl-D to leave.", DIM)
                continue
            if line is None or line.strip() in ("/exit", "/quit"):
                break
            await self._obey(agent, line)
        # A person has seen each failure and moved on; a script has not.
        return 0 if self._prompter.is_terminal else self._exit_code

    async def _obey(self, agent: Agent[Any, Any], line: str) -> None:
        match line.strip():
            case "":
                pass
            case "/clear":
                self._history, self._can_retry = (), False
                note("The history is cleared.", DIM)
            case "/retry" if not self._can_retry:
                note("There is no failed or stopped turn to retry.")
            case "/retry":
                await self._converse(agent, None)
            case command if re.fullmatch(r"/[A-Za-z?]+", command):
                note(f"There is no command {command}. Use /retry, /clear or /exit.")
                self._exit_code = FAILED
            case _:
                await self._converse(agent, line)

    async def _converse(self, agent: Agent[Any, Any], prompt: str | None) -> None:
        self._can_retry = True
        result = await self._take_turn(agent, prompt, None)
        while result.status == "paused":
            if self._has_input_ended:  # or a model that insists would be denied for ever
                note("The turn paused again, and the input has ended.")
                self._exit_code = self._exit_code or PAUSED
                return
            calls = [call for call in result.pending if call.kind != "waiting"]
            try:
                answers = {call.id: await self._answer(call, result.pending) for call in calls}
            except InterruptedLineError:
                note("Stopped. The waiting calls were not run.")
                return
            result = await self._take_turn(agent, None, answers)
        if result.error is not None:
            note_failure(result.error)
            # A refused prompt has left the history, so there may be nothing to try again.
            self._can_retry = not isinstance(result.error, GuardError)
            if self._can_retry:
                note("The history is kept. /retry tries again.", DIM)
            self._exit_code = FAILED
        elif result.status == "stopped":
            note("Stopped.")
        else:
            note_flaw(result)
            self._can_retry = False

    async def _take_turn(
        self, agent: Agent[Any, Any], prompt: str | None, answers: dict[str, Answer] | None
    ) -> TurnResult[Any]:
        try:
            async with agent.open_turn(prompt, history=self._history, answers=answers) as turn:
                self._turn = turn
                async for event in turn:
                    self._narrator.show(event)
        except Exception as error:
            if self._turn is None or error is not self._turn.result.error:
                raise
        finally:
            self._turn = None
            self._narrator.end_line()
        result = turn.result
        self._history = result.messages
        if result.status == "completed" and isinstance(result.messages[-1], ToolResultMessage):
            answer, output = result.output, agent.output
            self._narrator.show_answer(answer if output is str else answer_as_json(answer, output))
        self._narrator.show_sources(result.citations)
        note_cost(result)
        return result

    async def _answer(self, call: PendingCall, pending: Sequence[PendingCall]) -> Answer:
        is_approval = call.kind == "approval"
        wanted = "approval" if is_approval else "a result from you"
        note(f"{path_of(call, pending)} needs {wanted}: {as_json(call.arguments)}")
        question = "Run it? [y/N, or say why not] " if is_approval else "Result: "
        reply = (await self._wait_for(self._prompter.read_answer(question)) or "").strip()
        if is_approval and reply.lower() in ("y", "yes"):
            return Approve()
        if reply and not is_approval:
            return Provide(reply)
        return Deny("" if reply.lower() in ("n", "no") else reply)

    async def _wait_for(self, reading: Awaitable[str | None]) -> str | None:
        try:
            with trio.CancelScope() as self._reading:
                line = await reading
                self._has_input_ended = line is None and not self._prompter.is_terminal
                return line
        except ConfigError as error:
            if not self._prompter.is_terminal:
                raise
            note(f"{error.message} The line was dropped.")  # a bad paste must not end the chat
        finally:
            self._reading = None
        raise InterruptedLineError
