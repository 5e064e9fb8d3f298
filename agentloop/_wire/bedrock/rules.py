"""What the models behind Converse accept. docs/providers.md names the source of each rule."""

import functools
import re

import attrs

from ..anthropic.rules import MAX_TOKENS, TOOL_SCHEMAS, generation_of
from ..schemas import COMBINATORS, SchemaRules

VALID_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")  # Converse also takes "." and ":", but Claude not
NOVA_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}
_PLAIN_SCHEMAS = SchemaRules(
    refused_at_root=COMBINATORS | {"$ref"}, needs_items=True, needs_properties=True
)
_GEOGRAPHY = re.compile(r"^(?:[a-z]{2}|us-gov|apac|global)\.")


@attrs.frozen(kw_only=True)
class ModelRules:
    """What differs from model to model. The defaults suit any, such as one known only by an ARN.

    Attributes:
        inside_results: The kinds of block that a tool result may hold.
        beside_results: The kinds of block that may share a message with tool results.
        takes_status: A tool result can be marked as an error.
        takes_format: It can be given an output schema.
        caches_tools: A cache point may follow the tools.
        max_tokens: The limit on a reply to send, if the user gives none.
    """

    inside_results: tuple[str, ...] = ("text",)
    beside_results: tuple[str, ...] = ()
    takes_status: bool = False
    takes_format: bool = False
    caches_tools: bool = False
    max_tokens: int | None = None
    tool_schemas: SchemaRules = _PLAIN_SCHEMAS


_NOVA = ModelRules(
    inside_results=("text", "image"),
    beside_results=("text", "image", "document"),
    takes_status=True,
)
_CLAUDE = ModelRules(
    inside_results=("text", "image", "document"),
    beside_results=("text", "image"),
    takes_status=True,
    caches_tools=True,
    tool_schemas=TOOL_SCHEMAS,
)


def maker_of(model: str) -> str:
    """Such as "anthropic", from a model's id or ARN. An ARN that hides it gives its own end."""
    if "claude" in model:
        return "anthropic"
    return _GEOGRAPHY.sub("", model.rpartition("/")[2]).partition(".")[0]


@functools.lru_cache(maxsize=256)
def rules_for(model: str) -> ModelRules:
    if maker_of(model) != "anthropic":
        return _NOVA if "nova" in model else ModelRules()
    generation = generation_of(model)
    return attrs.evolve(
        _CLAUDE,
        takes_format=(4, 5) <= generation <= (4, 6),
        max_tokens=MAX_TOKENS if generation >= (3, 7) else None,
    )
