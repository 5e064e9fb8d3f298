"""OpenTelemetry spans for turns, model calls and tools, under the GenAI conventions."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from ._http.values import split_url
from ._tools.context import ToolContext
from ._turn.family import current_parent
from ._turn.hooks import NextModel, NextTool, keeps_reply
from ._turn.state import ModelContext, active_agent
from ._values import json
from ._values.checks import needs_extra, require
from ._values.errors import AgentloopError
from ._values.messages import (
    AssistantMessage,
    FilePart,
    ImagePart,
    Message,
    ReasoningPart,
    TextPart,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from ._values.notices import is_notice
from ._values.results import TurnResult, describe_error
from ._values.usage import Usage
from ._wire.request import Request
from .models._fallback import candidates_of
from .models._http_model import HTTPModel, provider_of
from .models._protocol import Model

with needs_extra("otel"):
    from opentelemetry import context, trace

__all__ = ["Tracing"]

_MAX_LABEL, _MAX_TEXT, _MAX_ATTRIBUTE_BYTES = 128, 4096, 64 * 2**10
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "openai-chat": "openai",
    "vertex": "gcp.vertex_ai",
    "xai": "x_ai",
}
_FINISH_REASONS = {"tool_calls": "tool_call", "refusal": "content_filter"}


@attrs.define
class _Held:
    """A `chat` span that stays open, without its messages, until a guard has passed the prompt."""

    span: trace.Span
    history_length: int
    messages: dict[str, str]
    end_time: int | None = None


class Tracing:
    """A hook that makes a span for the turn, for each model attempt and for each tool call.

    Args:
        tracer_provider: The global one by default.
        content: Also record prompts, replies, arguments, results and error messages, cut to size.
        agent_name: Names the turn's span, in place of the name of the agent that begins it.
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        content: bool = False,
        agent_name: str | None = None,
    ) -> None:
        is_provider = isinstance(tracer_provider, trace.TracerProvider | None)
        require(is_provider, "tracer_provider", tracer_provider, "a TracerProvider")
        # "false", from a variable, must not turn it on.
        require(isinstance(content, bool), "content", content, "True or False")
        self._tracer = trace.get_tracer("agentloop", tracer_provider=tracer_provider)
        self._content = content
        self._agent_name = agent_name

    def __repr__(self) -> str:
        return f"Tracing(content={self._content}, agent_name={self._agent_name!r})"

    def _turn_started(self, ctx: ModelContext) -> Callable[[TurnResult[Any]], None]:
        name = self._agent_name or active_agent(ctx).name
        attributes = {
            **_model_attributes(candidates_of(ctx.model)[0]),
            "gen_ai.agent.name": name,
            "gen_ai.conversation.id": ctx.conversation_id,
            "agentloop.turn.id": ctx.turn_id,
        }
        span = self._start("invoke_agent", name, trace.SpanKind.INTERNAL, attributes)
        token = context.attach(trace.set_span_in_context(span))

        def end(result: TurnResult[Any]) -> None:
            self._end_held(ctx, is_last=True)
            span.set_attribute("agentloop.turn.status", result.status)
            if result.agent is not None:
                span.set_attribute("agentloop.turn.agent", result.agent)
            _record_stop(span, result.stop_reason)
            _record_usage(span, result.usage)
            if result.finish_reason:
                span.set_attribute("gen_ai.response.finish_reasons", [result.finish_reason])
            if result.status == "failed" and result.error is not None:
                self._record_error(span, result.error)
            context.detach(token)
            span.end()

        return end

    @keeps_reply
    async def around_model(
        self, ctx: ModelContext, request: Request, call_next: NextModel
    ) -> AssistantMessage:
        """Make a `chat` span."""
        attributes = {
            **_model_attributes(ctx.model),
            "gen_ai.agent.name": active_agent(ctx).name,
            "gen_ai.conversation.id": ctx.conversation_id,
            "gen_ai.request.stream": True,
            "gen_ai.output.type": None if request.output_schema is None else "json",
            "agentloop.step": ctx.step,
        }
        span = self._start("chat", ctx.model.name, trace.SpanKind.CLIENT, attributes)
        before = ctx.usage  # an outer hook may ask more than once in an attempt
        ctx.response_id = ctx.response_model = None
        records = self._content and span.is_recording()
        with self._recording(span, ctx, records) as record:
            if records:
                record("gen_ai.input.messages", _messages_json(request.messages))
                if request.instructions:
                    parts = [_part(TextPart(request.instructions))]
                    span.set_attribute("gen_ai.system_instructions", json.dumps(parts).decode())
            try:
                reply = await call_next(request)
            finally:
                _record_usage(span, ctx.usage, before)
                if ctx.response_id:
                    span.set_attribute("gen_ai.response.id", ctx.response_id)
                if ctx.response_model:
                    span.set_attribute("gen_ai.response.model", ctx.response_model)
            span.set_attribute("gen_ai.response.finish_reasons", [reply.finish_reason])
            # A guard sees the reply only after all hooks, and may yet refuse or replace it.
            if records and not active_agent(ctx).checks_replies:
                record("gen_ai.output.messages", _messages_json([reply], output=True))
            return reply

    async def around_tool(
        self, ctx: ToolContext, call: ToolCall, call_next: NextTool
    ) -> ToolResultMessage:
        """Make an `execute_tool` span."""
        name, link = call.name[:_MAX_LABEL], current_parent()
        attributes = {
            "gen_ai.agent.name": link.state.active.name if link and link.state else None,
            "gen_ai.conversation.id": ctx.conversation_id,
            "gen_ai.tool.name": name,
            "gen_ai.tool.call.id": call.id[:_MAX_LABEL],
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.arguments": _clip(call.arguments_json) if self._content else None,
        }
        span = self._start("execute_tool", name, trace.SpanKind.INTERNAL, attributes)
        with self._current(span, ctx):
            result = await call_next(call)
            text = _clip(result.text) if self._content else None
            if result.status == "error":
                span.set_attribute("error.type", "tool_error")
                span.set_status(trace.StatusCode.ERROR, text)
            elif text is not None:
                span.set_attribute("gen_ai.tool.call.result", text)
            return result

    def _start(
        self, operation: str, subject: str | None, kind: trace.SpanKind, attributes: dict[str, Any]
    ) -> trace.Span:
        known = {key: value for key, value in attributes.items() if value is not None}
        return self._tracer.start_span(
            f"{operation} {subject}" if subject else operation,
            kind=kind,
            attributes={"gen_ai.operation.name": operation, **known},
        )

    @contextlib.contextmanager
    def _recording(
        self, span: trace.Span, ctx: ModelContext, has_content: bool
    ) -> Iterator[Callable[[str, str], None]]:
        """As `_current`, and gives the way to record messages."""
        self._end_held(ctx, is_last=False)
        if not (has_content and any(guard.prompt for guard in active_agent(ctx).guards)):
            with self._current(span, ctx):
                yield span.set_attribute
            return
        held = _Held(span, len(ctx.messages), {})
        ctx.scratch.setdefault((self, "held"), []).append(held)
        try:
            with self._current(span, ctx, ends=False):
                yield held.messages.__setitem__
        finally:
            held.end_time = time.time_ns()

    def _end_held(self, ctx: ModelContext, *, is_last: bool) -> None:
        if not (spans := ctx.scratch.get((self, "held"))):
            return
        # A reply enters the history only once the prompts before it have passed.
        since = ctx.messages[spans[0].history_length :]
        has_passed = any(isinstance(message, AssistantMessage) for message in since)
        if has_passed or is_last:
            for held in ctx.scratch.pop((self, "held")):
                held.span.set_attributes(held.messages if has_passed else {})
                held.span.end(held.end_time)

    @contextlib.contextmanager
    def _current(
        self, span: trace.Span, ctx: ModelContext | ToolContext, *, ends: bool = True
    ) -> Iterator[None]:
        # OpenTelemetry's own handling would record an exception's text and traceback.
        with trace.use_span(
            span, end_on_exit=ends, record_exception=False, set_status_on_exception=False
        ):
            try:
                yield
            except Exception as error:
                self._record_error(span, error)
                raise
            except BaseException:
                link = current_parent()
                if link and link.delegation and link.delegation.pending:
                    span.set_attribute("agentloop.tool.paused", True)
                else:
                    _record_stop(span, ctx.stop_reason or "cancelled")
                raise

    def _record_error(self, span: trace.Span, error: Exception) -> None:
        is_ours = isinstance(error, AgentloopError)
        info = describe_error(error)
        span.set_attribute("error.type", info.code if is_ours else type(error).__qualname__)
        span.set_status(trace.StatusCode.ERROR, _clip(info.message) if self._content else None)


def _model_attributes(model: Model) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "gen_ai.request.model": model.name,
        "gen_ai.provider.name": "custom",
    }
    if isinstance(model, HTTPModel):
        provider = provider_of(model)
        attributes["gen_ai.provider.name"] = _PROVIDERS.get(provider, provider)
        attributes["gen_ai.request.max_tokens"] = model.max_tokens
        attributes["gen_ai.request.temperature"] = model.temperature
        with contextlib.suppress(ValueError):
            url = split_url(model.base_url or "")
            if url.hostname:
                attributes["server.port"] = url.port or (443 if url.scheme == "https" else 80)
                attributes["server.address"] = url.hostname
    return attributes


def _record_stop(span: trace.Span, reason: str | None) -> None:
    if reason is not None:
        span.set_attribute("agentloop.stop_reason", reason[:_MAX_LABEL])


def _record_usage(span: trace.Span, usage: Usage, before: Usage = Usage()) -> None:  # noqa: B008
    for name, field in (
        ("input_tokens", "input_tokens"),
        ("output_tokens", "output_tokens"),
        ("cache_read.input_tokens", "cache_read_tokens"),
        ("cache_creation.input_tokens", "cache_write_tokens"),
        ("reasoning.output_tokens", "reasoning_tokens"),
    ):
        if tokens := getattr(usage, field) - getattr(before, field):
            span.set_attribute(f"gen_ai.usage.{name}", tokens)


def _clip(text: str) -> str:
    if len(text) <= _MAX_TEXT:
        return text
    return f"{text[:_MAX_TEXT]}[... {len(text):,} characters in all]"


def _part(part: object) -> dict[str, Any]:
    match part:
        case TextPart(text=text):
            return {"type": "text", "content": _clip(text)}
        case ReasoningPart(text=text):
            return {"type": "reasoning", "content": _clip(text)}
        case ToolCall(id=call_id, name=name, arguments_json=text):
            arguments = part.arguments if len(text) <= _MAX_TEXT else _clip(text)
            return {"type": "tool_call", "id": call_id, "name": name, "arguments": arguments}
        case ToolResultMessage(call_id=call_id, text=text):
            return {"type": "tool_call_response", "id": call_id, "response": _clip(text)}
        case ImagePart() | FilePart():
            return {"type": "omitted", "mime_type": part.media_type, "size": len(part.data)}
    return {"type": "omitted"}


def _messages_json(messages: Sequence[Message], *, output: bool = False) -> str:
    """The newest messages that fit in an attribute, still as valid JSON."""
    entries: list[dict[str, Any]] = []
    left = _MAX_ATTRIBUTE_BYTES
    for message in reversed(messages):
        is_result = isinstance(message, ToolResultMessage)
        role = "tool" if is_result else "user" if isinstance(message, UserMessage) else "assistant"
        entry: dict[str, Any] = {"role": "system" if is_notice(message) else role, "parts": []}
        if output and isinstance(message, AssistantMessage):
            reason = message.finish_reason
            entry["finish_reason"] = _FINISH_REASONS.get(reason, reason)
        left -= len(json.dumps(entry)) + 2
        for part in map(_part, [message] if is_result else message.content):
            left -= len(json.dumps(part)) + 1
            if left < 0:
                break
            entry["parts"].append(part)
        if entry["parts"] or left >= 0:
            entries.append(entry)
        if left < 0:
            break
    return json.dumps(entries[::-1]).decode()
