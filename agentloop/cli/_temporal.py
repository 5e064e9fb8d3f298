"""From the flags and the environment to the arguments of `open_client` and `open_worker`."""

import argparse
import contextlib
import re
from collections.abc import Iterator
from typing import Any

from .._values.checks import needs_extra
from .._values.errors import AgentloopError, ConfigError
from ._extras import importing_for

_FLAGS = {
    r"(the tls and api_key in )?\bconnect_options=": "TEMPORAL_API_KEY and TEMPORAL_TLS*",
    r"\bnamespace\b=|(?<=Set )namespace": "--namespace",
    r"\btask_queue\b=?": "--task-queue",
    r"^Give one": "Give --temporal one",
}


@contextlib.contextmanager
def naming_temporal_flags() -> Iterator[None]:
    """The library's advice names keywords; a user of the command has flags and variables."""
    try:
        yield
    except AgentloopError as error:
        for keyword, flag in _FLAGS.items():
            error.next_action = re.sub(keyword, flag, error.next_action)
        raise


def temporal_options(options: argparse.Namespace) -> dict[str, Any]:
    """What the flags leave out comes from Temporal's own variables and profile."""
    with importing_for(options.command), needs_extra("temporal"):
        from temporalio.envconfig import ClientConfig
    try:
        found: dict[str, Any] = dict(ClientConfig.load_client_connect_config())
    except (RuntimeError, OSError, ValueError) as error:
        raise ConfigError(
            f"Temporal's settings cannot be read ({type(error).__name__}).",  # they hold keys
            next_action="Check the TEMPORAL_ variables, and the files that they name.",
        ) from None
    address, namespace = found.pop("target_host", None), found.pop("namespace", None)
    return {
        "address": options.temporal or address or "localhost:7233",
        "namespace": options.namespace or namespace or "default",
        "task_queue": options.task_queue or "agentloop",
        "connect_options": found,
    }
