"""The caps on one turn."""

from typing import Any

import attrs

from .checks import is_number, require, require_count
from .errors import PayloadTooLargeError, too_large


def _at_least(minimum: int) -> Any:
    def validate(_: object, field: "attrs.Attribute[int]", value: object) -> None:
        require_count(field.name, value, minimum=minimum)

    return validate


def _require_dollars(_: object, __: object, value: Any) -> None:
    is_right = value is None or (is_number(value) and value > 0)
    require(is_right, "max_cost", value, "US dollars, above zero")


@attrs.frozen(kw_only=True)
class Limits:
    """The caps on one turn.

    Attributes:
        max_steps: Model calls. The last one still runs its tools.
        max_tool_calls: Tool calls. A batch that would pass it runs none.
        max_total_tokens: Input plus output tokens, checked before each model call.
        max_cost: US dollars, checked before each model call. Every model then needs a price.
        max_depth: Levels of sub-agents. They count toward this and the three limits above.
        max_output_retries: Times that an invalid typed answer goes back to the model.
        max_tool_workers: Calls that run at once. The rest wait, in order.
        max_background_calls: Calls in the background at once. Past it, a call stays in its step.
        event_buffer: Events that may wait for the consumer. Past it, senders wait.
        max_event_bytes: One custom event, as JSON. Past it, `emit` raises.
        max_response_bytes: Any one event or JSON body, and all that is kept from one stream.
        max_tool_result_bytes: The text of one result. Past it, the middle is left out.
        max_tool_binary_bytes: The images and files of one result, which are never cut.
        max_request_bytes: One encoded request.
    """

    max_steps: int = attrs.field(default=64, validator=_at_least(1))
    max_tool_calls: int = attrs.field(default=1000, validator=_at_least(0))
    max_total_tokens: int | None = attrs.field(
        default=None, validator=attrs.validators.optional(_at_least(1))
    )
    max_cost: float | None = attrs.field(default=None, validator=_require_dollars)
    max_depth: int = attrs.field(default=4, validator=_at_least(0))
    max_output_retries: int = attrs.field(default=2, validator=_at_least(0))
    max_tool_workers: int = attrs.field(default=16, validator=_at_least(1))
    max_background_calls: int = attrs.field(default=16, validator=_at_least(0))
    event_buffer: int = attrs.field(default=64, validator=_at_least(1))
    max_event_bytes: int = attrs.field(default=2**20, validator=_at_least(1))
    max_response_bytes: int = attrs.field(default=16 * 2**20, validator=_at_least(1))
    max_tool_result_bytes: int = attrs.field(default=256 * 2**10, validator=_at_least(1))
    max_tool_binary_bytes: int = attrs.field(default=16 * 2**20, validator=_at_least(1))
    max_request_bytes: int = attrs.field(default=64 * 2**20, validator=_at_least(1))


def reply_too_large(max_bytes: int, observed_bytes: int) -> PayloadTooLargeError:
    return too_large(
        "The reply",
        max_bytes=max_bytes,
        observed_bytes=observed_bytes,
        next_action="Raise Limits(max_response_bytes=...) or ask for less.",
    )
