"""What a model is asked."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Self, TypeVar

import attrs

from .._values import json
from .._values.errors import ConfigError
from .._values.limits import Limits
from .._values.messages import Message

_T = TypeVar("_T")
FORMATS_WITHOUT_SEARCH = ("openai-chat", "bedrock")


@attrs.frozen(kw_only=True)
class ToolSpec:
    """A tool as the model sees it.

    Attributes:
        name: What the model calls it by.
        description: What it does; may be empty.
        schema: The JSON Schema of its arguments.
    """

    name: str
    description: str
    schema: Mapping[str, Any] = attrs.field(hash=False)
    _derived: dict[Hashable, Any] = attrs.field(factory=dict, init=False, eq=False, repr=False)


@attrs.frozen
class WebSearch:
    """In `tools=`, turns on the provider's own web search.

    `OpenAIResponses`, `Anthropic` and `Gemini` have one. `OpenAIChat` and `Bedrock` refuse it.
    """

    @property
    def tools(self) -> tuple[()]:
        """Empty: it is a toolset with nothing for the turn to run."""
        return ()


def no_web_search(model: str) -> ConfigError:
    return ConfigError(
        f"Model {model!r} is called through an API that has no web search.",
        next_action="Use OpenAIResponses, Anthropic or Gemini, or remove WebSearch() from tools=.",
    )


def derived(tool: ToolSpec, work: Callable[..., _T], *arguments: Hashable) -> _T:
    """`work(tool, *arguments)`, done once for as long as the tool lives and not at every step."""
    known: dict[Hashable, _T] = tool._derived  # noqa: SLF001
    try:
        return known[work, arguments]
    except KeyError:
        return known.setdefault((work, arguments), work(tool, *arguments))


def encoded_tools(tools: Iterable[ToolSpec], describe: Callable[[ToolSpec], object]) -> list[Any]:
    """What `describe` gives for each tool, as JSON that is encoded only once."""
    return [derived(tool, _encoded, describe) for tool in tools]


def _encoded(tool: ToolSpec, describe: Callable[[ToolSpec], object]) -> object:
    return json.encoded(describe(tool))


def _messages(messages: Iterable[Message]) -> tuple[Message, ...]:
    return tuple(messages)


def _tools(tools: Iterable[ToolSpec]) -> tuple[ToolSpec, ...]:
    return tuple(tools)


@attrs.frozen(kw_only=True)
class Request:
    """All that one model call sends: the history, the instructions and the tools.

    Attributes:
        messages: The history to send. Every call in it has its result.
        instructions: The agent's instructions; may be empty.
        tools: The tools that the model may call.
        web_search: Whether the provider is to offer the model its own web search.
        output_schema: The JSON Schema, of an object, that the final reply's text should fit.
        tool_choice: `"auto"`, `"none"`, `"required"` or a tool's name. Overrides the model's.
        step: Which of its turn's model calls this is, from 1.
        limits: The turn's limits.
    """

    messages: tuple[Message, ...] = attrs.field(converter=_messages)
    instructions: str = ""
    tools: tuple[ToolSpec, ...] = attrs.field(default=(), converter=_tools)
    web_search: bool = False
    output_schema: Mapping[str, Any] | None = attrs.field(default=None, hash=False)
    tool_choice: str | None = None
    step: int = 1
    limits: Limits = attrs.field(default=Limits(), repr=False)

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        return attrs.evolve(self, **changes)


def instructions_with_schema(request: Request) -> str:
    """The instructions, asking in words for `output_schema`."""
    schema = json.dumps(request.output_schema).decode()
    wish = f"Give your final answer as JSON alone, fitting this JSON Schema:\n{schema}"
    return f"{request.instructions}\n\n{wish}".lstrip()


def several_replies(field: str) -> ConfigError:
    return ConfigError(
        "A turn can follow only one reply at a time.",
        next_action=f'Remove "{field}" from extra_body=, and run several turns instead.',
    )
