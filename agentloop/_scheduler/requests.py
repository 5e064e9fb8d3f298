"""From the arguments of `open_turn` or `start_turn` to a turn that is ready to be seated."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs

from .._turn.agent import Agent, TurnOptions
from .._turn.driver import Driver
from .._turn.family import current_parent
from .._values.errors import ConfigError
from .._values.messages import Message, Prompt
from .._values.pausing import Answer

if TYPE_CHECKING:
    from ..store import Store
    from ..store._claims import NewTurn
    from ..store._resuming import InterruptedTurn

Claim: TypeAlias = "NewTurn | InterruptedTurn"


class ScheduledOptions(TurnOptions, total=False):
    conversation_id: str | None
    metadata: Mapping[str, Any] | None


def require_agent(agent: object) -> None:
    if not isinstance(agent, Agent):
        raise ConfigError(
            f"The first argument is a {type(agent).__name__}, not an Agent.",
            next_action="Pass the agent first, then the prompt.",
        )


def require_turn_id(turn_id: object) -> None:
    if not isinstance(turn_id, str):
        raise ConfigError(
            f"turn_id is a {type(turn_id).__name__}, not a str.", next_action="Pass its .id."
        )


def check_store(store: object) -> None:
    if not hasattr(store, "_recorder"):
        raise ConfigError(
            f"store= cannot be a {type(store).__name__}.",
            next_action="Pass what `async with open_store(url)` gives.",
        )


def require_store(store: "Store | None", what: str) -> "Store":
    if store is None:
        raise ConfigError(
            f"{what} needs a store.", next_action="Use open_scheduler(store=...), with open_store."
        )
    return store


@attrs.frozen(eq=False, repr=False)
class TurnRequest:
    agent: Agent[Any, Any]
    prompt: Prompt | None
    history: Iterable[Message]
    deps: Any
    answers: Mapping[str, Answer] | None
    turn_id: str | None
    conversation_id: str | None
    metadata: Mapping[str, Any] | None

    async def prepare(
        self, store: "Store | None", *, is_independent: bool
    ) -> "tuple[Driver, NewTurn | None]":
        """Build the turn, with its history from the store. Nothing is written yet."""
        require_agent(self.agent)
        is_child = not is_independent and current_parent() is not None
        if self.conversation_id is not None:
            require_store(store, "conversation_id=")
            if is_child:
                raise ConfigError(
                    "A turn opened inside a tool is recorded with its parent.",
                    next_action="Leave conversation_id= out, or use start_turn.",
                )
        history, found = self.history, None
        if store is not None and not is_child:
            found = await store._find_conversation(self.conversation_id, self.metadata)
            if found.history and history:
                raise ConfigError(
                    f"Conversation {self.conversation_id!r} already has a history in the store.",
                    next_action="Leave history= out; it only seeds a new conversation.",
                )
            history = found.history or history
        driver = self.agent._prepare(
            self.prompt,
            history=history,
            deps=self.deps,
            answers=self.answers,
            turn_id=self.turn_id,
            is_independent=is_independent,
        )
        return driver, found
