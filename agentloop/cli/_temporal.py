"""From the flags and the environment to the arguments of `open_client` and `open_worker`."""

import argparse
from typing import Any

from .._values.errors import ConfigError
from .._values.extras import needs_extra


def temporal_options(options: argparse.Namespace) -> dict[str, Any]:
    """What the flags leave out comes from Temporal's own variables and profile."""
    try:
        with needs_extra("temporal"):
            from temporalio.envconfig import ClientConfig
    except ImportError as error:
        raise ConfigError("Temporal's SDK cannot be imported.", next_action=str(error)) from None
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
