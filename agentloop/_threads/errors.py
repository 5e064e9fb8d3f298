"""Why a client's request was refused. Each protocol has its own way to send these."""

from .._values.errors import AgentloopError, GuardError
from .._values.log import logger
from .._values.results import ErrorInfo
from .records import Json


class Refusal(Exception):
    """Its words are written for the client. If it is of no subclass, the server is at fault."""

    def __init__(self, code: str, message: str, next_action: str) -> None:
        super().__init__(message)
        self.code, self.message, self.next_action = code, message, next_action


class Invalid(Refusal): ...


class Forbidden(Refusal): ...


class NotFound(Refusal): ...


class Conflict(Refusal): ...


class Gone(Refusal): ...


class TooLarge(Refusal): ...


class TooMany(Refusal): ...


class Unavailable(Refusal): ...


def invalid_request(problem: str, remedy: str) -> Invalid:
    return Invalid("invalid_request", problem, remedy)


def thread_busy() -> Conflict:
    problem = "This thread has a running or queued turn, or has just changed."
    remedy = "Load its messages, follow or stop any live turn, and then send this again."
    return Conflict("thread_busy", problem, remedy)


def stale_edit() -> Conflict:
    problem = "That message is no longer in the thread: an edit or a deletion has dropped it."
    return Conflict("stale_edit", problem, "Load the thread's messages, or send it under a new id.")


def edits_not_allowed() -> Forbidden:
    problem = "This server does not let a message be edited, or answered again."
    remedy = "Load the thread's messages and send a new one, or set create_app(allow_edits=True)."
    return Forbidden("edits_not_allowed", problem, remedy)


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
                return Unavailable(code, f"The server {problem}.", remedy)
            case "empty_prompt":
                return Invalid(code, "There is nothing to answer.", "Send a message with text.")
            case "invalid_answer":
                remedy = "Correct the answer, or load the thread's messages to see what is open."
                return Invalid(code, error.message, remedy)
            case "journal_pruned" | "unknown_turn":
                remedy = "Load the thread's messages instead."
                return Gone(code, "That turn's events are no longer kept.", remedy)
    logger.error("A client's request failed", exc_info=error)
    remedy = "Try again later. The server's log has the cause."
    return Refusal("internal_error", "The server could not handle the request.", remedy)


_FAILURES = {
    "model_rate_limit": "The model is busy. Try again shortly.",
    "model_context_overflow": "The conversation is too long for the model. Start a new thread.",
}


def failure_of(error: ErrorInfo | None) -> Json:
    """Only the code is passed on: the message may quote a provider, a URL or a path.

    A guard's message is the exception, as it is written for the end user.
    """
    if error and error.code == GuardError.code:
        return {"code": error.code, "message": error.message}
    code = error.code if error else "unexpected_error"
    message = _FAILURES.get(code, f"The turn failed ({code}). The server's log has the cause.")
    return {"code": code, "message": message}
