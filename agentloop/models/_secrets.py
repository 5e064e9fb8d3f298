"""`Secrets`, for callers that hold a list."""

from collections.abc import Iterable
from typing import Any

from .._values.errors import AgentloopError
from .._values.secrets import Secrets


def scrub(error: AgentloopError, secrets: Iterable[str]) -> None:
    Secrets(secrets).scrub(error)


def hide(value: Any, secrets: Iterable[str]) -> Any:
    return Secrets(secrets).hide(value)
