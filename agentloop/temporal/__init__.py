"""Turns on Temporal workers. Only ids cross Temporal; all else is in a store that both share."""

from .._values.checks import needs_extra

with needs_extra("temporal"):
    import temporalio  # noqa: F401

from ._client import Client, RemoteTurnHandle, open_client
from ._jobs import FromMetadata
from ._worker import Worker, open_worker

__all__ = ["Client", "FromMetadata", "RemoteTurnHandle", "Worker", "open_client", "open_worker"]
