"""What a callable takes, and how a model's arguments become a call to it."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Annotated, Any, Union, Unpack, get_args, get_origin

import attrs
import typing_extensions

from .._values.errors import ToolDefinitionError
from . import shapes
from .context import ToolContext
from .records import is_alias, members_of, names_seen_by, nested_classes, resolve_annotation
from .schema import Compiler, TypeSchema, located
from .shapes import Field, MismatchError

_UNPACK = (Unpack, typing_extensions.Unpack)  # two objects on Python 3.11
_PARAMETER_SECTION = re.compile(
    r"^\s*(?:(?:Args|Arguments|Parameters|Params):\s*$|Parameters\s*\n\s*-{3,}|:(?:param|arg)\b)",
    re.MULTILINE,
)


def layers_of(function: Any) -> list[Any]:
    """`function`, then whatever it calls through, down to the function that the user wrote."""
    layers = [function]
    while len(layers) < 100:  # __wrapped__ can form a cycle
        if isinstance(function, functools.partial):
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif inspect.isfunction(type(function).__call__) and not inspect.isclass(function):
            function = type(function).__call__
        else:
            break
        layers.append(function)
    return layers


def _is_context(annotation: Any, names: Mapping[str, Any]) -> bool:
    if isinstance(annotation, str):
        # By its text first: it, or its deps type, may be imported only for type checkers.
        if re.match(r"['\"]?(?:\w+\.|Optional\[|Annotated\[)*ToolContext\b", annotation):
            return True
        try:
            annotation = resolve_annotation(annotation.partition("[")[0], names)
        except ToolDefinitionError:
            return False
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is ToolContext:
        return True
    if is_alias(origin):
        return _is_context(origin.__value__, names)
    is_wrapper = origin in (Annotated, Union, type(int | None))
    return is_wrapper and bool(arguments) and _is_context(arguments[0], names)


@attrs.frozen(kw_only=True)
class Binder:
    """Turns a model's arguments into a call.

    Attributes:
        context: The parameter that takes the `ToolContext`, if any.
        positional: The positional-only parameters that the model fills.
        reserved: Names that already have a value, which the model must not replace.
        check: Enforces a raw schema.
    """

    arguments: TypeSchema
    context: Parameter | None
    positional: tuple[Parameter, ...]
    reserved: frozenset[str]
    validates: bool
    check: Callable[[dict[str, Any]], None] | None = None
    defaults: Mapping[str, Any]

    def read(self, arguments: dict[str, Any], text: str = "") -> dict[str, Any]:
        """Raises `MismatchError`."""
        if self.check:
            self.check(arguments)
        keywords: dict[str, Any] = self.arguments.convert(arguments, text, is_verbatim=False)
        if taken := self.reserved.intersection(keywords):
            raise MismatchError([((name,), "unknown, so leave it out") for name in sorted(taken)])
        return keywords

    def bind(self, function: Any, ctx: object, keywords: dict[str, Any]) -> Callable[[], Any]:
        """The call for what `read` gave."""
        values = [keywords.pop(each.name, each.default) for each in self.positional]
        if self.context and self.context.kind is Parameter.KEYWORD_ONLY:
            keywords[self.context.name] = ctx
        elif self.context:
            values.insert(0, ctx)
        return functools.partial(function, *values, **keywords)


def read_function(function: Any, *, validate: bool) -> tuple[str, Binder]:
    """Its description and binder. Without `validate`, only the arguments' names are checked."""
    layers = layers_of(function)
    description, notes = _read_docstring(_docstring(layers))
    names = names_seen_by(layers[-1])
    bound: set[str] = set()
    for layer in layers:
        if isinstance(layer, functools.partial):
            bound.update(layer.keywords)
        elif inspect.ismethod(layer):
            owner = layer.__self__
            names |= nested_classes(owner if isinstance(owner, type) else type(owner))
    parameters = [each for each in _parameters(function, validate) if each.name not in bound]
    context = None
    if parameters and _is_context(parameters[0].annotation, names):
        context = parameters.pop(0)

    compiler, extra = Compiler(), None
    fields: dict[str, Field] = {}
    for parameter in parameters:
        name, default = parameter.name, parameter.default
        try:
            annotation = _annotation(parameter, names) if validate else Any
            if parameter.kind is Parameter.VAR_KEYWORD and get_origin(annotation) in _UNPACK:
                for each in members_of(get_args(annotation)[0]):
                    if each.key not in bound:
                        fields[each.key] = compiler.field(
                            each.annotation, each.required, each.default, notes.get(each.key, "")
                        )
            elif parameter.kind is Parameter.VAR_KEYWORD:
                extra = compiler.shape(annotation)
            elif parameter.kind is not Parameter.VAR_POSITIONAL:
                required = default is Parameter.empty
                fields[name] = compiler.field(annotation, required, default, notes.get(name, ""))
        except ToolDefinitionError as error:
            raise located(f"parameter {name!r}", error) from error.__cause__

    if not validate:  # the raw schema names the keys
        fields = {name: attrs.evolve(field, aliases=()) for name, field in fields.items()}
    # `self`, the context and what a partial binds by position would collide with **kwargs.
    written = _parameters(layers[-1], False) if extra else []
    named = {each.name for each in written if each.kind is Parameter.POSITIONAL_OR_KEYWORD}
    shape = shapes.record(fields, extra=extra)
    return description, Binder(
        arguments=TypeSchema(compiler.root_schema(shape), shape),
        context=context,
        validates=validate,
        defaults={each.name: each.default for each in parameters if each.default is not each.empty},
        positional=tuple(each for each in parameters if each.kind is Parameter.POSITIONAL_ONLY),
        reserved=frozenset(
            bound | (named - fields.keys()) | ({context.name} if context else set())
        ),
    )


def _docstring(layers: list[Any]) -> str | None:
    for layer in layers:
        if isinstance(layer, functools.partial):
            text = vars(layer).get("__doc__")
        elif inspect.isroutine(layer) and getattr(layer, "__name__", "") != "__call__":
            text = inspect.getdoc(layer)
        else:
            text = layer.__doc__
        is_object = layer is not layers[-1] and type(layer).__call__ is layers[-1]
        if text and not (is_object and layers[-1].__doc__):
            return str(text)
    return None


@functools.lru_cache(maxsize=1024)
def _read_docstring(docstring: str | None) -> tuple[str, Mapping[str, str]]:
    """The text for the model, and each parameter's description."""
    text = inspect.cleandoc(docstring or "").strip()
    if not (section := _PARAMETER_SECTION.search(text)):
        return text, {}
    import docstring_parser  # slow, and many tools do not need it

    heading = section.group().strip()
    styles = docstring_parser.DocstringStyle
    style = styles.REST if heading[0] == ":" else styles.GOOGLE
    try:
        # The parser takes the first line for a summary, and strips the indent of the rest.
        parsed = docstring_parser.parse(
            "Summary.\n\n" + text[section.start() :], styles.NUMPYDOC if "-" in heading else style
        )
    except docstring_parser.ParseError:
        return text, {}
    if not parsed.params:
        return text, {}
    parameters = {
        name.strip(" *"): " ".join((parameter.description or "").split())
        for parameter in parsed.params
        for name in parameter.arg_name.split(",")
    }
    # The parser drops prose and sections that it does not know, so cut only the parameters.
    before, after = text[: section.start()], _after_parameters(text[section.start() :].strip())
    return f"{before.strip()}\n\n{after}".strip(), parameters


def _after_parameters(section: str) -> str:
    if section.startswith(":"):
        return re.sub(r"(?m)^:(?:param|arg|type)\b.*\n?(?:[ \t]+.*\n?)*", "", section).strip()
    is_numpy = not section.partition("\n")[0].rstrip().endswith(":")
    following = re.search(r"\n(?=\w.*\n-{3,})" if is_numpy else r"\n(?=\S)", section)
    return section[following.end() :] if following else ""


def _parameters(function: Any, needed: bool) -> list[Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError) as error:
        if not needed:
            return [Parameter("arguments", Parameter.VAR_KEYWORD)]
        raise ToolDefinitionError(
            f"its signature cannot be read ({error}).",
            next_action="Wrap it in a function with named parameters, or pass schema=.",
        ) from None


def _annotation(parameter: Parameter, names: Mapping[str, Any]) -> Any:
    if parameter.kind is Parameter.VAR_POSITIONAL:
        raise ToolDefinitionError(
            "a model sends arguments by name, so it cannot fill *args.",
            next_action="Take a list instead. If this is a decorator's wrapper, "
            "use functools.wraps.",
        )
    if _is_context(parameter.annotation, names):
        raise ToolDefinitionError(
            "a ToolContext is given only to the first parameter.", next_action="Move it first."
        )
    if parameter.name == "ctx" and parameter.annotation is Parameter.empty:
        raise ToolDefinitionError(
            "it has no type, so the model would be asked to fill it.",
            next_action="Annotate it as ToolContext, or as Any if the model should fill it.",
        )
    is_untyped = parameter.annotation is Parameter.empty
    return Any if is_untyped else resolve_annotation(parameter.annotation, names)
