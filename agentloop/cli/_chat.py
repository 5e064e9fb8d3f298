"""`agentloop chat`: a conversation, a line at a time."""

import argparse
import functools
import re
import signal
from collections.abc import Sequence
from typing import Any, TextIO

import trio

from .. import (
    Agent,
    Answer,
    Approve,
    ConfigError,
    Deny,
    Event,
    GuardError,
    Message,
    PendingCall,
    Provide,
    StepStarted,
    SubagentEvent,
    ToolContext,
    ToolResultMessage,
    Turn,
    TurnResult,
)
from .._turn.agent import with_last_ask
from .._values.notices import without_last_notices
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
)
from ._terminal import DIM, Curtain, note, open_curtain


def run(options: argparse.Namespace) -> int:
    with open_curtain() as curtain, reserve_stdout(shows_events=True) as out:
        agent = choose_agent(options.target, options)
        prompter = Prompter(options.encoding, options.history_file, curtain.screen)
        chat = _Chat(out, prompter, curtain)
        servers = choose_servers(options, can_ask=prompter.is_terminal)
        work = functools.partial(with_servers, agent, servers, chat.work)
        return run_main(options.runs_on, until_signal, work, chat.absorb_signal)


class _Chat:
    def __init__(self, out: TextIO, prompter: Prompter, curtain: Curtain) -> None:
        self._narrator = Narrator(out)
        self._prompter = prompter
        self._curtain = curtain
        self._history: Sequence[Message] = ()
        self._turn: Turn[Any] | None = None
        self._reading: trio.CancelScope | None = None
        self._shown_seq = 0
        self._shown = trio.lowlevel.ParkingLot()
        self._can_retry = False
        self._has_input_ended = False
        self._is_done_denying = False
        self._fatal: Exception | None = None  # raised inside the turn, but it ends the chat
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
        agent = with_last_ask(agent, self._ask)
        if self._prompter.is_terminal:
            note("Ctrl-C stops a turn, Ctrl-D leaves, /clear starts afresh.", DIM)
        while not self._has_input_ended:
            try:
                line = await self._read_prompt()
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
        result = await self._take_turn(agent, prompt)
        if result.status == "paused":
            note("The turn paused again, and the input has ended.")
            self._exit_code = self._exit_code or PAUSED
        elif result.error is not None:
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

    async def _take_turn(self, agent: Agent[Any, Any], prompt: str | None) -> TurnResult[Any]:
        self._shown_seq = 0
        try:
            async with agent.open_turn(prompt, history=self._history) as turn:
                self._turn = turn
                async for event in turn:
                    self._show(event)
        except Exception as error:
            if self._turn is None or error is not turn.result.error or error is self._fatal:
                raise
        finally:
            self._turn = None
            self._narrator.end_line()
        result = turn.result
        self._history = result.messages
        said = without_last_notices(result.messages)
        if result.status == "completed" and isinstance(said[-1], ToolResultMessage):
            answer, output = result.output, agent.output
            self._narrator.show_answer(answer if output is str else answer_as_json(answer, output))
        self._narrator.show_sources(result.citations)
        note_cost(result)
        return result

    def _show(self, event: Event) -> None:
        self._narrator.show(event)
        self._shown_seq = event.seq
        self._shown.unpark_all()
        while isinstance(event, SubagentEvent):
            event = event.event
        if self._has_input_ended and isinstance(event, StepStarted):
            self._is_done_denying = True  # or a model that insists would be denied for ever

    async def _ask(self, ctx: ToolContext[Any], call: PendingCall) -> Answer | None:
        assert self._turn is not None
        sent = self._turn.statistics().events_sent
        while self._shown_seq < sent:  # what led to the question comes before it
            await self._shown.park()
        while not self._is_done_denying:
            try:
                return await self._question(call)
            except InterruptedLineError:  # the editor takes Ctrl-C as a key
                self._turn.stop("interrupted")
                await trio.sleep_forever()
            except ConfigError as error:
                self._drop_line(error)
            except OSError as error:  # such as a closed pipe
                self._fatal = error
                raise
        return None

    async def _question(self, call: PendingCall) -> Answer:
        is_approval = call.kind == "approval"
        wanted = "approval" if is_approval else "a result from you"
        self._narrator.end_line()
        note(f"{self._narrator.path_to(call)} needs {wanted}: {as_json(call.arguments)}")
        try:
            with self._curtain.drawn():
                prompter = self._prompter
                reply = await (prompter.approve() if is_approval else prompter.answer("Result: "))
        except trio.Cancelled:
            note(f"{call.name} was not run.")
            raise
        self._has_input_ended = reply is None and not self._prompter.is_terminal
        if reply is True:
            return Approve()
        if reply and not is_approval:
            return Provide(reply)
        return Deny("" if reply is None or reply.lower() in ("n", "no") else reply)

    async def _read_prompt(self) -> str | None:
        try:
            with trio.CancelScope() as self._reading:
                return await self._prompter.read_prompt()
        except ConfigError as error:
            self._drop_line(error)
        finally:
            self._reading = None
        raise InterruptedLineError

    def _drop_line(self, error: ConfigError) -> None:
        if not self._prompter.is_terminal:
            self._fatal = error
            raise error
        note(f"{error.message} The line was dropped.")  # a bad paste must not end the chat
