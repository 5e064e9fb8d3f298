import gc
import math
import weakref

import pytest
import trio

from agentloop import (
    Agent,
    AssistantMessage,
    ConfigError,
    HistoryError,
    ModelError,
    ReasoningPart,
    TextDelta,
    ToolCall,
    ToolResultMessage,
    Usage,
    UserMessage,
)
from agentloop.models import Request, Retry
from agentloop.models._protocol import Reply
from agentloop.testing import Call, Finish, ScriptedModel, ScriptExhaustedError, Wait, check_history

ASK = UserMessage("go")
CALLS = AssistantMessage([ToolCall("a", "f"), ToolCall("b", "f")])
A, B = ToolResultMessage("a", "f", "1"), ToolResultMessage("b", "f", "2")


async def add(a: int, b: int) -> int:
    return a + b


async def test_replies_are_used_in_order_and_requests_recorded():
    """The second request carries the result of the first reply's call."""
    model = ScriptedModel(Call("add", {"a": 2, "b": 3}), "Five.")
    assert (await Agent(model, tools=[add]).run("go")).text == "Five."
    assert [request.messages[-1].text for request in model.requests] == ["go", "5"]


async def test_wait_pauses_mid_stream(autojump_clock):
    """Each string is one delta, sent before the pause that follows it."""
    async with Agent(ScriptedModel(["a", Wait(60), "b"])).open_turn("go") as turn:
        seen = [(e.text, trio.current_time()) async for e in turn if isinstance(e, TextDelta)]
    assert seen == [("a", 0), ("b", 60)]


async def test_a_cut_attempt_is_counted(autojump_clock):
    """The estimate covers what was written before a stop."""
    with trio.move_on_after(1):
        async with Agent(ScriptedModel(["12345678", Wait(math.inf)])).open_turn("go") as turn:
            await turn.wait()
    assert (turn.result.usage.input_tokens, turn.result.usage.output_tokens) == (1, 2)


async def test_reasoning_usage_and_finish():
    """Each reaches the result as scripted."""
    thought = ReasoningPart("hm", signature="sig")
    model = ScriptedModel([Usage(input_tokens=70), thought, "a", Finish("length")])
    result = await Agent(model).run("go")
    assert result.messages[-1].content[0] == thought
    assert (result.finish_reason, result.usage.total_tokens) == ("length", 70)


class Picky(Exception):
    def __init__(self, *, why):
        super().__init__(why)
        self.why = why


@pytest.mark.parametrize("error", [ModelError("no", kind="auth"), Picky(why="x"), OSError(2, "x")])
async def test_an_error_is_raised_as_a_copy(error):
    """The script's own instance gains neither a traceback nor a result."""
    with pytest.raises(type(error)) as caught:
        await Agent(ScriptedModel(error)).run("go")
    assert str(caught.value) == str(error)
    assert (error.__traceback__, getattr(error, "result", None)) == (None, None)


async def test_retry_takes_the_next_reply(autojump_clock):
    """Each attempt is a request."""
    model = ScriptedModel(ModelError("busy", kind="server"), "ok", retry=Retry(attempts=2))
    assert (await Agent(model).run("go")).text == "ok"


async def test_a_function_serves_concurrent_turns(autojump_clock):
    """Each turn gets its own answer at once, and `record=False` keeps nothing."""

    async def echo(request):
        await trio.sleep(1)
        return request.messages[-1].text

    model, answers = ScriptedModel(echo, record=False), {}

    async def ask(prompt):
        answers[prompt] = (await Agent(model).run(prompt)).text

    async with trio.open_nursery() as nursery:
        for prompt in "xyz":
            nursery.start_soon(ask, prompt)
    assert answers == {"x": "x", "y": "y", "z": "z"}
    assert (trio.current_time(), model.requests) == (1, [])


async def test_a_recorded_request_keeps_nothing_of_its_turn():
    """The turn's cache of encoded messages ends with it, though the model lives on."""
    caches = []

    class Spy:
        name = "spy"

        async def respond(self, request, reply):
            caches.append(weakref.ref(reply.history_cache))
            await model.respond(request, reply)

    model = ScriptedModel("ok")
    await Agent(Spy()).run("go")
    await trio.lowlevel.checkpoint()
    gc.collect()
    assert (len(model.requests), caches[0]()) == (1, None)


async def test_running_out_of_replies():
    """The error says how many there were and what to do."""
    with pytest.raises(ScriptExhaustedError, match=r"ran out of replies: it has 1.*Add a reply"):
        await Agent(ScriptedModel(Call("add", {"a": 1, "b": 1})), tools=[add]).run("go")


async def test_an_ill_formed_history_is_refused():
    """As a provider would, with a 400."""
    with pytest.raises(ModelError, match="has no result") as caught:
        await ScriptedModel("a").respond(Request(messages=[ASK, CALLS]), Reply())
    assert (caught.value.kind, caught.value.status) == ("bad_request", 400)


@pytest.mark.parametrize(
    "build",
    [
        lambda: ScriptedModel(3),
        lambda: ScriptedModel(ValueError),
        lambda: ScriptedModel("a", print),
        lambda: Call(add),
        lambda: Call("f", [1]),
        lambda: Call("f", {"a": object()}),
        lambda: Wait(-1),
        lambda: Wait(math.nan),
        lambda: Finish("tired"),
    ],
)
def test_a_bad_script_fails_when_it_is_built(build):
    """Not later, inside a turn."""
    with pytest.raises(ConfigError) as caught:
        build()
    assert caught.value.next_action


@pytest.mark.parametrize(
    ("history", "flaw"),
    [
        ([ASK, CALLS, A], "message 1: call 'b' to 'f' has no result"),
        ([ASK, CALLS, A, ASK, B], "message 3: call 'b' to 'f' has no result"),
        ([ASK, CALLS, B, A], "message 3: the result for 'a' is out of call order"),
        ([ASK, CALLS, A, B, B], "message 4: the result for 'b' answers no open call"),
        ([ASK, A], "message 1: the result for 'a' answers no open call"),
        ([AssistantMessage([ToolCall("a", "f")] * 2), A, A], "message 0: two calls have the id"),
        ([{"role": "user"}], "message 0: a dict is not a message"),
    ],
)
def test_check_history_names_the_message_and_flaw(history, flaw):
    """A well-formed prefix of the same messages passes."""
    check_history([ASK, CALLS, A, B, CALLS, A, B])
    with pytest.raises(HistoryError, match=flaw):
        check_history(history)
