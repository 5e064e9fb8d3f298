"""Checks of a caller's arguments and installed extras, which all word their errors alike."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

from .errors import ConfigError


def require(is_right: object, setting: str, value: object, wanted: str) -> None:
    """Raise a `ConfigError` unless `is_right`. `wanted` completes "Set `setting` to ...".

    Only a number's or a bool's value is shown, since text may be a key in the wrong place.
    """
    if not is_right:
        is_shown = value is None or isinstance(value, int | float)
        raise ConfigError(
            f"{setting}={value!r} cannot work."
            if is_shown
            else f"{setting}= cannot be this {type(value).__name__}.",
            details={"setting": setting},
            next_action=f"Set {setting} to {wanted}.",
        )


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def require_count(setting: str, value: object, *, minimum: int = 1) -> None:
    is_right = is_number(value) and isinstance(value, int) and value >= minimum
    require(is_right, setting, value, f"a whole number of at least {minimum}")


def require_seconds(setting: str, value: object, *, allow_zero: bool = False) -> None:
    is_right = is_number(value) and (value > 0 or (allow_zero and value == 0))
    least = "zero or more" if allow_zero else "above zero"
    require(is_right, setting, value, f"a number of seconds, {least}")


def takes_arguments(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # a builtin, whose signature is unknown
        pass
    return True


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap imports, so that a missing package names the extra to install."""
    try:
        yield
    except ImportError as error:
        # A plain ImportError comes from a version that lacks a name; the remedy is the same.
        raise type(error)(
            f"This needs agentloop's {extra!r} extra ({error}). "
            f"Install it with: pip install 'path/to/agentloop[{extra}]'",
            name=error.name,
        ) from error
