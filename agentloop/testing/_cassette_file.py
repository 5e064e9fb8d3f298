"""A cassette's file: its JSON, and the tape that plays or fills it.

Its field names are a released format. Add to them; never rename or remove one.
"""

import bisect
import collections
import contextlib
import itertools
import json
import os
import threading
import weakref
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import msgspec

from .._values.errors import AgentloopError, HistoryError, ModelErrorKind
from .._values.messages import AssistantMessage, Message
from .._values.serial import load_messages
from .._values.usage import Usage
from ..models._prices import Price
from ..models._retry import Retry
from ._cassette_matching import compare_with_nearest, course_of, digest_of, has_calls, notices_in

VERSION = 1
RECORD_AGAIN = 'To record it again, delete the file or pass mode="record".'
_WIDTH = 100
_END = b"\n  ]\n}\n"
_SMALL_BYTES = 256 * 2**10  # replacing the whole file costs little up to here
_lock = threading.Lock()  # cassettes may be used from several threads
_latest = weakref.WeakValueDictionary[tuple[Path, bool], "Tape"]()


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


class Remarked(_Stored, tag="commentary"):
    text: str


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


class Hosted(_Stored, tag="hosted_tool_called"):
    name: str
    arguments: dict[str, Any]


Delta: TypeAlias = str | Remarked | Reasoned | Called | LeftOut | Hosted


class Failure(_Stored):
    """A `ModelError`, or without `kind` a `PayloadTooLargeError`."""

    message: str
    next_action: str
    details: dict[str, Any]
    kind: ModelErrorKind | None = None
    status: int | None = None
    retry_after: float | None = None
    retryable: bool = False


class Recording(_Stored):
    """One attempt: a request, and all that came back.

    Attributes:
        reply: The message, as `dump_messages` writes it; only its start if it failed or stopped.
        stopped_after: If the caller stopped it, the seconds that models had taken by then.
        inside_calls: For a sub-agent, the ids of the calls that it ran in.
        digest: Finds a request that had a key taken out of it.
        deps: A short digest of the turn's deps, which chooses among equal requests.
        heard_after: If the request has notices, the seconds that models had taken by then.
        options: Those of the model that shape a reply. `None` if they are not known.
        number: Names a request with a long history, for a later one's `follows`.
        follows: In the file, the request lacks its first messages, which are all of that one's.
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
    heard_after: int | None = None
    options: dict[str, Any] | None = None
    number: int | None = None
    follows: int | None = None

    @property
    def notices(self) -> collections.Counter[str]:
        return notices_in(self.request)

    def suits(self, heard: collections.Counter[str]) -> bool:
        """A reply with no calls would pass for the answer, so it must have heard them all."""
        return has_calls(self.reply) or heard <= self.notices

    def has_options(self, options: dict[str, Any] | None) -> bool:
        return options is None or self.options in (None, options)

    def read_reply(self) -> tuple[AssistantMessage, Usage]:
        dump = {"version": 1, "messages": [{**self.reply, "type": "assistant"}]}
        (message,) = load_messages(json.dumps(dump))
        assert isinstance(message, AssistantMessage)
        return message, msgspec.convert(self.usage, Usage)


class Contents(_Stored):
    models: dict[str, ModelFacts]
    exchanges: list[Recording]


class SavedHistory(NamedTuple):
    """A request's messages, so that the next request need only add to them.

    Attributes:
        keys: Those that were looked for. `begun` has how much of each the messages spell.
    """

    number: int | None = None
    messages: tuple[Message, ...] = ()
    plain: tuple[dict[str, Any], ...] = ()
    keys: frozenset[str] = frozenset()
    begun: dict[bool, dict[str, set[int]]] = {True: {}, False: {}}  # noqa: RUF012
    has_hidden: bool = False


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
        histories: dict[int | None, list[Any]] = {}
        for recording in contents.exchanges:
            recording.read_reply()
            messages = recording.request.get("messages", [])
            if recording.follows is not None:
                if recording.follows not in histories:
                    raise ValueError(f"exchange number {recording.follows} is missing")
                messages = recording.request["messages"] = [
                    *histories[recording.follows],
                    *messages,
                ]
            histories[recording.number] = messages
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


def _encoded(text: str) -> bytes:
    # A lone surrogate becomes its escape, which JSON spells as Python does.
    return text.encode(errors="backslashreplace")


def _write_file(path: Path, models: dict[str, ModelFacts], exchanges: list[bytes]) -> int:
    """Replace the file in one step, so that a crash leaves the old one or the new one."""
    facts = _laid_out(msgspec.to_builtins(models), "  ")
    head = f'{{\n  "cassette": {VERSION},\n  "models": {facts},\n  "exchanges": [\n'
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            size = draft.write_bytes(_encoded(head) + b",\n".join(exchanges) + _END)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        problem = f"cannot be written: {error.strerror}."
        remedy = "Choose a path that you can write to, on a disk with room."
        raise cassette_error(path, "cassette_unwritable", problem, remedy) from None
    return size


def _insert(path: Path, size: int, exchange: bytes, later: list[bytes]) -> bool:
    """Add to a file of this size in one write. False if it must be written afresh."""
    end = b"".join(b",\n" + each for each in later) + _END
    with contextlib.suppress(OSError), path.open("r+b", buffering=0) as file:
        if file.seek(0, os.SEEK_END) != size:
            return False
        start, new, is_whole = file.seek(size - len(end)), b",\n" + exchange + end, False
        try:
            is_whole = file.write(new) == len(new)
        finally:
            if not is_whole:  # as on a full disk
                file.truncate(size)
                file.seek(start)
                file.write(end)
        return is_whole
    return False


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


def tape_for(path: Path, contents: Contents | None) -> "Tape":
    """A tape that plays `contents`, or that records if there are none.

    Cassettes that are made before any of them is used belong to one test, and so share a tape.
    One that is made later starts from the beginning.
    """
    key = path, contents is None
    with _lock:
        tape = _latest.get(key)
        if tape is None or tape.is_used or tape.contents != contents:
            tape = _latest[key] = Tape(path, contents)
        return tape


class Tape:
    """What the cassettes on one file share: the replies so far, or which have been played.

    Attributes:
        seconds: How long the recorded models have taken, in all.
        credentials: Those that they have sent, which a later request may still quote.
        histories: The long ones that were saved last, by the `id` of their first message.
    """

    def __init__(self, path: Path, contents: Contents | None) -> None:
        self.path = path
        self.contents = contents
        self.is_used = False
        self.seconds = 0.0
        self.credentials: set[str] = set()
        self.histories: dict[int, SavedHistory] = {}
        self._models: dict[str, ModelFacts] = {}
        self._tickets = itertools.count()
        self._saved: list[tuple[int, bytes]] = []  # in order of ticket
        self._size = 0  # of the file, if it has all of those
        self._plays = collections.Counter[int]()
        self._places = collections.defaultdict[tuple[str, str], list[int]](list)
        for place, each in enumerate(contents.exchanges if contents else ()):
            for digest in filter(None, (digest_of(each.request), each.digest)):
                self._places[each.model, digest].append(place)
        self._courses = collections.defaultdict[tuple[str, str], list[int]](list)
        if contents and any(each.heard_after is not None for each in contents.exchanges):
            for place, each in enumerate(contents.exchanges):
                self._courses[each.model, course_of(each.request)].append(place)

    def next_ticket(self) -> int:
        """A request's rank in the file. Replay goes by who asks first, not by whose reply ends."""
        with _lock:
            return next(self._tickets)

    def save(self, ticket: int, recording: Recording, facts: ModelFacts) -> None:
        text = _encoded("    " + _laid_out(msgspec.to_builtins(recording), "    "))
        with _lock:
            if _latest.get((self.path, True)) is not self:
                raise cassette_error(
                    self.path,
                    "cassette_unwritable",
                    "was started afresh by another Cassette while this one was recording.",
                    "Make all of a file's cassettes before using any, or give each its own file.",
                )
            self.is_used = True
            size, self._size = self._size, 0
            place = bisect.bisect(self._saved, (ticket, text))
            later = [each for _, each in self._saved[place:]]
            self._saved.insert(place, (ticket, text))
            keeps_head = place and self._models.get(recording.model) == facts
            self._models[recording.model] = facts
            if keeps_head and size > _SMALL_BYTES and _insert(self.path, size, text, later):
                self._size = size + len(b",\n" + text)
            else:
                texts = [each for _, each in self._saved]
                self._size = _write_file(self.path, dict(sorted(self._models.items())), texts)

    def take(
        self,
        model: str,
        options: dict[str, Any] | None,
        request: dict[str, Any],
        inside_calls: list[str],
        deps: str | None,
        played: set[int],
    ) -> Recording | None:
        """The next reply to this request, if any, besides those that the caller has `played`.

        Failing that, the next to one that differs only in when its notices came. It may have
        some that `request` still lacks.
        """
        assert self.contents is not None
        exchanges = self.contents.exchanges
        places = [x for x in self._places_of(model, options, request) if x not in played]
        if not places and self._courses:
            heard = notices_in(request)
            alike = self._courses.get((model, course_of(request)), ())
            places = [place for place in alike if exchanges[place].suits(heard)]
            places = [place for place in places if exchanges[place].has_options(options)]

        def rank(place: int) -> tuple[bool, bool, int]:
            # Sub-agents that ask the same must each get their own reply, or their parent's next
            # request would hold their results in another order.
            each = exchanges[place]
            return each.inside_calls != inside_calls, each.deps != deps, self._plays[place]

        with _lock:
            self.is_used = True
            left = (place for place in places if place not in played)
            if (place := min(left, key=rank, default=None)) is None:
                return None
            played.add(place)
            self._plays[place] += 1
        return exchanges[place]

    def _places_of(
        self, model: str, options: dict[str, Any] | None, request: dict[str, Any]
    ) -> list[int]:
        assert self.contents is not None
        places = self._places.get((model, digest_of(request)), ())
        return [place for place in places if self.contents.exchanges[place].has_options(options)]

    def explain_miss(
        self, model: str, options: dict[str, Any] | None, request: dict[str, Any]
    ) -> CassetteError:
        assert self.contents is not None
        remedy = RECORD_AGAIN
        if places := self._places_of(model, options, request):
            times = "once" if len(places) == 1 else f"{len(places)} times"
            problem = f"has no reply left for this request: it was recorded {times}."
            remedy = f"Make a new Cassette for each test. {remedy}"
        elif own := [each for each in self.contents.exchanges if each.model == model]:
            recorded = (
                {**x.request, "options": options if x.has_options(options) else x.options}
                for x in own
            )
            differences = compare_with_nearest({**request, "options": options}, recorded)
            problem = f"has no reply to this request. The nearest differs in:\n{differences}"
        else:
            problem = f"has no replies of model {model!r}, only of {list(self.contents.models)}."
            remedy += " Make all of a file's cassettes before using any."
        return cassette_error(self.path, CassetteError.code, problem, remedy)
