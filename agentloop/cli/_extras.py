"""A missing extra, as a command's error."""

import contextlib
from collections.abc import Iterator

from .._values.errors import ConfigError


@contextlib.contextmanager
def importing_for(feature: str) -> Iterator[None]:
    """Wrap imports whose `ImportError` names the extra to install."""
    try:
        yield
    except ImportError as error:
        raise ConfigError(f"{feature} lacks a package.", next_action=str(error)) from None
