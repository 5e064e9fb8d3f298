"""Whether OpenAI's strict mode takes a schema as it is. It refuses the request if not."""

from collections.abc import Mapping
from typing import Any

from . import rules


def is_strict(schema: Mapping[str, Any]) -> bool:
    """In doubt, false: the loop validates what comes back either way."""
    literals: list[object] = []
    return (
        schema.get("type") == "object"
        and "anyOf" not in schema
        and _fits(schema, 0, schema.get("$defs", {}), literals)
        and len(str(schema)) <= rules.STRICT_MAX_CHARACTERS
        and len(literals) <= rules.STRICT_MAX_LITERALS
        and all(map(_is_plain, literals))
    )


def _is_plain(literal: object) -> bool:
    if isinstance(literal, str):
        return not rules.STRICT_REFUSED_IN_LITERALS.search(literal)
    return isinstance(literal, int | float | None)


def _fits(schema: Any, depth: int, definitions: Mapping[str, Any], literals: list[object]) -> bool:
    """Adds to `literals` the keys and values that the model would have to write exactly."""
    if not isinstance(schema, Mapping) or depth > rules.STRICT_MAX_DEPTH:
        return False
    if schema.keys() == {"$ref"}:
        home, _, name = str(schema["$ref"]).rpartition("/")
        return home == "#/$defs" and name in definitions
    if not (schema.keys() <= rules.STRICT_KEYWORDS and schema.keys() & {"type", "anyOf"}):
        return False
    types = schema.get("type", ())
    if not isinstance(types, str | list | tuple):
        return False
    literals += schema.get("enum", ())
    if "const" in schema:
        literals.append(schema["const"])
    children = [*schema.get("anyOf", ()), *schema.get("$defs", {}).values()]
    if "array" in types or "items" in schema:
        children.append(schema.get("items"))
    if "object" in types or "properties" in schema:
        properties = schema.get("properties")
        if properties is None or schema.get("additionalProperties") is not False:
            return False
        if sorted(map(str, schema.get("required", ()))) != sorted(properties):
            return False
        literals += properties
        children += properties.values()
    return all(_fits(child, depth + 1, definitions, literals) for child in children)
