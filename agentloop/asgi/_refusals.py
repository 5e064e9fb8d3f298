"""What each kind of failure looks like to a client."""

from .._values.errors import AgentloopError
from .._values.log import logger
from ._http import Refusal


def thread_busy() -> Refusal:
    return Refusal(
        409,
        "thread_busy",
        "This thread already has a running or queued turn.",
        "Follow it at threads/{threadId}/events, or stop it, and then send this again.",
    )


def unknown_thread() -> Refusal:
    remedy = "Check threadId, or start the thread with POST /."
    return Refusal(404, "unknown_thread", "You have no such thread.", remedy)


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, AgentloopError):
        match code := error.code:
            case "conversation_busy" | "duplicate_turn_id":
                return thread_busy()
            case "scheduler_busy" | "scheduler_closed":
                problem = "is full" if code == "scheduler_busy" else "is shutting down"
                remedy = "Send this again after Retry-After seconds."
                return Refusal(503, code, f"The server {problem}.", remedy, {"retry-after": "2"})
            case "empty_prompt":
                return Refusal(
                    400, code, "There is nothing to answer.", "Send a message with text."
                )
            case "invalid_answer":
                remedy = "Correct the answer, or load the thread's messages to see what is open."
                return Refusal(400, code, error.message, remedy)
            case "journal_pruned" | "unknown_turn":
                remedy = "Load the thread's messages instead."
                return Refusal(410, code, "That turn's events are no longer kept.", remedy)
    logger.error("An AG-UI request failed", exc_info=error)
    remedy = "Try again later. The server's log has the cause."
    return Refusal(500, "internal_error", "The server could not handle the request.", remedy)
