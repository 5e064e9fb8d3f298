"""A turn's events as text: the model's words on one stream, and all else on standard error."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any, TextIO

from .._hosts.crossings import loop_needed_by
from .._tools.output import OutputReader
from .._values import json
from .._values.errors import AgentloopError, GuardError
from .._values.events import (
    CustomEvent,
    Event,
    HandedOff,
    HostedToolCalled,
    MediaLeftOut,
    Retrying,
    Steered,
    StepFinished,
    StepStarted,
    SubagentEvent,
    TextDelta,
    ToolBackgrounded,
    ToolFinished,
    ToolStarted,
    TurnFinished,
)
from .._values.foreign import masked
from .._values.messages import Citation
from .._values.pausing import PendingCall, is_nested, nested_id
from .._values.results import TurnResult
from .._values.usage import Usage
from .._wire.media_filter import describe
from ._flags import advice_for
from ._terminal import DIM, RED, YELLOW, note, printable_json, printable_lines

_EXCERPT_CHARS = 160
_MAX_PUT_OFF = 200
_OUTCOMES = {"ok": (" ->", DIM), "error": (" failed:", RED)}
_FLAWS = {
    "length": "The answer was cut off by the model's output limit.",
    "refusal": "The model refused to answer.",
}


def advise_loop(error: BaseException | None) -> str:
    """The flag to pass, if the error came from using the other loop's library."""
    loop = None if error is None else loop_needed_by(error)
    return f"If your agent is written for {loop}, pass --runs-on {loop}." if loop else ""


def note_failure(error: Exception) -> None:
    if isinstance(error, GuardError):
        lines = [f"Refused: {error.message}"]
    elif isinstance(error, AgentloopError):
        lines = [f"agentloop: {error.message}", advice_for(error)]
    else:  # from the user's own hook or instructions
        lines = [*traceback.format_exception(error), advise_loop(error)]
    for line in filter(None, "\n".join(lines).split("\n")):
        note(line, RED)


def note_flaw(result: TurnResult[Any]) -> bool:
    """Say so if a completed turn's answer is not a whole one."""
    if flaw := _FLAWS.get(result.finish_reason or ""):
        note(flaw)
    return flaw is not None


def dollars(cost: float) -> str:
    return f"${cost:,.2f}" if cost >= 1 else f"${cost:.6f}"


def if_estimated(usage: Usage) -> str:
    return " (estimated)" if usage.is_estimate else ""


def note_cost(result: TurnResult[Any]) -> None:
    if result.usage.cost is not None:
        note(f"Cost: {dollars(result.usage.cost)}{if_estimated(result.usage)}", DIM)


def path_of(call: PendingCall, pending: Sequence[PendingCall]) -> str:
    """The call's name, after those of the sub-agents that it is inside."""
    return " > ".join([*(x.name for x in pending if is_nested(call.id, x.id)), call.name])


def innermost(pending: Sequence[PendingCall]) -> list[PendingCall]:
    """Without the calls that have begun, and only wait for their sub-agents."""
    return [call for call in pending if not any(is_nested(x.id, call.id) for x in pending)]


def as_json(value: object) -> str:
    return printable_json(json.dumps(value).decode())


def answer_as_json(answer: object, output: object) -> str:
    """With tags, or similar members of a union would print alike. A secret becomes stars."""
    return printable_json(json.dumps(OutputReader(output).with_tags(answer), masked).decode())


def sources_in(citations: Sequence[Citation]) -> dict[str, str]:
    """A line for each page, by its address. The address is in it, as a title can say anything."""
    titles: dict[str, str] = {}
    for each in citations:
        titles[each.url] = titles.get(each.url) or _excerpt(each.title)
    return {url: f"{title} <{url}>".lstrip() for url, title in titles.items()}


def _excerpt(text: str) -> str:
    start = " ".join(text[:_EXCERPT_CHARS].split())
    return start if len(text) <= _EXCERPT_CHARS else f"{start}... ({len(text):,} characters)"


class Narrator:
    """Streams text to `out`. With none, it shows only text that turns out not to be the answer."""

    def __init__(self, out: TextIO | None) -> None:
        self._out = out
        self._held: list[str] = []
        self._is_mid_line = False
        self._cited: Sequence[Citation] = ()  # by the last step
        self._listed: Sequence[Citation] = ()
        self._running: dict[str, str] = {}  # names, by nested id
        self._background: set[str] = set()
        self._put_off: list[tuple[str, str]] = []  # until the model's line ends

    def show(self, event: Event) -> None:
        match event:
            case TextDelta():
                self._write(event.text)
            case StepFinished():
                self._cited = event.citations
                if self._background:  # the turn may now wait
                    self.end_line()
            case StepStarted():
                self.release_held()
                self.show_sources(self._cited)
            case TurnFinished():
                self.end_line()
                for key, name in self._running.items():
                    if key in self._background and event.status != "paused":
                        note(f"  {name} (background) was cut off.")
                self._running, self._background = {}, set()
            case _:
                self._show_activity(event, "  ", "", self._aside)

    def _show_activity(
        self, event: Event, indent: str, prefix: str, say: Callable[[str, str], None]
    ) -> None:
        key = prefix + getattr(event, "call_id", "")
        name = self._running.get(key) or getattr(event, "name", "")
        if is_background := key in self._background:
            name, say = f"{name} (background)", self._beside
        match event:
            case HostedToolCalled() | MediaLeftOut():
                # The text so far may be the answer, or begin it, so it stays held.
                if not prefix:
                    self.end_line()
                if isinstance(event, MediaLeftOut):
                    self._beside(f"{indent}{describe(event)}.", YELLOW)
                else:
                    self._beside(f"{indent}{event.name} {_excerpt(as_json(event.arguments))}", DIM)
            case SubagentEvent():
                label = f"{name} > " if is_background else "  "
                self._show_activity(event.event, indent + label, nested_id(key, ""), say)
            case ToolStarted():
                self._running[key] = event.name
                say(f"{indent}{event.name} {_excerpt(as_json(event.arguments))}", DIM)
            case ToolBackgrounded():
                self._background.add(key)
                say(f"{indent}{event.name} goes on in the background.", DIM)
            case CustomEvent():
                label = f"{name} " if is_background else "  "
                say(f"{indent}{label}{event.name}: {_excerpt(as_json(event.value))}", DIM)
            case ToolFinished():
                self._running.pop(key, None)
                self._background.discard(key)
                sign, colour = _OUTCOMES.get(event.status, (":", YELLOW))
                say(f"{indent}{name}{sign} {_excerpt(event.text)}", colour)
            case Steered(source="notice"):
                say(f"{indent}Notice to the model: {_excerpt(event.text)}", DIM)
            case HandedOff():
                say(f"{indent}Handed off to {event.agent}.", YELLOW)
            case Retrying():
                if not prefix:
                    self._held.clear()
                say(f"{indent}{event.error.message} Starting over in {event.delay:.1f} s.", YELLOW)

    def path_to(self, call: PendingCall) -> str:
        """As `path_of`, while the turn runs."""
        around = (name for key, name in self._running.items() if is_nested(call.id, key))
        return " > ".join([*around, call.name])

    def show_answer(self, text: str) -> None:
        """For a final tool's result, which came with no deltas."""
        self._write(text)
        self.end_line()

    def show_sources(self, citations: Sequence[Citation]) -> None:
        """The caller gives the last reply's, so that they follow the answer, even a partial one."""
        if citations != self._listed:  # they are equal if a turn ends before its next reply
            for url, line in sources_in(citations).items():
                self.end_line()
                note(f"Source: {line}", DIM, link=url)
        self._cited, self._listed = (), citations

    def end_line(self) -> None:
        if self._is_mid_line:
            print(file=self._out, flush=True)
            self._is_mid_line = False
        self._catch_up()

    def release_held(self) -> None:
        for line in "".join(self._held).strip().splitlines():
            note(line, DIM)
        self._held.clear()

    def _write(self, text: str) -> None:
        if self._out is None:
            self._held.append(text)
        elif text := text.removesuffix("\r"):  # its LF comes in the next piece
            print(printable_lines(text), end="", file=self._out, flush=True)
            self._is_mid_line = not text.endswith("\n")
            if not self._is_mid_line:
                self._catch_up()

    def _beside(self, line: str, colour: str) -> None:
        """For what may come at any time. It must not split the model's words, or release them."""
        self._put_off.append((line, colour))
        if not self._is_mid_line:
            self._catch_up()
        elif len(self._put_off) >= _MAX_PUT_OFF:
            note("")
            self._catch_up()

    def _catch_up(self) -> None:
        for line, colour in self._put_off:
            note(line, colour)
        self._put_off.clear()

    def _aside(self, line: str, colour: str) -> None:
        self.end_line()
        self.release_held()
        note(line, colour)
