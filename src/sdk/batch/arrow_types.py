"""Chooses Arrow types for JSON values and JSON Schemas. A value with no single type is stored as JSON text."""

import functools
import json
from collections.abc import Mapping
from typing import Any

import pyarrow
from pydantic import TypeAdapter

from ...engine.jobs.grammar_limits import resolve
from ...engine.prompts.structured_output import json_schema
from ...engine.prompts.typed_schemas import is_struct

JSON, NOTHING = pyarrow.json_(), pyarrow.null()
_SCALARS = {
    "string": pyarrow.string(),
    "integer": pyarrow.int64(),
    "number": pyarrow.float64(),
    "boolean": pyarrow.bool_(),
}
_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_SMALL_INTEGER = pyarrow.int32()  # stands for an int64 column whose values would be exact as floats too
_MAX_KEYS = 256  # an object with more is a dictionary, not a record
_MAX_DEPTH = 12
_MAX_FIELDS = 4096  # in all, since references can multiply a schema's fields


def parsed_type(schema: Any) -> Any:
    """Returns the type of the `parsed` column. A pydantic model is described as it serializes, not as it validates."""
    described = json_schema(schema).shown
    if not isinstance(schema, str | Mapping) and not is_struct(schema):
        described = TypeAdapter(schema).json_schema(mode="serialization", by_alias=False)
    return _Types(described).of(described, ())


class _Types:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._fields = 0

    def of(self, schema: Any, within: tuple[int, ...]) -> Any:
        self._fields += 1
        if (
            not isinstance(schema, dict)
            or id(schema) in within
            or len(within) > _MAX_DEPTH
            or self._fields > _MAX_FIELDS
        ):
            return JSON
        within = (*within, id(schema))
        if "$ref" in schema:
            return self.of(resolve(self._root, schema["$ref"]), within)
        if options := schema.get("anyOf") or schema.get("oneOf"):
            return _common_type({self.of(each, within) for each in options if each != {"type": "null"}})
        values = [schema["const"]] if "const" in schema else schema.get("enum", ())
        stated = schema.get("type") or [_NAMES.get(type(value)) for value in values]
        names = {stated} if isinstance(stated, str) else set(stated) - {"null"}
        is_open = schema.get("additionalProperties") or schema.get("patternProperties")
        if names <= {"object"} and schema.get("properties") and not is_open:
            return pyarrow.struct({name: self.of(each, within) for name, each in schema["properties"].items()})
        if names == {"array"} and "prefixItems" not in schema:
            return pyarrow.list_(self.of(schema.get("items"), within))
        return _common_type({_SCALARS.get(name or "", JSON) for name in names})


def _common_type(types: set[Any]) -> Any:
    if types == {pyarrow.int64(), pyarrow.float64()}:
        return pyarrow.float64()
    return types.pop() if len(types) == 1 else JSON


def storage_of(kind: Any) -> Any:
    """Replaces Arrow's JSON extension type with plain strings, which every Parquet reader accepts."""
    if pyarrow.types.is_struct(kind):
        return pyarrow.struct({each.name: storage_of(each.type) for each in kind})
    if pyarrow.types.is_list(kind):
        return pyarrow.list_(storage_of(kind.value_type))
    return {JSON: pyarrow.string(), _SMALL_INTEGER: pyarrow.int64()}.get(kind, kind)


def convert(value: Any, kind: Any) -> Any:
    """Converts a JSON value for a column of this type, and raises ValueError rather than lose data."""
    if value is None:
        return None
    if kind == JSON:
        return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
    if pyarrow.types.is_struct(kind) and isinstance(value, dict) and value.keys() <= set(kind.names):
        return {each.name: convert(value.get(each.name), each.type) for each in kind}
    if pyarrow.types.is_list(kind) and isinstance(value, list):
        return [convert(each, kind.value_type) for each in value]
    if kind == pyarrow.string() and isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if (
        kind in (_SMALL_INTEGER, pyarrow.int64())
        and isinstance(value, int | float)
        and abs(value) < 2**63
        and value == int(value)
    ):
        return int(value)
    if kind == pyarrow.float64() and (isinstance(value, float) or (isinstance(value, int) and abs(value) < 1e308)):
        return float(value)
    if kind == pyarrow.bool_() and isinstance(value, bool):
        return value
    raise ValueError(f"{value!a:.80} does not fit a column of {kind}")


def widen(kind: Any, value: Any) -> Any:
    """Returns a type that holds everything that `kind` does, and this JSON value too."""
    if value is None:
        return kind
    is_new = kind == NOTHING
    if isinstance(value, dict) and value and (is_new or pyarrow.types.is_struct(kind)):
        fields = {} if is_new else {each.name: each.type for each in kind}
        fields |= {name: widen(fields.get(name, NOTHING), each) for name, each in value.items()}
        return pyarrow.struct(fields) if len(fields) <= _MAX_KEYS and all(map(str.isprintable, fields)) else JSON
    if isinstance(value, list) and (is_new or pyarrow.types.is_list(kind)):
        return pyarrow.list_(functools.reduce(widen, value, NOTHING if is_new else kind.value_type))
    own = _SCALARS.get(_NAMES.get(type(value), ""), JSON)
    if type(value) is int:
        own = _SMALL_INTEGER if abs(value) <= 2**53 else own if abs(value) < 2**63 else JSON
    if is_new or kind == own:
        return own
    other = own if kind == _SMALL_INTEGER else kind if own == _SMALL_INTEGER else JSON
    return other if other in (pyarrow.int64(), pyarrow.float64()) else JSON
