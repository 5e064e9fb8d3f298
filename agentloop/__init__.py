"""An LLM agent loop on Trio's structured concurrency."""

from typing import TYPE_CHECKING

from ._hosts.crossings import LoopName
from ._hosts.shared_loop import AsyncioLoop, open_asyncio
from ._scheduler.scheduler import (
    Scheduler,
    SchedulerStatistics,
    TurnHandle,
    TurnInfo,
    open_scheduler,
)
from ._tools.context import ToolContext
from ._tools.definition import client_tool, tool
from ._tools.tools import ApprovalRule, Tool
from ._tools.toolsets import Toolset
from ._turn.agent import Agent
from ._turn.hooks import Hook, ModelHook, NextModel, NextTool, NextTurn, ToolHook, TurnHook
from ._turn.state import ModelContext
from ._turn.turn import SyncTurn, Turn, TurnStatistics
from ._turn.waits import WaitingFor
from ._values.errors import (
    AgentloopError,
    ConfigError,
    ConversationBusyError,
    GuardError,
    HistoryError,
    LimitExceededError,
    McpError,
    ModelError,
    ModelErrorKind,
    OutputError,
    PaginationError,
    PayloadTooLargeError,
    SchedulerBusyError,
    SchedulerClosedError,
    StoreError,
    ToolDefinitionError,
    ToolError,
    UnreadableBodyError,
)
from ._values.events import (
    Compacted,
    CustomEvent,
    Event,
    HandedOff,
    HostedToolCalled,
    MediaLeftOut,
    ReasoningDelta,
    Retrying,
    Steered,
    StepFinished,
    StepStarted,
    SubagentEvent,
    TextDelta,
    ToolBackgrounded,
    ToolCallDelta,
    ToolFinished,
    ToolStarted,
    TurnFinished,
    TurnStarted,
)
from ._values.limits import Limits
from ._values.messages import (
    AssistantMessage,
    Citation,
    Content,
    FilePart,
    FinishReason,
    ImagePart,
    Message,
    Prompt,
    ProviderData,
    ProviderPart,
    ReasoningPart,
    ReplyPart,
    ResultStatus,
    TextPart,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    UserSource,
)
from ._values.pausing import Answer, Approve, Deny, PendingCall, PendingKind, Provide
from ._values.results import ErrorInfo, TurnResult, TurnStatus
from ._values.serial import dump_event, dump_messages, load_event, load_messages
from ._values.usage import Usage

if TYPE_CHECKING:
    from ._wire.importing import import_messages
else:

    def __getattr__(name: str) -> object:
        if name != "import_messages":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._wire.importing import import_messages

        return import_messages

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Agent",
    "AgentloopError",
    "Answer",
    "ApprovalRule",
    "Approve",
    "AssistantMessage",
    "AsyncioLoop",
    "Citation",
    "Compacted",
    "ConfigError",
    "Content",
    "ConversationBusyError",
    "CustomEvent",
    "Deny",
    "ErrorInfo",
    "Event",
    "FilePart",
    "FinishReason",
    "GuardError",
    "HandedOff",
    "HistoryError",
    "Hook",
    "HostedToolCalled",
    "ImagePart",
    "LimitExceededError",
    "Limits",
    "LoopName",
    "McpError",
    "MediaLeftOut",
    "Message",
    "ModelContext",
    "ModelError",
    "ModelErrorKind",
    "ModelHook",
    "NextModel",
    "NextTool",
    "NextTurn",
    "OutputError",
    "PaginationError",
    "PayloadTooLargeError",
    "PendingCall",
    "PendingKind",
    "Prompt",
    "Provide",
    "ProviderData",
    "ProviderPart",
    "ReasoningDelta",
    "ReasoningPart",
    "ReplyPart",
    "ResultStatus",
    "Retrying",
    "Scheduler",
    "SchedulerBusyError",
    "SchedulerClosedError",
    "SchedulerStatistics",
    "Steered",
    "StepFinished",
    "StepStarted",
    "StoreError",
    "SubagentEvent",
    "SyncTurn",
    "TextDelta",
    "TextPart",
    "Tool",
    "ToolBackgrounded",
    "ToolCall",
    "ToolCallDelta",
    "ToolContext",
    "ToolDefinitionError",
    "ToolError",
    "ToolFinished",
    "ToolHook",
    "ToolResultMessage",
    "ToolStarted",
    "Toolset",
    "Turn",
    "TurnFinished",
    "TurnHandle",
    "TurnHook",
    "TurnInfo",
    "TurnResult",
    "TurnStarted",
    "TurnStatistics",
    "TurnStatus",
    "UnreadableBodyError",
    "Usage",
    "UserMessage",
    "UserSource",
    "WaitingFor",
    "client_tool",
    "dump_event",
    "dump_messages",
    "import_messages",
    "load_event",
    "load_messages",
    "open_asyncio",
    "open_scheduler",
    "tool",
]
