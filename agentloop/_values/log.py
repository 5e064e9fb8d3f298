"""The package's one logger, whose records say which turn they are about."""

import contextlib
import contextvars
import logging
from collections.abc import Iterator
from typing import NamedTuple

logger = logging.getLogger("agentloop")
_BLAMED = "_agentloop_turn"


class TurnIds(NamedTuple):
    """Of an outermost turn, which stands for all that run inside it."""

    turn_id: str
    conversation_id: str | None = None


# Set by a turn's driver, and so inherited by its tasks, its threads and its asyncio code.
logged_turn = contextvars.ContextVar[TurnIds | None]("agentloop.logged_turn", default=None)


@contextlib.contextmanager
def logging_about(ids: TurnIds | None) -> Iterator[None]:
    """For code that may run outside the turn's tasks."""
    token = logged_turn.set(ids)
    try:
        yield
    finally:
        logged_turn.reset(token)


def blame(error: Exception, ids: TurnIds) -> None:
    """For an error that leaves its turn, and may be logged by code that knows of none."""
    vars(error)[_BLAMED] = tuple(ids)  # plain, since it is pickled with the error


def _name_the_turn(record: logging.LogRecord) -> bool:
    blamed = getattr(record.exc_info and record.exc_info[1], _BLAMED, (None, None))
    turn_id, conversation_id = logged_turn.get() or blamed
    fields, args = vars(record), tuple(record.args or ())
    for name, value in ("turn_id", turn_id), ("conversation_id", conversation_id):
        fields[name] = value or fields.get(name)  # the host's record factory may have set it
    if turn_id is not None and turn_id not in args:
        template = record.msg if args else record.msg.replace("%", "%%")
        record.msg, record.args = f"{template} (in turn %r)", (*args, turn_id)
    return True


logger.addFilter(_name_the_turn)
