"""Errors cross processes whole: pickled, or rebuilt from their `args` as task queues do."""

import copy
import json
import pickle
import threading

import attrs
import pytest

import agentloop
import agentloop.testing
from agentloop import Agent, AgentloopError, ModelError, ToolError
from agentloop.testing import ScriptedModel

CLASSES = {
    each
    for module in (agentloop, agentloop.testing)
    for each in (getattr(module, name) for name in module.__all__)
    if isinstance(each, type) and issubclass(each, AgentloopError)
}
WAYS = {
    "args": lambda error: type(error)(*error.args),
    "json": lambda error: type(error)(*json.loads(json.dumps(error.args))),
    "pickle": lambda error: pickle.loads(pickle.dumps(error)),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("way", WAYS)
def test_every_error_keeps_its_fields(way):
    for cls in CLASSES:
        own = {"code": "special"}
        if cls is ModelError:
            own = {"kind": "rate_limit", "status": 429, "retry_after": 2.0, "retryable": False}
        error = cls("It broke.", details={"n": 1}, next_action="Mend it.", **own)
        error.details["later"] = True
        twin = WAYS[way](error)
        assert (type(twin), str(twin), twin.args) == (cls, str(error), error.args)
        assert vars(error).items() <= vars(twin).items()


@pytest.mark.parametrize("way", WAYS)
def test_a_subclass_gets_only_the_arguments_that_it_takes(way):
    assert WAYS[way](NoRowError("Gone.")).code == "no_row"


class NoRowError(ToolError):
    def __init__(self, message):
        super().__init__(message, code="no_row")


@pytest.mark.parametrize("way", ["pickle", "copy", "deepcopy"])
async def test_the_result_goes_along_even_if_its_output_cannot(way):
    with pytest.raises(ModelError) as caught:
        await Agent(ScriptedModel(["Half", ModelError("Cut.", kind="network")])).run("Go.")
    error = caught.value
    error.result = attrs.evolve(error.result, output=threading.Lock())
    twin = WAYS[way](error)
    assert twin.result.messages == error.result.messages
    assert twin.result.error is twin
