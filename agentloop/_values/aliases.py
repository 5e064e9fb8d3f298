"""Pydantic models as JSON, under the names that they are read by.

`by_alias=True` would not do: it writes serialization aliases, which validation does not accept.
"""

import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any


def dump_model(model: Any, fallback: Callable[[Any], object]) -> Any:
    """`fallback` converts what pydantic cannot, such as an array in a field."""
    cls: Any = type(model)
    plain = model.model_dump(mode="json", **({"fallback": fallback} if _has_fallback(cls) else {}))
    return rewrite_records(model, plain, _renamed) if _has_aliases(cls) else plain


@lru_cache(maxsize=256)
def _has_fallback(cls: Any) -> bool:
    """An older pydantic lacks it, and so may a class's own `model_dump`."""
    method = getattr(cls, "model_dump", None)
    return inspect.isfunction(method) and "fallback" in inspect.signature(method).parameters


def nodes_of(schema: object) -> Iterator[dict[str, Any]]:
    """Every dict in a pydantic core schema or a JSON Schema."""
    if isinstance(schema, dict):
        yield schema
        is_node = isinstance(schema.get("type"), str)  # and not a map of fields by name
        schema = [each for key, each in schema.items() if not (is_node and key == "default")]
    if isinstance(schema, list | tuple):
        for each in schema:
            yield from nodes_of(each)


@lru_cache(maxsize=256)
def _has_aliases(cls: Any) -> bool:
    nodes = nodes_of(getattr(cls, "__pydantic_core_schema__", None))
    return any("validation_alias" in node or "serialization_alias" in node for node in nodes)


def rewrite_records(value: Any, plain: Any, rewrite: Callable[[Any, dict[str, Any]], Any]) -> Any:
    """`plain`, the JSON form of `value`, with `rewrite` applied to the form of each instance."""
    if getattr(value, "__pydantic_root_model__", False):
        return rewrite_records(value.root, plain, rewrite)
    if isinstance(plain, list):
        if isinstance(value, list | tuple | set | frozenset | deque) and len(value) == len(plain):
            return [rewrite_records(*pair, rewrite) for pair in zip(value, plain, strict=True)]
    elif isinstance(plain, dict) and isinstance(value, Mapping):
        if len(value) == len(plain):
            pairs = zip(value.items(), plain.items(), strict=True)
            return {
                key: rewrite_records(value.get(key, item), form, rewrite)
                for (_, item), (key, form) in pairs
            }
    elif isinstance(plain, dict):
        names = _names(type(value))  # type: ignore[arg-type]
        members = {
            key: rewrite_records(getattr(value, names.get(key, (key,))[0], None), form, rewrite)
            for key, form in plain.items()
        }
        return rewrite(value, members)
    return plain


def _renamed(value: Any, members: dict[str, Any]) -> dict[str, Any]:
    names = _names(type(value))  # type: ignore[arg-type]
    renamed = {names.get(key, (key,))[-1]: form for key, form in members.items()}
    return renamed if len(renamed) == len(members) else members


@lru_cache(maxsize=256)
def _names(cls: Any) -> dict[str, tuple[str, str]]:
    """For each key that a field may be written under, its attribute and the key it is read by."""
    fields = getattr(cls, "__pydantic_fields__", None) or getattr(cls, "model_fields", {})
    config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
    read, written = {}, {}
    for name, field in fields.items():
        alias = field.validation_alias if config.get("validate_by_alias", True) else None
        paths = [getattr(each, "path", [each]) for each in getattr(alias, "choices", ())]
        key = alias if isinstance(alias, str) else next((p[0] for p in paths if len(p) == 1), name)
        alias = field.serialization_alias if config.get("serialize_by_alias") else None
        read[key] = written[alias or name] = (name, key)
    return read | written
