"""A task queue as a client sees it: one workflow for each turn."""

import hashlib

import attrs
import temporalio.client
from temporalio.common import WorkflowIDConflictPolicy

from .._hosts.to_asyncio import run_on_asyncio
from ._workflow import UNKNOWN_TURN, WORKFLOW, Order

# The server's default is 1,000, but Temporal's own settings for SQL databases lower it to this.
_MAX_ID_BYTES = 255


@attrs.frozen(kw_only=True)
class TaskQueue:
    name: str
    temporal: temporalio.client.Client
    heartbeat_timeout: float
    max_attempts: int

    async def add(self, turn_id: str) -> None:
        """Start the turn's workflow, unless it is running."""
        starting = self.temporal.start_workflow(
            WORKFLOW,
            Order(turn_id, self.heartbeat_timeout, self.max_attempts),
            id=self._workflow_id(turn_id),
            task_queue=self.name,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
        )
        await run_on_asyncio(starting)

    async def explain_wait(self, turn_id: str) -> str | None:
        """What keeps a queued turn from running; `None` if it only waits for room."""
        workflow = self.temporal.get_workflow_handle(self._workflow_id(turn_id))
        described = await run_on_asyncio(workflow.describe())
        # Even a full worker takes a workflow's first task, which is its second event.
        if described.history_length <= 2:
            return (
                f"No worker answers on task queue {self.name!r} of namespace "
                f"{self.temporal.namespace!r}. Start one, or give both sides the same task_queue=."
            )
        for activity in described.raw_description.pending_activities:
            cause = activity.last_failure.application_failure_info.type
            if cause == UNKNOWN_TURN:
                return "A worker's store does not have it. Give both sides the same store."
            if cause:
                return f"A worker failed on it with {cause}. See the workers' logs."
        return None

    def _workflow_id(self, turn_id: str) -> str:
        # A queue's name has no slash, so no two turns share an id.
        if len((plain := f"{self.name}/{turn_id}").encode()) <= _MAX_ID_BYTES:
            return plain
        return f"{self.name}:{hashlib.sha256(turn_id.encode()).hexdigest()}"
