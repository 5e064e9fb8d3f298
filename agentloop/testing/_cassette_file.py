"""A cassette's file: indented JSON with a version.

Its field names are a released format. Add to them; never rename or remove one.
"""

import json
import os
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from .._values.errors import AgentloopError, HistoryError, ModelErrorKind
from .._values.messages import AssistantMessage
from .._values.serial import load_messages
from .._values.usage import Usage
from ..models._prices import Price
from ..models._retry import Retry

VERSION = 1
RECORD_AGAIN = 'To record it again, delete the file or pass mode="record".'
_WIDTH = 100


class CassetteError(AgentloopError):
    """A `Cassette` has no reply for a request, or its file cannot be used. `details` has `path`.

    Its `code` is `"cassette_mismatch"`, `"cassette_missing"`, `"cassette_unreadable"`,
    `"cassette_unwritable"` or `"newer_format"`.
    """

    code = "cassette_mismatch"

    def __str__(self) -> str:
        # After a list of differences, the remedy starts a line of its own.
        return self.message + self.next_action if self.message.endswith("\n") else super().__str__()


def cassette_error(path: Path, code: str, problem: str, next_action: str) -> CassetteError:
    return CassetteError(
        f"The cassette {path} {problem}",
        code=code,
        details={"path": str(path)},
        next_action=next_action,
    )


class _Stored(msgspec.Struct, omit_defaults=True):
    pass


class ModelFacts(_Stored):
    provider: str | None = None
    retry: Retry | None = None
    price: Price | None = None


class Reasoned(_Stored, tag="reasoning"):
    text: str


class Called(_Stored, tag="tool_call"):
    call_id: str
    name: str
    text: str


class LeftOut(_Stored, tag="media_left_out"):
    media_type: str
    reason: str
    name: str | None = None
    call_id: str | None = None


Delta: TypeAlias = str | Reasoned | Called | LeftOut


class Failure(_Stored):
    """A `ModelError`, or without `kind` a `PayloadTooLargeError`."""

    message: str
    next_action: str
    details: dict[str, Any]
    kind: ModelErrorKind | None = None
    status: int | None = None
    retry_after: float | None = None
    retryable: bool = False


class Exchange(_Stored):
    """One attempt: a request, and all that came back.

    Attributes:
        reply: The message, as `dump_messages` writes it; only its start if it failed or stopped.
        stopped_after: If the caller stopped it, the seconds that models had taken by then.
        inside_calls: For a sub-agent, the ids of the calls that it ran in.
        digest: Finds a request that had a key taken out of it.
        deps: A short digest of the turn's deps, which chooses among equal requests.
    """

    model: str
    request: dict[str, Any]
    reply: dict[str, Any]
    deltas: list[Delta] = []
    usage: dict[str, Any] = {}
    response_id: str | None = None
    response_model: str | None = None
    error: Failure | None = None
    stopped_after: int | None = None
    inside_calls: list[str] = []
    digest: str | None = None
    deps: str | None = None

    def read_reply(self) -> tuple[AssistantMessage, Usage]:
        dump = {"version": 1, "messages": [{**self.reply, "type": "assistant"}]}
        (message,) = load_messages(json.dumps(dump))
        assert isinstance(message, AssistantMessage)
        return message, msgspec.convert(self.usage, Usage)


class Contents(_Stored):
    models: dict[str, ModelFacts]
    exchanges: list[Exchange]


def read_file(path: Path) -> Contents:
    try:
        document = json.loads(path.read_bytes())
        version = document.get("cassette") if isinstance(document, dict) else None
        if not isinstance(version, int):
            problem = 'is some other file: it has no "cassette" version.'
            raise cassette_error(path, "cassette_unreadable", problem, "Choose another path.")
        if version > VERSION:
            problem = f"has format version {version}; this release reads {VERSION}."
            raise cassette_error(path, "newer_format", problem, "Upgrade agentloop.")
        contents = msgspec.convert(document, Contents)
        for exchange in contents.exchanges:
            exchange.read_reply()
    except OSError as error:
        problem = f"cannot be read: {error.strerror}."
        raise cassette_error(path, "cassette_unreadable", problem, "Check the path.") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        cause = error.message if isinstance(error, HistoryError) else error
        raise cassette_error(
            path,
            "cassette_unreadable",
            f"is damaged, perhaps cut short or left with a merge conflict ({cause}).",
            f"Restore it from version control. {RECORD_AGAIN}",
        ) from None
    return contents


def exchange_text(exchange: Exchange) -> str:
    return "    " + _laid_out(msgspec.to_builtins(exchange), "    ")


def write_file(path: Path, models: dict[str, ModelFacts], exchanges: list[str]) -> None:
    """Replace the file in one step, so that a crash leaves the old one or the new one."""
    facts, body = _laid_out(msgspec.to_builtins(models), "  "), ",\n".join(exchanges)
    head = f'{{\n  "cassette": {VERSION},\n  "models": {facts},\n'
    text = f'{head}  "exchanges": [\n{body}\n  ]\n}}\n'
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            # A lone surrogate becomes its escape, which JSON spells as Python does.
            draft.write_bytes(text.encode(errors="backslashreplace"))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        problem = f"cannot be written: {error.strerror}."
        remedy = "Choose a path that you can write to, on a disk with room."
        raise cassette_error(path, "cassette_unwritable", problem, remedy) from None


def _laid_out(value: Any, margin: str, name: str = "") -> str:
    """JSON in which whatever fits on a line stays on one. Deltas only repeat the reply."""
    line = json.dumps(value, ensure_ascii=False)
    fits = len(margin) + len(name) + len(line) <= _WIDTH
    if fits or name == "deltas" or not isinstance(value, dict | list):
        return line
    inner = margin + "  "
    if isinstance(value, list):
        items, ends = [_laid_out(item, inner) for item in value], "[]"
    else:
        items = [f"{_laid_out(k, '')}: {_laid_out(v, inner, k)}" for k, v in value.items()]
        ends = "{}"
    return f"{ends[0]}\n{inner}" + f",\n{inner}".join(items) + f"\n{margin}{ends[1]}"
