"""Every error that agentloop raises on purpose."""

import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

import attrs

if TYPE_CHECKING:
    from .results import TurnResult

ModelErrorKind = Literal[
    "auth",
    "rate_limit",
    "quota",
    "context_overflow",
    "not_found",
    "bad_request",
    "server",
    "network",
    "protocol",
]
"""Why a model failed, as in `ModelError.kind`."""

_FIELDS = ("code", "details", "next_action", "kind", "status", "retry_after", "retryable")


class AgentloopError(Exception):
    """The root of agentloop's errors. `str(error)` says what happened and what to do.

    Attributes:
        message: What happened.
        code: A stable string to branch on.
        details: Plain data about this occurrence.
        next_action: What to do, naming the exact setting or flag.
    """

    code: str = "error"
    _result: "weakref.ref[TurnResult[Any]] | None" = None
    _result_without_error: "TurnResult[Any] | None" = None

    def __init__(
        self,
        message: str,
        _fields: Mapping[str, Any] | None = None,
        *,
        code: str | None = None,
        details: Mapping[str, Any] | None = None,
        next_action: str = "",
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.code
        self.details = dict(details or {})
        self.next_action = next_action
        if isinstance(_fields, Mapping):
            vars(self).update({name: _fields[name] for name in _FIELDS if name in _fields})
            self.details = dict(self.details)

    @property
    def args(self) -> tuple[Any, ...]:
        """The message, then any other fields, so that `type(error)(*error.args)` is the same."""
        given = super().args
        is_ours = type(self).__init__ in (AgentloopError.__init__, ModelError.__init__)
        fields = {name: value for name, value in vars(self).items() if name in _FIELDS}
        is_bare = fields == {"code": type(self).code, "details": {}, "next_action": ""}
        return (*given, fields) if is_ours and len(given) == 1 and not is_bare else given

    @args.setter
    def args(self, args: tuple[Any, ...]) -> None:
        vars(BaseException)["args"].__set__(self, args)

    @property
    def result(self) -> "TurnResult[Any] | None":
        """The `TurnResult`, when a turn failed with this error."""
        result = self._result() if self._result else None
        if result is None and self._result_without_error is not None:
            result = self.result = attrs.evolve(self._result_without_error, error=self)
        return result

    @result.setter
    def result(self, result: "TurnResult[Any] | None") -> None:
        # The result refers to this error. Referring back would make a cycle, and keep the whole
        # turn until the cycle collector runs. So we keep a copy from which to make it again.
        self._result = weakref.ref(result) if result else None
        self._result_without_error = result and attrs.evolve(result, error=None)

    def __str__(self) -> str:
        return f"{self.message} {self.next_action}".strip()

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self), *super().args)
        vars(twin).update(vars(self), _result=None)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        # Exception's own way calls __init__, to which a subclass may have added required keywords.
        state = {**vars(self), "_result": None}
        if (result := self._result_without_error) is not None:
            lesser = attrs.evolve(result, output=None)
            state["_result_without_error"] = next(filter(_can_pickle, (result, lesser)), None)
        return type(self).__new__, (type(self), *super().args), state


def _can_pickle(value: object) -> bool:
    """An error must reach a task queue's caller, even if a user's object in its result cannot."""
    import pickle

    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True


class ConfigError(AgentloopError, ValueError):
    """An argument or setting cannot work, or a callback returned what it may not."""

    code = "invalid_config"


class ToolDefinitionError(ConfigError, TypeError):
    """A function cannot be made into a tool, or a type into a schema."""

    code = "invalid_tool"


class HistoryError(AgentloopError, ValueError):
    """A history is ill-formed, or dumped messages or events cannot be read."""

    code = "invalid_history"


class ToolError(AgentloopError):
    """A tool's own failure. Raise it to give the model an error result with this text."""

    code = "tool_error"


_MODEL_REMEDIES: dict[ModelErrorKind, str] = {
    "auth": "Check the model's api_key=, or the provider's key variable.",
    "rate_limit": "Try again later, or raise the model's retry=Retry(attempts=...).",
    "quota": "Add credit with the provider, or use another model.",
    "context_overflow": "Add the hook agentloop.hooks.TrimHistory, or send a shorter history=.",
    "not_found": "Check the model's name and base_url=.",
    "bad_request": "Change the setting or content that the provider names.",
    "server": "Try again later, or raise the model's retry=Retry(attempts=...).",
    "network": "Check that the server is up, and the model's base_url= and proxy variables.",
    "protocol": "Check that base_url= points to an API that speaks this model's wire format.",
}


class ModelError(AgentloopError):
    """A model call failed. Its `code` is `"model_"` followed by its `kind`.

    Attributes:
        kind: What went wrong, the same for every provider.
        status: The HTTP status, if the failure came with one.
        retry_after: Seconds that the provider asked us to wait, if it did.
        retryable: Whether the same request may succeed later. Follows from `kind` unless given.
    """

    def __init__(
        self,
        message: str,
        _fields: Mapping[str, Any] | None = None,
        *,
        kind: ModelErrorKind | None = None,
        status: int | None = None,
        retry_after: float | None = None,
        retryable: bool | None = None,
        details: Mapping[str, Any] | None = None,
        next_action: str = "",
    ) -> None:
        if kind is None and isinstance(_fields, Mapping):
            kind = _fields.get("kind")
        if kind is None:
            raise TypeError(f"ModelError needs kind=, one of {', '.join(_MODEL_REMEDIES)}.")
        if kind not in _MODEL_REMEDIES:
            raise ValueError(f"kind={kind!r} is not one of {', '.join(_MODEL_REMEDIES)}.")
        self.kind = kind
        self.status = status
        self.retry_after = retry_after
        self.retryable = (
            kind in ("rate_limit", "server", "network") if retryable is None else retryable
        )
        super().__init__(
            message,
            _fields,
            code=f"model_{kind}",
            details={**(details or {}), "kind": kind, "status": status, "retry_after": retry_after},
            next_action=next_action or _MODEL_REMEDIES[kind],
        )


def format_size(size: int) -> str:
    for unit, factor in (("MiB", 2**20), ("KiB", 2**10)):
        if size >= factor and size % factor == 0:
            return f"{size // factor} {unit}"
    return f"{size:,} bytes"


class PayloadTooLargeError(AgentloopError):
    """Something passed its cap in bytes. `details` has `max_bytes` and `observed_bytes`."""

    code = "payload_too_large"


def too_large(
    what: str, *, max_bytes: int, observed_bytes: int, next_action: str
) -> PayloadTooLargeError:
    """Say that `what`, such as "The reply", passed `max_bytes`."""
    return PayloadTooLargeError(
        f"{what} passed {format_size(max_bytes)}.",
        details={"max_bytes": max_bytes, "observed_bytes": observed_bytes},
        next_action=next_action,
    )


class UnreadableBodyError(AgentloopError):
    """An HTTP body cannot be decompressed or decoded.

    Its `code` is `"body_truncated"`, `"body_corrupt"`, `"unknown_encoding"` or `"invalid_json"`.
    """

    code = "body_corrupt"


class PaginationError(AgentloopError):
    """Paging passed a cap or went in a circle. `details` has the `pages` and `items` so far.

    Its `code` is `"max_pages_exceeded"`, `"max_items_exceeded"`, `"max_bytes_exceeded"` or
    `"repeated_cursor"`.
    """

    code = "pagination_failed"


class McpError(AgentloopError):
    """An MCP server failed to start and list its tools, or to give a resource or prompt.

    Its `code` is `"mcp_start_failed"` or `"mcp_start_timeout"`; or later `"mcp_call_failed"`,
    `"mcp_call_timeout"` or `"mcp_closed"`.
    """

    code = "mcp_start_failed"


class LimitExceededError(AgentloopError):
    """A turn reached one of its `Limits`. `details` has `setting` and `limit`."""

    code = "limit_exceeded"


def limit_exceeded(setting: str, limit: float) -> LimitExceededError:
    return LimitExceededError(
        f"The turn needs more than {setting}={limit:,} allows.",
        code=f"{setting}_exceeded",
        details={"setting": setting, "limit": limit},
        next_action=f"Raise Limits({setting}=...) or ask for less.",
    )


class OutputError(AgentloopError):
    """The model gave no answer of the agent's `output=` type. Also what `validate=` raises."""

    code = "invalid_output"


def invalid_output(problem: str, attempts: int) -> OutputError:
    """Say what was wrong with the last of `attempts` answers."""
    return OutputError(
        f"The model's answer is still invalid after {attempts} tries:\n{problem}\n",
        details={"attempts": attempts, "problem": problem},
        next_action="Raise Limits(max_output_retries=...), or make output= simpler.",
    )


def unfinished_output(finish_reason: str) -> OutputError:
    """Say that the answer was cut by `"length"`, or was a `"refusal"`."""
    if finish_reason == "length":
        return OutputError(
            "The model's answer was cut off by its output limit.",
            code="output_truncated",
            next_action="Raise the model's max_tokens=, or ask for less.",
        )
    return OutputError(
        "The model refused to answer.",
        code="output_refused",
        next_action="Read error.result.text for its reason, and change the prompt.",
    )


class GuardError(AgentloopError):
    """A guard refused a prompt or a reply, which fails the turn. The end user sees its message."""

    code = "guard_refused"


class SchedulerBusyError(AgentloopError):
    """The scheduler has no free slot, and its line of waiting turns is full.

    `details` has `max_turns` and `max_waiting`.
    """

    code = "scheduler_busy"


class SchedulerClosedError(AgentloopError):
    """The scheduler began to shut down before the turn had a slot. `details` has `reason`."""

    code = "scheduler_closed"


class ConversationBusyError(AgentloopError):
    """The conversation already has a running or queued turn, and may have only one.

    `details` has `conversation_id` and `turn_id`.
    """

    code = "conversation_busy"


def conversation_busy(conversation_id: str, turn_id: str | None) -> ConversationBusyError:
    return ConversationBusyError(
        f"Another turn has taken conversation {conversation_id!r}.",
        details={"conversation_id": conversation_id, "turn_id": turn_id},
        next_action="Wait for that turn to end, or stop it.",
    )


class StoreError(AgentloopError):
    """The store cannot be opened, read or written, or lacks what was asked for."""

    code = "store_failed"


def store_closed() -> StoreError:
    """Say that the store was used after its block."""
    return StoreError(
        "The store is closed.",
        code="store_closed",
        next_action="Open the scheduler inside the block of open_store.",
    )
