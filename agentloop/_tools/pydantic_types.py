"""Types that pydantic validates. Reached only when the user has imported pydantic."""

import inspect
from typing import Any

from .._values.aliases import nodes_of
from .._values.errors import ToolDefinitionError
from .shapes import MismatchError, Schema, Shape, encoded, reread

_SCHEMA_MAPS = ("properties", "patternProperties")
_DATA = ("default", "enum", "const", "examples", "required")


def pydantic_shape(
    annotation: Any, definitions: dict[str, Schema], tags: dict[Any, dict[str, str]]
) -> Shape:
    """Adds to `definitions` those that are recursive, and inlines the others."""
    import pydantic

    from .pydantic_unions import problems_in, tagged

    try:
        adapter = pydantic.TypeAdapter(annotation)
        source, validator = tagged(adapter, tags)
    except (pydantic.PydanticUserError, NameError) as error:
        raise ToolDefinitionError(
            f"pydantic cannot describe it: {str(error).splitlines()[0]}",
            next_action="Give each of the model's fields a type that has a JSON form.",
        ) from error
    is_discriminated = "discriminator" in source
    schema = _inline(source, definitions)
    expects = "an object" if schema.get("type", "object") == "object" else f"a {schema['type']}"
    # A result can hold a field under its own name, which pydantic would ignore for an aliased one.
    can_read_names = "by_name" in inspect.signature(adapter.validate_json).parameters
    options = {"by_name": True} if can_read_names and _names_are_free(adapter.core_schema) else {}

    def convert(value: Any, coerce: bool) -> Any:
        if coerce and (is_discriminated or schema.get("type") in ("object", "array")):
            value = reread(value)
        try:
            # As JSON, so that a strict model still takes dates and tuples.
            return validator.validate_json(encoded(value), **options)
        except pydantic.ValidationError as error:
            raise MismatchError(problems_in(error)) from None

    return Shape(schema, convert, expects)


def _names_are_free(core_schema: Any) -> bool:
    """Whether no field's name is the alias of another, so that one key cannot fill two fields."""
    for node in nodes_of(core_schema):
        if node.get("type") in ("model-fields", "typed-dict", "dataclass-args"):
            fields = node["fields"]
            named = fields if isinstance(fields, dict) else {each["name"]: each for each in fields}
            for name, field in named.items():
                alias = field.get("validation_alias")
                other = named.get(alias) if isinstance(alias, str) and alias != name else None
                if other is not None:
                    return False
    return True


def free_name(name: str, definitions: dict[str, Schema]) -> str:
    """Reserve a key in `definitions`; two classes may share a name."""
    while name in definitions:
        name += "_"
    definitions[name] = {}
    return name


def _inline(source: Schema, definitions: dict[str, Schema]) -> Schema:
    targets = source.pop("$defs", {})
    recursive: dict[str, str] = {}

    def visit(node: Any, open_names: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [visit(item, open_names) for item in node]
        if not isinstance(node, dict):
            return node
        result: Schema = {}
        for key, value in node.items():
            if key in _SCHEMA_MAPS:
                result[key] = {name: visit(each, open_names) for name, each in value.items()}
            elif key == "oneOf" and "discriminator" in node:  # the same, and providers take it
                result["anyOf"] = visit(value, open_names)
            elif key not in ("title", "$ref", "discriminator"):
                result[key] = value if key in _DATA else visit(value, open_names)
        if "$ref" not in node:
            return result
        name = node["$ref"].rpartition("/")[2]
        if name in open_names or name in recursive:
            if name not in recursive:
                recursive[name] = free_name(name, definitions)
            return {"$ref": f"#/$defs/{recursive[name]}"} | result
        target = visit(targets[name], (*open_names, name))
        if name in recursive:
            definitions[recursive[name]] = target
        return target | result

    schema: Schema = visit(source, ())
    return schema
