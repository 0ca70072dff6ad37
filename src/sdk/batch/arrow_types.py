"""Arrow's type for the values of a JSON Schema. What has no one type is kept as JSON text."""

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
_MOST_KEYS = 256  # an object with more is a dictionary, not a record
_DEEPEST = 12
_MOST_FIELDS = 4096  # references can multiply them


def parsed_type(schema: Any) -> Any:
    """Of `parsed` as it is written, which for a pydantic model may differ from how it is read."""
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
            or len(within) > _DEEPEST
            or self._fields > _MOST_FIELDS
        ):
            return JSON
        within = (*within, id(schema))
        if "$ref" in schema:
            return self.of(resolve(self._root, schema["$ref"]), within)
        if options := schema.get("anyOf") or schema.get("oneOf"):
            return _only({self.of(each, within) for each in options if each != {"type": "null"}})
        values = [schema["const"]] if "const" in schema else schema.get("enum", ())
        stated = schema.get("type") or [_NAMES.get(type(value)) for value in values]
        names = {stated} if isinstance(stated, str) else set(stated) - {"null"}
        is_open = schema.get("additionalProperties") or schema.get("patternProperties")
        if names <= {"object"} and schema.get("properties") and not is_open:
            return pyarrow.struct({name: self.of(each, within) for name, each in schema["properties"].items()})
        if names == {"array"} and "prefixItems" not in schema:
            return pyarrow.list_(self.of(schema.get("items"), within))
        return _only({_SCALARS.get(name or "", JSON) for name in names})


def _only(types: set[Any]) -> Any:
    if types == {pyarrow.int64(), pyarrow.float64()}:
        return pyarrow.float64()
    return types.pop() if len(types) == 1 else JSON


def storage_of(kind: Any) -> Any:
    """With plain strings for JSON, which every reader takes."""
    if pyarrow.types.is_struct(kind):
        return pyarrow.struct({each.name: storage_of(each.type) for each in kind})
    if pyarrow.types.is_list(kind):
        return pyarrow.list_(storage_of(kind.value_type))
    return pyarrow.string() if kind == JSON else kind


def fitted(value: Any, kind: Any) -> Any:
    """A value of JSON as one of this type. It raises ValueError rather than lose any of it."""
    if value is None:
        return None
    if kind == JSON:
        return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
    if pyarrow.types.is_struct(kind) and isinstance(value, dict) and value.keys() <= set(kind.names):
        return {each.name: fitted(value.get(each.name), each.type) for each in kind}
    if pyarrow.types.is_list(kind) and isinstance(value, list):
        return [fitted(each, kind.value_type) for each in value]
    if kind == pyarrow.string() and isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if kind == pyarrow.int64() and isinstance(value, int | float) and abs(value) < 2**63 and value == int(value):
        return int(value)
    if kind == pyarrow.float64() and isinstance(value, int | float) and abs(value) < 1e308:
        return float(value)
    if kind == pyarrow.bool_() and isinstance(value, bool):
        return value
    raise ValueError(f"{value!a:.80} does not fit a column of {kind}")


def widened(kind: Any, value: Any) -> Any:
    """A type that holds what `kind` does, and this value of JSON too."""
    if value is None:
        return kind
    is_new = kind == NOTHING
    if isinstance(value, dict) and value and (is_new or pyarrow.types.is_struct(kind)):
        fields = {} if is_new else {each.name: each.type for each in kind}
        fields |= {name: widened(fields.get(name, NOTHING), each) for name, each in value.items()}
        return pyarrow.struct(fields) if len(fields) <= _MOST_KEYS and all(map(str.isprintable, fields)) else JSON
    if isinstance(value, list) and (is_new or pyarrow.types.is_list(kind)):
        return pyarrow.list_(functools.reduce(widened, value, NOTHING if is_new else kind.value_type))
    own = JSON if type(value) is int and abs(value) >= 2**63 else _SCALARS.get(_NAMES.get(type(value), ""), JSON)
    return own if is_new else _only({kind, own})
