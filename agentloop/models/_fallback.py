"""Several models, tried in order."""

import attrs

from .._values.errors import ConfigError
from .._wire.request import Request
from ._protocol import Model, Reply
from ._providers import resolve_model


@attrs.frozen(init=False)
class Fallback:
    """A model made of several. It asks the next once one has used up its retries or its quota.

    Each step starts again from the first. A stop, and a failure that another try would not mend,
    such as a bad key or request, end the turn as they would with one model.

    Args:
        *models: Models or `"provider:name"` strings, the preferred one first.

    Attributes:
        models: The models in order, with any nested `Fallback` flattened.
    """

    models: tuple[Model, ...]

    def __init__(self, *models: Model | str) -> None:
        if not models:
            raise ConfigError(
                "Fallback has no models.", next_action="Pass Fallback(first, second)."
            )
        self.__attrs_init__(tuple(x for each in models for x in candidates_of(resolve_model(each))))

    @property
    def name(self) -> str:
        """The first model's name. Replies and usage name the model that was really asked."""
        return self.models[0].name

    async def respond(self, request: Request, reply: Reply) -> None:
        """Not for calling: moving on must void a reply's deltas, which only the turn can do."""
        raise ConfigError(
            "A Fallback cannot be asked from inside another model.",
            next_action="Put it outermost: Agent(Fallback(wrap(first), wrap(second))).",
        )


def candidates_of(model: Model) -> tuple[Model, ...]:
    return model.models if isinstance(model, Fallback) else (model,)
