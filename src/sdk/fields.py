"""Finds a template's field in a row. A dotted name goes into a cell by keys and positions, and never by attributes."""

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..engine.prompts.intake import as_python

ABSENT: Any = object()  # the value of a field that a row lacks


class Field(NamedTuple):
    name: str
    default: str | None = None  # the text for an empty cell


def column_for(name: str, exists: Callable[[str], object]) -> str | None:
    """Returns the longest start of a dotted name that is a column, so a column called `user.name` wins over `user`."""
    while name and not exists(name):
        name = name.rpartition(".")[0]
    return name or None


def find(name: str, exists: Callable[[str], object], cell_of: Callable[[str], Any]) -> Any:
    """Returns a field's value in the row that the two functions describe, or ABSENT."""
    if (column := column_for(name, exists)) is None:
        return ABSENT
    value = cell_of(column)
    for key in name[len(column) :].split(".")[1:]:
        value = _member(value, key)
    return value


def as_plain(value: Any) -> Any:
    return value.to_list() if hasattr(value, "to_list") else as_python(value)  # a list in polars is a Series


def _member(value: Any, key: str) -> Any:
    value = as_plain(value)
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):  # CSV can hold an object only as JSON text
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, Mapping):
        return value.get(key, ABSENT)
    if not isinstance(value, list | tuple):
        return ABSENT
    if key.isdecimal() and len(key) < 10 and int(key) < len(value):
        return value[int(key)]
    pairs = (each for each in value if isinstance(each, tuple) and len(each) == 2)  # as Arrow gives a map
    return next((item for name, item in pairs if name == key), ABSENT)
