"""Who is asking, and the names in the store that only they can reach."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

import attrs

from .._turn.agent import Agent
from .._values import json
from .._values.checks import require
from .._values.messages import Content, FilePart, TextPart
from .errors import invalid_request

MAX_ID_LENGTH = 256


@attrs.frozen
class Caller:
    """Who is making a request, as `authenticate` returns it.

    Attributes:
        id: Owns the threads. Callers with the same id share them.
        deps: The `deps=` of this request's turn. Never stored.
        agent: Runs this caller's turns, recovered ones too, in place of the app's. Never stored,
            so it is a `ConfigError` with a Temporal client, whose workers have their own.
        metadata: A JSON object, stored in the turn's metadata beside `caller_id`, `thread_id` and
            the private `ag_ui`.
    """

    id: str = attrs.field()
    deps: Any = attrs.field(default=None, kw_only=True, repr=False, hash=False)
    agent: Agent[Any, Any] | None = attrs.field(default=None, kw_only=True, repr=False, hash=False)
    metadata: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True, hash=False)

    @id.validator
    def _check_id(self, _: object, value: object) -> None:
        wanted = "a string that is not empty, such as str(user.id)"
        require(isinstance(value, str) and value, "Caller.id", value, wanted)

    @agent.validator
    def _check_agent(self, _: object, value: object) -> None:
        require(value is None or isinstance(value, Agent), "Caller.agent", value, "an Agent")


ANONYMOUS = Caller("anonymous")


def check_id(field: str, value: str) -> str:
    if not (0 < len(value) <= MAX_ID_LENGTH and value.isprintable()):
        raise invalid_request(
            f"{field} is empty, too long or holds a control character.",
            f"Set {field} to between 1 and {MAX_ID_LENGTH} printable characters.",
        )
    return value


def digest_of(value: object, length: int = 32) -> str:
    """A short name for JSON data. Stores hold these, so the method must not change."""
    return hashlib.sha256(json.dumps(value)).hexdigest()[:length]


def _as_released(value: object) -> object:
    """Ids were first made when text had these fields alone, and in this order."""
    if isinstance(value, TextPart):
        return {"provider_data": value.provider_data, "text": value.text}
    return list(map(_as_released, value)) if isinstance(value, list | tuple) else value


def prefix_of(caller: Caller) -> str:
    """How the ids of this caller's conversations begin, and nobody else's."""
    # Quoting leaves no "/" or "#" in the owner, so no two threads share a name.
    owner = quote(caller.id, safe="@", errors="surrogatepass")
    if len(owner) >= MAX_ID_LENGTH:
        owner = "#" + hashlib.sha256(owner.encode()).hexdigest()
    return f"{owner}/"


@attrs.frozen
class Thread:
    """One caller's thread. Every id that goes to the store is made here."""

    caller: Caller
    id: str

    @property
    def conversation_id(self) -> str:
        return prefix_of(self.caller) + self.id

    def turn_id(self, *request: object) -> str:
        """The same for the same request, so that the store itself refuses a second copy."""
        return digest_of(_as_released([self.conversation_id, *request]))

    def message_turn_id(self, message_id: str, prompt: Sequence[Content]) -> str:
        """The turn that a new message starts. Stores hold these ids, so they must not change."""
        parts = [
            {"data": x.data, "media_type": x.media_type, "name": None}
            if isinstance(x, FilePart)
            else x
            for x in prompt
        ]
        return self.turn_id("message", message_id, parts)
