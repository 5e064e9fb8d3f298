"""Closing that must happen even under cancellation."""

from typing import Protocol

from .._values.log import logger
from .waiting import shielded

# Closing a socket waits for no peer, so only a caller's own transport could take this long.
CLOSE_SECONDS = 1.0


class Closable(Protocol):
    async def aclose(self) -> None: ...


async def close_quietly(resource: Closable) -> None:
    """Close under a bounded shield. A failure is logged, so that it hides no other error."""

    async def close() -> None:
        try:
            await resource.aclose()
        except Exception as error:
            # Only the class: the text may hold a URL or a header.
            logger.warning("Closing a connection raised %s.", type(error).__name__)

    await shielded(close, CLOSE_SECONDS)
