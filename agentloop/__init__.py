"""An LLM agent loop on Trio's structured concurrency."""

from ._scheduler.handle import TurnHandle
from ._scheduler.scheduler import Scheduler, SchedulerStatistics, open_scheduler
from ._tools.context import ToolContext
from ._tools.definition import Tool, tool
from ._turn.agent import Agent
from ._turn.turn import Turn, TurnStatistics
from ._values.errors import (
    AgentloopError,
    ConfigError,
    HistoryError,
    LimitExceededError,
    ModelError,
    PaginationError,
    PayloadTooLargeError,
    SchedulerBusyError,
    SchedulerClosedError,
    ToolDefinitionError,
    ToolError,
    UnreadableBodyError,
)
from ._values.events import (
    CustomEvent,
    Event,
    ReasoningDelta,
    Retrying,
    StepFinished,
    StepStarted,
    TextDelta,
    ToolCallDelta,
    ToolFinished,
    ToolStarted,
    TurnFinished,
    TurnStarted,
)
from ._values.limits import Limits
from ._values.messages import (
    AssistantMessage,
    FilePart,
    ImagePart,
    Message,
    Prompt,
    ProviderPart,
    ReasoningPart,
    TextPart,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from ._values.results import ErrorInfo, TurnResult
from ._values.serial import dump_event, dump_messages, load_event, load_messages
from ._values.usage import Usage

__all__ = [
    "Agent",
    "AgentloopError",
    "AssistantMessage",
    "ConfigError",
    "CustomEvent",
    "ErrorInfo",
    "Event",
    "FilePart",
    "HistoryError",
    "ImagePart",
    "LimitExceededError",
    "Limits",
    "Message",
    "ModelError",
    "PaginationError",
    "PayloadTooLargeError",
    "Prompt",
    "ProviderPart",
    "ReasoningDelta",
    "ReasoningPart",
    "Retrying",
    "Scheduler",
    "SchedulerBusyError",
    "SchedulerClosedError",
    "SchedulerStatistics",
    "StepFinished",
    "StepStarted",
    "TextDelta",
    "TextPart",
    "Tool",
    "ToolCall",
    "ToolCallDelta",
    "ToolContext",
    "ToolDefinitionError",
    "ToolError",
    "ToolFinished",
    "ToolResultMessage",
    "ToolStarted",
    "Turn",
    "TurnFinished",
    "TurnHandle",
    "TurnResult",
    "TurnStarted",
    "TurnStatistics",
    "UnreadableBodyError",
    "Usage",
    "UserMessage",
    "dump_event",
    "dump_messages",
    "load_event",
    "load_messages",
    "open_scheduler",
    "tool",
]
