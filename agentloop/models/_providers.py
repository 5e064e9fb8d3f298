"""Turning `"provider:name"` into a model."""

import importlib
import inspect
from typing import TYPE_CHECKING, Unpack

from .._values.checks import require
from .._values.errors import ConfigError
from .._wire.rules import rules_for
from ._endpoint import SERVICES
from ._protocol import Model
from ._retry import Retry

if TYPE_CHECKING:
    from ._http_model import HTTPModel, ModelOptions

CLASS_NAMES = {
    "anthropic": "Anthropic",
    "bedrock": "Bedrock",
    "gemini": "Gemini",
    "openai-chat": "OpenAIChat",
    "openai-responses": "OpenAIResponses",
    "vertex": "Vertex",
}


def class_for(wire_format: str) -> "type[HTTPModel]":
    """Imported on first use: most programs speak only one format."""
    module = importlib.import_module(f"._{wire_format.partition('-')[0]}", __package__)
    found: type[HTTPModel] = getattr(module, CLASS_NAMES[wire_format])
    return found


def make_model(model: str, **options: "Unpack[ModelOptions]") -> "HTTPModel":
    """Make the model that a `"provider:name"` string names, with options of your own.

    Args:
        model: As `Agent` takes it, such as `"anthropic:MODEL"`.
        **options: Those of `OpenAIChat`, such as `base_url`, `api_key` and `price`, and any that
            the provider's class adds.

    Raises:
        ConfigError: The provider is missing or unknown, or an option cannot work.
    """
    require(isinstance(model, str), "model", model, 'a string, "PROVIDER:NAME"')
    provider, colon, name = (part.strip() for part in model.partition(":"))
    if not colon:
        raise _refuse(f"model={model!r} names no provider.")
    if provider not in SERVICES:
        raise _refuse(f"The provider {provider!r} is unknown.", code="unknown_provider")
    if not name:
        raise _refuse(f"model={model!r} has no model name after the colon.")
    service = SERVICES[provider]
    needs_responses = rules_for("responses", service.vendor, name).prefers_responses
    model_class = class_for("openai-responses" if needs_responses else service.formats[0])
    return model_class(name, provider=provider, **options)  # type: ignore[misc]


def resolve_model(model: Model | str) -> Model:
    """Give back a `Model`, or make the one that a string names."""
    if isinstance(model, str):
        return make_model(model)
    if inspect.isclass(model):
        raise _refuse(f"model= is the class {model.__name__}, not an instance of it.")
    if not isinstance(model, Model):
        raise _refuse(f"model= is of type {type(model).__name__}, which is not a Model.")
    if not isinstance(getattr(model, "retry", None), Retry | None):
        raise ConfigError(
            f"The retry attribute of model {model.name!r} is not a Retry.",
            next_action="Set it to Retry(attempts=...), or remove it.",
        )
    return model


def _refuse(problem: str, *, code: str | None = None) -> ConfigError:
    return ConfigError(
        problem,
        code=code,
        details={"providers": list(SERVICES)},
        next_action=f'Set model= to "PROVIDER:NAME" with one of {", ".join(SERVICES)}; to '
        "OpenAIChat(NAME, base_url=...) for any compatible server; or to an object with a `name` "
        "and an async `respond(request, reply)`.",
    )
