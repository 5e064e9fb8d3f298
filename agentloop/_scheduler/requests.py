"""From the arguments of `open_turn` or `start_turn` to a turn that is ready to be seated."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs

from .._turn.agent import Agent, TurnOptions, team_of
from .._turn.driver import Driver, build_turn, new_turn_id
from .._turn.family import current_parent
from .._values.checks import require, require_count
from .._values.errors import ConfigError
from .._values.metadata import encode_metadata
from .._values.progress import Progress, TurnStart
from .._wire.history_cache import HistoryCache

if TYPE_CHECKING:
    from ..store import Store
    from ..store._claims import InterruptedTurn, NewTurn
    from ..store._recorder import Recorder

Claim: TypeAlias = "NewTurn | InterruptedTurn"


class ScheduledOptions(TurnOptions, total=False):
    conversation_id: str | None
    metadata: Mapping[str, Any] | None
    keep: int | None
    after_turn: str | None


def require_agent(agent: object) -> None:
    require(isinstance(agent, Agent), "agent", agent, "an Agent: the agent first, then the prompt")


def require_turn_id(turn_id: object) -> None:
    require(isinstance(turn_id, str), "turn_id", turn_id, "a str, such as the turn's .id")


def recorder_of(store: Any) -> "Recorder":
    from ..store import _store  # here, so that `import agentloop` loads no store

    require(isinstance(store, _store.Store), "store", store, "what `async with open_store` gives")
    return _store.recorder_of(store)


def require_store(store: "Store | None", what: str) -> "Store":
    if store is None:
        raise ConfigError(
            f"{what} needs a store.", next_action="Use open_scheduler(store=...), with open_store."
        )
    return store


def carry_over(driver: Driver, claim: Claim) -> None:
    """Let a conversation's turns share the work of encoding its history."""
    from ..store._claims import NewTurn

    if isinstance(claim, NewTurn) and (reading := claim.reading).rows:
        cache, reading.prepared = reading.prepared or HistoryCache(), None
        driver.lend_cache(cache)
        driver.watch(lambda end: claim.pass_on(cache.for_next_turn(end.messages), end.messages))


@attrs.frozen(eq=False, repr=False)
class TurnRequest:
    agent: Agent[Any, Any]
    start: TurnStart
    deps: Any
    conversation_id: str | None
    metadata: Mapping[str, Any] | None
    keep: int | None
    after_turn: str | None

    async def prepare(
        self, store: "Store | None", *, is_independent: bool
    ) -> "tuple[Driver, NewTurn | None]":
        """Build the turn, with its history from the store. Nothing is written yet."""
        require_agent(self.agent)
        parent = None if is_independent else current_parent()
        if self.keep is not None:
            require_count("keep", self.keep, minimum=0)
        if self.after_turn is not None:
            require(isinstance(self.after_turn, str), "after_turn", self.after_turn, "a turn's id")
        if self.conversation_id is None and (self.keep, self.after_turn) != (None, None):
            raise ConfigError(
                "keep= and after_turn= are for a stored conversation, but the turn names none.",
                next_action="Pass conversation_id= too, or slice history= yourself.",
            )
        if self.conversation_id is not None:
            require_store(store, "conversation_id=")
            if parent is not None:
                raise ConfigError(
                    "A turn opened inside a tool is recorded with its parent.",
                    next_action="Leave conversation_id= out, or use start_turn.",
                )
        start, found = self.start, None
        if store is not None and parent is None:
            from ..store._claims import NewTurn
            from ..store._store import recent_of

            recorder, recent = recorder_of(store), recent_of(store)
            found = await NewTurn.find(recorder, recent, self.conversation_id, self.metadata)
            if self.after_turn is not None:
                found.require_latest(self.after_turn)
            if found.history and start.history:
                raise ConfigError(
                    f"Conversation {self.conversation_id!r} already has a history in the store.",
                    next_action="Leave history= out; it only seeds a new conversation.",
                )
            if self.keep is not None:
                found = found.keeping(self.keep)
            if found.previous and (void_ids := found.previous.progress.void_ids):
                # A page may still show those calls. Only the latest, so that they do not pile up.
                start = attrs.evolve(start, progress=Progress(void_ids=void_ids[-100:]))
            turn_id = new_turn_id() if start.id is None else start.id
            start = attrs.evolve(
                start,
                id=turn_id,
                conversation_id=found.conversation_id or turn_id,  # as the store will name it
                metadata=found.metadata,
                history=found.history or start.history,
            )
        elif self.metadata is not None:
            start = attrs.evolve(start, metadata=encode_metadata(self.metadata))
        return build_turn(team_of(self.agent), start, self.deps, parent), found
