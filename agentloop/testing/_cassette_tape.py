"""What the cassettes on one file share: the replies so far, or which have been played."""

import collections
import itertools
import threading
import weakref
from pathlib import Path
from typing import Any

from ._cassette_file import (
    RECORD_AGAIN,
    CassetteError,
    Contents,
    Exchange,
    ModelFacts,
    cassette_error,
    exchange_text,
    write_file,
)
from ._cassette_requests import compare_with_nearest, digest_of

_lock = threading.Lock()  # cassettes may be used from several threads
_latest = weakref.WeakValueDictionary[tuple[Path, bool], "Tape"]()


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
    """
    Attributes:
        seconds: How long the recorded models have taken, in all.
        credentials: Those that they have sent, which a later request may still quote.
    """

    def __init__(self, path: Path, contents: Contents | None) -> None:
        self.path = path
        self.contents = contents
        self.is_used = False
        self.seconds = 0.0
        self.credentials: set[str] = set()
        self._models: dict[str, ModelFacts] = {}
        self._tickets = itertools.count()
        self._saved: dict[int, str] = {}
        self._plays = collections.Counter[int]()
        self._places = collections.defaultdict[tuple[str, str], list[int]](list)
        for place, each in enumerate(contents.exchanges if contents else ()):
            for digest in filter(None, (digest_of(each.request), each.digest)):
                self._places[each.model, digest].append(place)

    def next_ticket(self) -> int:
        """A request's rank in the file. Replay goes by who asks first, not by whose reply ends."""
        with _lock:
            return next(self._tickets)

    def save(self, ticket: int, exchange: Exchange, facts: ModelFacts) -> None:
        text = exchange_text(exchange)
        with _lock:
            if _latest.get((self.path, True)) is not self:
                raise cassette_error(
                    self.path,
                    "cassette_unwritable",
                    "was started afresh by another Cassette while this one was recording.",
                    "Make all of a file's cassettes before using any, or give each its own file.",
                )
            self.is_used = True
            self._models[exchange.model] = facts
            self._saved[ticket] = text
            texts = [self._saved[each] for each in sorted(self._saved)]
            write_file(self.path, dict(sorted(self._models.items())), texts)

    def take(
        self,
        model: str,
        request: dict[str, Any],
        inside_calls: list[str],
        deps: str | None,
        played: set[int],
    ) -> Exchange | None:
        """The next reply to this request, if any, besides those that the caller has `played`."""
        assert self.contents is not None
        exchanges = self.contents.exchanges
        places = self._places.get((model, digest_of(request)), ())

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

    def explain_miss(self, model: str, request: dict[str, Any]) -> CassetteError:
        assert self.contents is not None
        remedy = RECORD_AGAIN
        if places := self._places.get((model, digest_of(request))):
            times = "once" if len(places) == 1 else f"{len(places)} times"
            problem = f"has no reply left for this request: it was recorded {times}."
            remedy = f"Make a new Cassette for each test. {remedy}"
        elif own := [each.request for each in self.contents.exchanges if each.model == model]:
            differences = compare_with_nearest(request, own)
            problem = f"has no reply to this request. The nearest differs in:\n{differences}"
        else:
            problem = f"has no replies of model {model!r}, only of {list(self.contents.models)}."
            remedy += " Make all of a file's cassettes before using any."
        return cassette_error(self.path, CassetteError.code, problem, remedy)
