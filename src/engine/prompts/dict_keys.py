"""This module rewrites `propertyNames`, which llguidance lacks, as the properties or the pattern that it allows."""

import itertools
import json
import math
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from msgspec import inspect

from ..jobs.grammar_limits import resolve
from . import patterns

Schema = dict[str, Any]

_MOST_LISTED = 128  # numbers, or sets of keys, that are written out one by one
_MOST_PLACES = 4
_LIMITS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_NUMBERS = {"integer": "^-?(0|[1-9][0-9]{0,19})$", "number": r"^-?(0|[1-9][0-9]{0,19})(\.[0-9]{1,20})?$"}
_OCTET = patterns.numbers(0, 255, 0)
_FORMATS = {
    "uuid": "^[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}$",
    "ipv4": rf"^({_OCTET}\.){{3}}{_OCTET}$",
    "ipv6": "^([0-9a-f]{1,4}:){7}[0-9a-f]{1,4}$",
}
_STRUCT_FORMATS = {
    inspect.UUIDType: "uuid",
    inspect.DateType: "date",
    inspect.TimeType: "time",
    inspect.DateTimeType: "date-time",
    inspect.TimeDeltaType: "duration",
    inspect.DecimalType: "decimal",
}


def narrow_keys(schema: Schema, keys: Schema, narrow: Callable[[Schema], Schema]) -> None:
    """Limits an object to the keys that `keys` allows. `narrow` follows a reference and narrows its target."""
    options = list(_options(keys, narrow))
    values = schema.get("additionalProperties", True)
    least, most = schema.get("minProperties", 0), schema.get("maxProperties")
    listed = [_names(option) for option in options]
    names = list(dict.fromkeys(name for each in listed for name in each)) if all(listed) else []
    sizes = range(least, min(len(names), len(names) if most is None else most) + 1)
    if names and not least and most is None and not any(option.keys() & _LIMITS for option in options):
        schema |= {"properties": dict.fromkeys(names, values), "additionalProperties": False}
    elif least > 1 and len(names) <= _MOST_LISTED and 0 < sum(math.comb(len(names), n) for n in sizes) <= _MOST_LISTED:
        # A repeated key counts toward minProperties, so only a list of the sets of keys can enforce that.
        for name in ("additionalProperties", "minProperties", "maxProperties"):
            schema.pop(name, None)
        schema["anyOf"] = [
            {"type": "object", "properties": dict.fromkeys(each, values), "required": list(each)}
            | {"additionalProperties": False}
            for size in sizes
            for each in itertools.combinations(names, size)
        ]
    elif all(found := [_pattern(option) for option in options]):
        pattern = "|".join(map(patterns.anchored, found))
        schema |= {"patternProperties": {pattern: values}, "additionalProperties": False}


def _options(keys: Schema, narrow: Callable[[Schema], Schema]) -> Iterator[Schema]:
    keys = narrow(keys)
    for part in keys.pop("allOf", []):
        keys = part | keys
    if "anyOf" in keys:
        for option in keys["anyOf"]:
            yield from _options(option, narrow)
    elif keys.get("type") != "null":  # no key is read as None
        yield keys


def _names(keys: Schema) -> list[str]:
    """Returns every key that the schema allows, or nothing if there are too many."""
    if values := [keys["const"]] if "const" in keys else keys.get("enum"):
        return [each if isinstance(each, str) else json.dumps(each) for each in values]
    if keys.get("type") == "boolean":
        return ["true", "false"]
    if keys.get("type") == "integer" or "multipleOf" in keys:
        step = Fraction(str(keys.get("multipleOf", 1)))
        low, high = _steps(keys, step)
        if high - low < _MOST_LISTED:
            return [str(n * step if step.denominator == 1 else float(n * step)) for n in range(low, high + 1)]
    return []


def _steps(keys: Schema, step: Fraction) -> tuple[int, int]:
    """Returns the least and the greatest number of steps that are within the schema's bounds."""
    bounds = {name: Fraction(str(keys[name])) / step for name in _LIMITS & keys.keys()}
    far = 10 ** (20 if keys.get("type") == "integer" else 15)  # a float keeps fifteen digits
    low = max(math.ceil(bounds.get("minimum", -far)), math.floor(bounds.get("exclusiveMinimum", -far)) + 1, 1 - far)
    high = min(math.floor(bounds.get("maximum", far)), math.ceil(bounds.get("exclusiveMaximum", far)) - 1, far - 1)
    return low, high


def _pattern(keys: Schema) -> str:
    """Returns the pattern of the keys that the schema allows, or "" for any key."""
    kind = keys.get("type", "")
    if names := _names(keys):
        return f"^({'|'.join(map(_escaped, names))})$"
    if kind in _NUMBERS and keys.keys() & _LIMITS:
        steps = enumerate(Fraction(1, 10**places) for places in range(1 if kind == "integer" else _MOST_PLACES + 1))
        multiple = Fraction(str(keys.get("multipleOf", 0)))
        fitting = [(places, step) for places, step in steps if not (multiple and step % multiple)] or [(0, Fraction(1))]
        found = patterns.any_of(patterns.numbers(*_steps(keys, step), places) for places, step in fitting)
        return found and f"^{found}$"
    pattern: str = _NUMBERS.get(kind) or _FORMATS.get(keys.get("format", "")) or keys.get("pattern", "")
    if keys.get("minLength") or "maxLength" in keys:
        return patterns.with_length(pattern, keys.get("minLength", 0), keys.get("maxLength"))
    return pattern


def _escaped(text: str) -> str:
    """Escapes only what Rust's regular expressions let one escape."""
    return re.sub(r"[][(){}?*+|^$.\\]", r"\\\g<0>", text)


def describe_struct_keys(kind: inspect.Type, schema: Any, root: Schema, seen: set[tuple[int, int]]) -> None:
    """Adds `propertyNames` for the dictionary keys that are not strings, which msgspec's own schema leaves out."""
    if not isinstance(schema, dict) or (id(kind), id(schema)) in seen:
        return
    seen.add((id(kind), id(schema)))
    inner: list[tuple[inspect.Type, Any]] = []
    if isinstance(kind, inspect.Metadata):
        inner = [(kind.type, schema)]
    elif "$ref" in schema or "anyOf" in schema:
        inner = [(kind, each) for each in schema.get("anyOf") or [resolve(root, schema["$ref"])]]
    elif isinstance(kind, inspect.UnionType):
        inner = [(each, schema) for each in kind.types]
    elif isinstance(kind, inspect.DictType) and schema.get("type") == "object" and "properties" not in schema:
        if keys := _struct_keys(kind.key_type):
            schema["propertyNames"] = keys
        inner = [(kind.value_type, schema.get("additionalProperties"))]
    elif isinstance(kind, inspect.CollectionType):
        inner = [(kind.item_type, schema.get("items"))]
    elif isinstance(kind, inspect.TupleType):
        inner = list(zip(kind.item_types, schema.get("prefixItems", ())))
    elif (fields := getattr(kind, "fields", ())) and schema.get("title", "").startswith(kind.cls.__name__):  # type: ignore[attr-defined]
        inner = [(field.type, schema.get("properties", {}).get(field.encode_name)) for field in fields]
        inner += zip((field.type for field in fields), schema.get("prefixItems", [])[-len(fields) :])
    for each, part in inner:
        describe_struct_keys(each, part, root, seen)


def _struct_keys(kind: inspect.Type) -> Schema:
    if isinstance(kind, inspect.Metadata):
        return _struct_keys(kind.type)
    if isinstance(kind, inspect.IntType | inspect.FloatType):
        limits = {name: getattr(kind, name) for name in ("ge", "gt", "le", "lt", "multiple_of")}
        given = {name: value for name, value in limits.items() if value is not None}
        return {"type": "integer" if isinstance(kind, inspect.IntType) else "number", **given}
    return {"type": "string", "format": _STRUCT_FORMATS[type(kind)]} if type(kind) in _STRUCT_FORMATS else {}
