"""Imports of packages that only an extra installs."""

from collections.abc import Iterator
from contextlib import contextmanager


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
