"""Test agents with no provider: scripted models, in process or over loopback HTTP."""

from ._cancellation import check_cancellation
from ._findings import CancellationCheckError, CancellationFinding, CancellationReport, Cause
from ._history import check_history
from ._model import ScriptedModel
from ._script import Call, Finish, ReplyFunction, ScriptedReply, ScriptExhaustedError, Wait
from ._server import ModelServer, open_model_server

__all__ = [
    "Call",
    "CancellationCheckError",
    "CancellationFinding",
    "CancellationReport",
    "Cause",
    "Finish",
    "ModelServer",
    "ReplyFunction",
    "ScriptExhaustedError",
    "ScriptedModel",
    "ScriptedReply",
    "Wait",
    "check_cancellation",
    "check_history",
    "open_model_server",
]
