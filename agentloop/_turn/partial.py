"""A typed answer as far as the consumer has read it."""

import re
from typing import Any

from .._tools.output import OutputReader
from .._values.events import Event, Retrying, StepStarted, TextDelta

_FENCE = re.compile(r"^```(?:json)?[ \t]*\r?\n", re.MULTILINE | re.IGNORECASE)


class PartialOutput:
    def __init__(self, reader: OutputReader) -> None:
        self._is_wrapped = reader.is_wrapped
        self._utf8 = bytearray()

    def note(self, event: Event) -> Event:
        if isinstance(event, TextDelta):
            self._utf8 += event.text.encode()
        elif isinstance(event, StepStarted | Retrying):
            self._utf8.clear()
        return event

    def parse(self) -> Any:
        import jiter

        # JSON has no line that starts with a backtick, so such a line is a fence or half of one.
        text = _FENCE.split(self._utf8.decode(), maxsplit=1)[-1].partition("\n`")[0]
        try:
            value = jiter.from_json(
                text.encode(), partial_mode="trailing-strings", allow_inf_nan=False
            )
        except ValueError:
            return None
        if self._is_wrapped and isinstance(value, dict) and value.keys() <= {"value"}:
            return value.get("value")
        return value
