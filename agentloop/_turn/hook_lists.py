"""What `hooks=` takes."""

from collections.abc import Sequence
from typing import TypeAlias

from .._values.errors import ConfigError
from .guards import Guard
from .hooks import ModelHook, ToolHook, methods_of, takes_arguments

Hook: TypeAlias = ModelHook | ToolHook | Guard
"""What `hooks=` takes: a `Guard`, or an object with `around_model`, `around_tool` or both."""


def as_hooks(hooks: Sequence[Hook]) -> tuple[Hook, ...]:
    if not isinstance(hooks, Sequence):
        raise ConfigError("hooks= needs a list.", next_action="Pass hooks=[first, second].")
    for hook in hooks:
        if isinstance(hook, Guard):
            continue
        methods = [*methods_of([hook], "around_model"), *methods_of([hook], "around_tool")]
        if isinstance(hook, type) or not methods or not all(takes_arguments(m, 3) for m in methods):
            raise ConfigError(
                f"A {type(hook).__name__} is not a hook.",
                next_action="Pass in hooks= an instance with around_model or around_tool, "
                "each an `async def` of (self, ctx, request or call, call_next).",
            )
    return tuple(hooks)
