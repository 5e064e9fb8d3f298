"""Test agents with no provider: scripted and recorded models, and a loopback model server."""

from ._cancellation import check_cancellation
from ._cassette import Cassette
from ._cassette_file import CassetteError
from ._findings import (
    CancellationCause,
    CancellationCheckError,
    CancellationFinding,
    CancellationReport,
)
from ._script import (
    Call,
    Finish,
    ReplyFunction,
    ScriptedModel,
    ScriptedReply,
    ScriptExhaustedError,
    Wait,
    check_history,
)
from ._server import ModelServer, open_model_server

__all__ = [
    "Call",
    "CancellationCause",
    "CancellationCheckError",
    "CancellationFinding",
    "CancellationReport",
    "Cassette",
    "CassetteError",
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
