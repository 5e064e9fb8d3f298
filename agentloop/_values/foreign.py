"""The data in values that msgspec cannot encode: tables, arrays, rows and other libraries' scalars.

No library is imported here. A value can be one of its types only if the program has imported it.
"""

import inspect
import sys
from collections import UserString, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from datetime import date, datetime, time, timedelta
from functools import lru_cache
from os import PathLike, fspath
from typing import Any, TypeAlias

Slicer: TypeAlias = Callable[[int, int], list[Any]]
Picker: TypeAlias = Callable[[int, Slicer], list[Any]]
"""Chooses the rows to keep, given their count and a way to get those from start to stop."""


_PLAIN: tuple[Any, ...] = (int, float, bytes)


def simplified(value: Any, pick: Picker = lambda count, rows: rows(0, count)) -> object:
    """The same data one step nearer to JSON, or `TypeError`."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str):  # msgspec refuses the subclasses of plain types
        return str.__str__(value)
    if isinstance(value, (int, float, bytes)):
        return next(kind for kind in _PLAIN if isinstance(value, kind))(value)
    if callable(getattr(value, "model_dump", None)):
        return _dump_model(value, lambda field: simplified(field, pick))
    if isinstance(value, PathLike):
        return fspath(value)
    for base in type(value).__mro__:
        read = _LIBRARIES.get(base.__module__.partition(".")[0])
        if read and (data := read(value, pick)) is not NotImplemented:
            return data
    if isinstance(value, date | time | timedelta):
        return _plain_time(value)
    if isinstance(value, UserString) or _is(value, "bs4", "Tag"):
        return str(value)
    if isinstance(value, Collection) and not _is_mail(value):
        return _collection(value)
    raise TypeError(
        f"{type(value).__name__} cannot be encoded as JSON; convert it to dicts, lists or text"
    )


def masked(value: Any) -> object:
    """As `simplified`, with stars for a secret. Only for text that nothing takes for the value."""
    return "**********" if hasattr(value, "get_secret_value") else simplified(value)


def _is(value: object, module: str, *names: str) -> bool:
    library = sys.modules.get(module)
    return any(isinstance(value, getattr(library, name, ())) for name in names)


def _is_mail(value: Any) -> bool:
    """A mail looks like a mapping of its headers, which would leave out its body."""
    return _is(value, "email.message", "Message") and bool(value.get_payload())


def _plain_time(value: date | time | timedelta) -> object:
    if isinstance(value, timedelta):
        return timedelta(value.days, value.seconds, value.microseconds)
    return datetime.isoformat(value) if isinstance(value, datetime) else value.isoformat()


def _table(columns: Sequence[Any], rows: list[Any]) -> object:
    return {"columns": list(columns), "rows": rows}


def _row(names: Sequence[Any], cells: list[Any]) -> object:
    if len(set(names)) < len(names):  # as after a join; a dict would keep one of the two
        return _table(names, [cells])
    return dict(zip(names, cells, strict=True))


def _collection(value: Any) -> object:
    if callable(getattr(value, "tolist", None)):  # tensors
        return value.tolist()
    items = list(value)
    if names := getattr(value, "_fields", None):  # SQLAlchemy's rows
        return _row(names, items)
    if callable(getattr(value, "keys", None)):
        names = list(value.keys())
        # A database row iterates over its cells, and a mapping over its keys.
        is_row = isinstance(value, Sequence) or names != items
        return _row(names, items if is_row else [value[name] for name in names])
    if items and not isinstance(value, Sequence | Set) and _iterates_over_keys(value, items):
        return _row(items, [value[key] for key in items])
    if hasattr(value, "columns") and not isinstance(value, Sequence):
        raise TypeError(f"{type(value).__name__} is an unknown kind of table; convert it to rows")
    return items


def _iterates_over_keys(value: Any, items: list[Any]) -> bool:
    try:
        if type(items[0]) is int and all(value[at] == item for at, item in enumerate(items)):
            return False  # numbers that happen to be valid positions
    except (LookupError, TypeError):
        pass
    try:
        return all(value[item] is not item for item in items)
    except (LookupError, TypeError, ValueError):
        return False


def _numpy(value: Any, pick: Picker) -> object:
    if _is(value, "numpy", "dtype"):
        return str(value)
    if not _is(value, "numpy", "ndarray", "generic"):
        return NotImplemented
    kind, names = value.dtype.kind, value.dtype.names
    # For these, tolist() gives times as bare counts, drops names, or adds digits to a float32.
    by_item = names or kind in "mM" or (kind == "f" and value.dtype.itemsize != 8)
    if _is(value, "numpy", "matrix"):  # each row of a matrix is a matrix again
        return value.A
    if value.ndim:
        convert: Any = list if by_item or value.ndim > 1 else type(value).tolist
        if value.size <= 64:  # too small to be worth measuring
            return list(value) if by_item else value.tolist()
        return pick(len(value), lambda start, stop: convert(value[start:stop]))
    if names:
        return {name: value[name] for name in names}
    item = value.tolist()
    if item is None or not by_item:  # None is NaT, or a masked item
        return item
    if kind == "f":
        return float(str(value))
    return item if isinstance(item, timedelta) else str(value)


def _pandas(value: Any, pick: Picker) -> object:
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if _is(value, "pandas", "Timestamp"):
        return value.isoformat()
    extensions = "pandas.api.extensions"
    if _is(value, "pandas", "Period", "Interval") or _is(value, extensions, "ExtensionDtype"):
        return str(value)
    if _is(value, "pandas", "Index") or _is(value, extensions, "ExtensionArray"):
        return pick(len(value), lambda start, stop: _cells(value[start:stop]))
    if not _is(value, "pandas", "DataFrame", "Series"):
        return NotImplemented
    index = value.index
    only_counts = (
        index.name is None
        and index.dtype.kind == "i"
        and index.equals(sys.modules["pandas"].RangeIndex(len(index)))
    )
    if value.ndim == 1:
        if only_counts:
            return value.array
        value = value.to_frame("value" if value.name is None else value.name)
    levels = [] if only_counts else ["index" if name is None else name for name in index.names]

    def rows(start: int, stop: int) -> list[Any]:
        part = value.iloc[start:stop]
        columns = [part.index.get_level_values(level) for level in range(len(levels))]
        columns += [column for _, column in part.items()]
        return list(zip(*map(_cells, columns), strict=True))

    return _table([*levels, *value.columns], pick(len(value), rows))


def _cells(column: Any) -> list[Any]:
    is_narrow_float = str(column.dtype) in ("float16", "float32")
    return list(column.to_numpy() if is_narrow_float else column)


def _polars(value: Any, pick: Picker) -> object:
    if _is(value, "polars", "DataFrame"):
        return _table(value.columns, pick(len(value), lambda start, stop: value[start:stop].rows()))
    if _is(value, "polars", "Series"):
        return pick(len(value), lambda start, stop: value[start:stop].to_list())
    return NotImplemented


def _pyarrow(value: Any, pick: Picker) -> object:
    def rows(start: int, stop: int) -> list[Any]:
        return list(zip(*[each.to_pylist() for each in value[start:stop].columns], strict=True))

    if _is(value, "pyarrow", "Table", "RecordBatch"):
        return _table(value.schema.names, pick(len(value), rows))
    if _is(value, "pyarrow", "Array", "ChunkedArray"):
        return pick(len(value), lambda start, stop: value[start:stop].to_pylist())
    return value.as_py() if _is(value, "pyarrow", "Scalar") else NotImplemented


_LIBRARIES = {"numpy": _numpy, "pandas": _pandas, "polars": _polars, "pyarrow": _pyarrow}


def _dump_model(model: Any, fallback: Callable[[Any], object]) -> Any:
    """A pydantic model, under the names that it is read by. `fallback` does what pydantic cannot.

    `by_alias=True` would not do: it writes serialization aliases, which validation does not accept.
    """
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
