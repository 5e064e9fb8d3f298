"""`agentloop run`: one prompt, one turn."""

import argparse
import codecs
import functools
import json
import os
import re
import stat
import sys
from typing import Any, TextIO

from .. import Agent, Turn, TurnResult, dump_event
from .._values.errors import ConfigError
from ._hosting import FAILED, INCOMPLETE, PAUSED, reserve_stdout, run_main, until_signal
from ._input import decode_argument, read_prompt
from ._loading import choose_agent, looks_like_target
from ._mcp_servers import choose_servers, with_servers
from ._narration import (
    Narrator,
    answer_as_json,
    as_json,
    innermost,
    note_cost,
    note_failure,
    note_flaw,
    path_of,
)
from ._terminal import note, printable_json, printable_lines


def run(options: argparse.Namespace) -> int:
    words = list(options.words)
    has_target = words and (options.model is None or looks_like_target(words[0]))
    with reserve_stdout(shows_events=True) as out:
        agent = choose_agent(words.pop(0) if has_target else None, options)
        servers = choose_servers(options)
        job = _Job(_gather_prompt(words, options.encoding), out, options.json)
        work = functools.partial(with_servers, agent, servers, job.work)
        return run_main(options.runs_on, until_signal, work, job.absorb_signal)


def _gather_prompt(words: list[str], encoding: str | None) -> str:
    prompt = " ".join(decode_argument(word, encoding) for word in words if word != "-")
    if "-" in words or not (words or os.isatty(0)):
        prompt = "\n\n".join(filter(None, [prompt, read_prompt(encoding).rstrip("\n")]))
    elif sys.stdin and _is_redirected():
        # Not read unasked: an inherited pipe may never end.
        note("Standard input is not read. To add it to the prompt, end the command with -")
    if not prompt.strip():
        raise ConfigError(
            "The prompt is empty.", next_action="Give it as an argument, or on standard input."
        )
    return prompt


def _is_redirected() -> bool:
    status = os.fstat(0)
    return stat.S_ISFIFO(status.st_mode) or status.st_size > 0


class _Job:
    def __init__(self, prompt: str, out: TextIO, prints_events: bool) -> None:
        self._prompt, self._out, self._prints_events = prompt, out, prints_events
        self._turn: Turn[Any] | None = None
        self._signal = 0

    def absorb_signal(self, number: int) -> bool:
        """A stop, unlike a cancellation, still lets the last events be printed."""
        if self._turn is None or self._signal:
            return False
        self._signal = number
        self._turn.stop("interrupted")
        return True

    async def work(self, agent: Agent[Any, Any]) -> int:
        narrator = Narrator(None)
        try:
            async with agent.open_turn(self._prompt) as turn:
                self._turn = turn
                async for event in turn:
                    if self._prints_events:
                        self._print_json(printable_json(dump_event(event)))
                    else:
                        narrator.show(event)
        except Exception as error:
            if self._turn is None or error is not self._turn.result.error:
                raise
        if turn.result.status != "completed":
            narrator.release_held()
        if not self._prints_events:
            note_cost(turn.result)
        exit_code = self._conclude(turn.result, agent.output)
        if not self._prints_events:
            narrator.show_sources(turn.result.citations)
        return exit_code

    def _conclude(self, result: TurnResult[Any], output: object) -> int:
        if result.error is not None:
            note_failure(result.error)
            return FAILED
        if result.status == "stopped":
            note("Stopped.")
            return 128 + self._signal if self._signal else FAILED
        if result.status == "paused":
            for call in innermost(result.pending):
                name = path_of(call, result.pending)
                note(f"Not run ({call.kind}): {name} {as_json(call.arguments)}")
            note("The turn paused. Use `agentloop chat` to answer such calls.")
            return PAUSED
        if output is not str and not self._prints_events:
            try:
                as_json(result.output)  # A program would take a secret's stars for its value.
            except TypeError as error:
                note(f"The answer cannot be printed: {error}.")
                return FAILED
            self._print_json(answer_as_json(result.output, output))
        elif not self._prints_events:
            print(printable_lines(result.output).removesuffix("\n"), file=self._out, flush=True)
        return INCOMPLETE if note_flaw(result) else 0

    def _print_json(self, document: str) -> None:
        if codecs.lookup(self._out.encoding or "utf-8").name != "utf-8":
            document = re.sub(r"[^\0-\x7f]+", lambda run: json.dumps(run[0])[1:-1], document)
        print(document, file=self._out, flush=True)
