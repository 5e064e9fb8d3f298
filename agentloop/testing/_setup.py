"""What all the trials of one check share."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from .._hosts.crossings import LoopName
from .._values.messages import Message, Prompt
from .._values.pausing import Answer
from .._values.results import TurnResult


@attrs.frozen(kw_only=True)
class Setup:
    make_agent: Callable[[], object]
    prompt: Prompt | None
    history: tuple[Message, ...]
    answers: Mapping[str, Answer] | None
    make_deps: Callable[[], object]
    invariant: Callable[[TurnResult[Any], Any], object] | None
    cleanup_timeout: float
    trial_timeout: float
    real_time: bool
    runs_on: LoopName
