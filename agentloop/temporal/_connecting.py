"""Reaching a Temporal server, with errors that say what to change."""

import contextlib
import inspect
from collections.abc import AsyncIterator, Mapping
from typing import Any

import temporalio.client
import trio
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.service import RPCError, RPCStatusCode

from .._hosts.to_asyncio import Link, run_on_asyncio, using_asyncio
from .._scheduler.requests import recorder_of
from .._values.checks import require
from .._values.errors import AgentloopError, ConfigError
from ..store._claims import require_id

RPC_SECONDS = 15
_MAX_QUEUE_BYTES = 128  # which leaves a workflow's id room for a digest


def unavailable(problem: str, remedy: str) -> AgentloopError:
    return AgentloopError(problem, code="temporal_unavailable", next_action=remedy)


def _check_options(options: Mapping[str, Any]) -> None:
    known = inspect.signature(temporalio.client.Client.connect).parameters.keys()
    if unknown := set(options) - (known - {"target_host", "namespace"}):
        raise ConfigError(
            f"connect_options= cannot set {min(unknown)!r}.",
            next_action="Use keywords of temporalio.client.Client.connect, such as tls or api_key.",
        )


async def _connect(
    address: str, namespace: str, options: Mapping[str, Any]
) -> temporalio.client.Client:
    try:
        client = await temporalio.client.Client.connect(address, namespace=namespace, **options)
    except (RuntimeError, ValueError) as error:
        raise unavailable(
            f"Could not connect to Temporal at {address}: {str(error)[:300]}",
            "Check that it is running there, as with `temporal server start-dev`, "
            "and the tls and api_key in connect_options=.",
        ) from None
    try:
        request = DescribeNamespaceRequest(namespace=namespace)
        await client.workflow_service.describe_namespace(request)
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:  # other refusals may be of this call alone
            raise ConfigError(
                f"Temporal at {address} has no namespace {namespace!r}.",
                next_action="Create it with `temporal operator namespace create`, "
                "or set namespace=.",
            ) from None
    return client


@contextlib.asynccontextmanager
async def open_connection(
    address: str, namespace: str, task_queue: str, store: object, options: Mapping[str, Any] | None
) -> AsyncIterator[tuple[Link, temporalio.client.Client]]:
    """Check what a client and a worker both take, and connect."""
    recorder_of(store)  # which refuses anything but a store
    require_id("namespace", namespace)
    require_id("task_queue", task_queue)
    fits_id = "/" not in task_queue and len(task_queue.encode()) <= _MAX_QUEUE_BYTES
    require(fits_id, "task_queue", task_queue, f"at most {_MAX_QUEUE_BYTES} bytes, with no slash")
    _check_options(options := options or {})
    is_address = isinstance(address, str) and address and not ("://" in address or "@" in address)
    require(is_address, "address", address, "a host and a port, such as localhost:7233")
    async with using_asyncio() as link:
        with trio.move_on_after(RPC_SECONDS) as waiting:
            client = await run_on_asyncio(_connect(address, namespace, options))
        if waiting.cancelled_caught:
            raise unavailable(
                f"Temporal at {address} did not answer in {RPC_SECONDS} s.",
                "Check the address, and that its port is the gRPC one, usually 7233.",
            )
        yield link, client
