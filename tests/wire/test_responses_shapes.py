"""No shape of Responses event breaks the decoder, or the request that follows it."""

import copy

import pytest

from agentloop import UserMessage
from agentloop._wire.format import Settings
from agentloop._wire.history_cache import HistoryCache
from agentloop._wire.responses import encode
from agentloop.models import Request
from tests.wire.harness import read, sse
from tests.wire.test_properties import slots
from tests.wire.test_responses import CALL, SAID, SEARCH, THOUGHT, event

EVENTS = [
    event("output_item.added", item=CALL, output_index=0),
    event("function_call_arguments.delta", delta="{", item_id="fc_1", output_index=0),
    event("reasoning_summary_text.delta", delta="a", summary_index=0),
    event("output_item.done", item={**THOUGHT}, output_index=1),
    event("completed", response={"output": [SEARCH, SAID, {**CALL}], "usage": {"input_tokens": 1}}),
]


@pytest.mark.parametrize(
    "value",
    [None, True, 1.5, 10**400, "", "\ud83d", [[]], ["x"], {"a": 1}],
    ids=lambda value: ascii(value)[:9],
)
def test_every_value_may_be_any_other(value):
    """Each replacement gives a `ModelError`, or a reply that can be sent back."""
    for place in range(len(list(slots(EVENTS)))):
        events = copy.deepcopy(EVENTS)
        container, key = list(slots(events))[place]
        container[key] = value
        reply, error = read([sse(*events)], format="responses")
        if error is None:
            request = Request(messages=[UserMessage("go"), reply.to_message()])
            assert encode(request, Settings(model="m", vendor="openai"), HistoryCache()).startswith(
                b"{"
            )
        else:
            assert str(error).isprintable()
