"""The model's dataclasses as JSON objects, checked against their annotations on the way in.

This stays within the standard library so that a machine that only measures needs nothing more.
"""

import math
import types
import typing
from collections.abc import Callable
from dataclasses import MISSING, asdict, fields, is_dataclass
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
Reader = Callable[[Any], Any]


def to_record(value: Any) -> dict[str, Any]:
    """Empty values are left out: they are the defaults."""
    return {key: item for key, item in asdict(value).items() if item not in (None, [], {})}


def from_record(cls: Callable[..., T], record: Any) -> T:
    """Unknown keys are passed over, since a later release may add some. Raises ValueError."""
    if not isinstance(record, dict):
        raise ValueError(f"expected an object, found {record!r:.40}")
    values = {}
    for name, read, required in _fields(cls):
        if name in record:
            try:
                values[name] = read(record[name])
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        elif required:
            raise ValueError(f"{name} is missing")
    return cls(**values)


@cache
def _fields(cls: Any) -> list[tuple[str, Reader, bool]]:
    return [
        (item.name, _reader(item.type), item.default is item.default_factory is MISSING)
        for item in fields(cls)
    ]


def _reader(annotation: Any) -> Reader:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is Any:
        return _any
    if is_dataclass(annotation) and isinstance(annotation, type):
        return lambda value: from_record(annotation, value)
    if origin is None:
        return lambda value: _expect(annotation, value)
    if set(arguments) == {int, float, str}:
        return lambda value: _expect(type(value) if type(value) in arguments else str, value)
    inner = _reader(arguments[-1] if origin is dict else arguments[0])
    if origin is types.UnionType or origin is typing.Union:
        return lambda value: None if value is None else inner(value)
    if origin is list:
        return lambda value: [inner(item) for item in _expect(list, value)]
    return lambda value: {key: inner(item) for key, item in _expect(dict, value).items()}


def _any(value: Any) -> Any:
    """Python reads NaN as JSON, but nothing could print it as JSON again."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _any(item)
    elif isinstance(value, float | str):
        _expect(type(value), value)
    return value


def _expect(kind: Any, value: Any) -> Any:
    if type(value) is int and kind in (int, float) and abs(value) < 2**63:
        return kind(value)
    if type(value) is not kind or kind is int or (kind is float and not math.isfinite(value)):
        raise ValueError(f"expected {kind.__name__}, found {value!r:.40}")
    if kind is str:
        value.encode()  # Refuses half a surrogate pair.
    return value
