"""Whether OpenAI's strict mode takes a schema as it is. It refuses the request if not."""

from collections.abc import Mapping
from typing import Any

_KEYWORDS = {
    *("type", "title", "description", "enum", "const", "anyOf", "$defs", "items"),
    *("properties", "required", "additionalProperties"),
}
# Well inside the provider's bounds on depth, properties and enum values.
_MAX_DEPTH = 5
_MAX_CHARACTERS = 5000


def is_strict(schema: Mapping[str, Any]) -> bool:
    """In doubt, false: the loop validates what comes back either way."""
    is_object = schema.get("type") == "object" and "anyOf" not in schema
    return is_object and _fits(schema, 0) and len(str(schema)) <= _MAX_CHARACTERS


def _fits(schema: Any, depth: int) -> bool:
    if not isinstance(schema, Mapping) or depth > _MAX_DEPTH:
        return False
    if schema.keys() == {"$ref"}:
        return str(schema["$ref"]).startswith("#/$defs/")
    if not (schema.keys() <= _KEYWORDS and schema.keys() & {"type", "anyOf"}):
        return False
    types = schema.get("type", ())
    children = [*schema.get("anyOf", ()), *schema.get("$defs", {}).values()]
    if "array" in types:
        children.append(schema.get("items"))
    if "object" in types:
        properties = schema.get("properties")
        if properties is None or schema.get("additionalProperties") is not False:
            return False
        if set(schema.get("required", ())) != set(properties):
            return False
        children += properties.values()
    return all(_fits(child, depth + 1) for child in children)
