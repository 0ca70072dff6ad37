"""This module derives a Python type's JSON Schema, narrowed so that the type accepts every value the schema allows.

Rules that a grammar can't enforce, such as uniqueness, are dropped here and left to the type's own validation.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from ..jobs.grammar_limits import resolve

Schema = dict[str, Any]

_HEX = "[0-9a-f]"
_DAYS = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = "[1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_DATE = f"([1-9][0-9]{{3}}-({_DAYS})|({_LEAP_YEAR})-02-29)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,6})?"
_ZONE = "(Z|[+-](0[0-9]|1[0-4]):[0-5][0-9])"
_CLOCK = r"T([0-9]{1,4}H([0-9]{1,4}M)?([0-9]{1,4}S)?|[0-9]{1,4}M([0-9]{1,4}S)?|[0-9]{1,4}(\.[0-9]{1,6})?S)"
_HOST = r"([a-z0-9]{1,30}(-[a-z0-9]{1,30})?\.){1,4}[a-z]{2,12}"
_DIGITS = "(0|[1-9][0-9]{0,19})"
_PATTERNS = {
    "date": _DATE,
    "time": f"{_TIME}{_ZONE}?",
    "date-time": f"{_DATE}T{_TIME}{_ZONE}?",
    "aware-date-time": f"{_DATE}T{_TIME}{_ZONE}",
    "naive-date-time": f"{_DATE}T{_TIME}",
    "duration": f"P([0-9]{{1,5}}D({_CLOCK})?|{_CLOCK})",
    "uri": rf"https?://{_HOST}(:[1-9][0-9]{{0,3}})?([/?#][a-zA-Z0-9._~/?#=&%+:@-]{{0,400}})?",
    "email": rf"[a-zA-Z0-9_+-]{{1,20}}(\.[a-zA-Z0-9_+-]{{1,20}}){{0,2}}@{_HOST}",
    "decimal": rf"-?{_DIGITS}(\.[0-9]{{1,20}})?",
    "fraction": f"-?{_DIGITS}(/[1-9][0-9]{{0,19}})?",
    "base64": "([a-zA-Z0-9+/]{4})*",
    "binary": "[ -~]*",  # ASCII only, because its length limits count bytes
    **{f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}" for n in range(1, 9)},
}
_KNOWN_FORMATS = {"uuid": "uuid", "ipv4": "ipv4", "ipv6": "ipv6", "ipvanyaddress": "ipv4", "hostname": "hostname"}
_UNENFORCED = ("uniqueItems", "contentEncoding", "contentMediaType", "contentSchema", "not", "discriminator")
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bBZ]|\(\?P=")
_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}


class Typed(NamedTuple):
    shown: Schema  # the schema exactly as pydantic or msgspec generates it
    enforced: Schema
    parse: Callable[[str], Any]


class _Exact(GenerateJsonSchema):
    """This generator adds the restrictions that pydantic validates but omits from its own schemas."""

    def decimal_schema(self, schema: Any) -> Schema:
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        if digits is not None and places is None:
            places = digits // 2
        bounds = {name: float(schema[key]) for key, name in _BOUNDS.items() if key in schema}
        if not bounds and "multiple_of" not in schema:
            whole = 20 if digits is None else digits - places
            before = f"(0|[1-9][0-9]{{0,{whole - 1}}})" if whole > 0 else "0"
            after = "" if places == 0 else rf"(\.[0-9]{{1,{places or 20}}}){'?' if whole > 0 else ''}"
            return {"type": "string", "pattern": f"^-?{before}{after}$"}
        # A JSON number is parsed as a float first, which keeps only fifteen digits.
        places = 4 if places is None else min(places, 4)
        size = 10.0 ** min(11, 11 if digits is None else digits - (schema.get("decimal_places") or places))
        step = float(schema.get("multiple_of", 10.0**-places))
        return {
            "allOf": [
                {"type": "number", "multipleOf": step, **bounds},
                {"exclusiveMinimum": -size, "exclusiveMaximum": size},
            ]
        }

    def datetime_schema(self, schema: Any) -> Schema:
        zone = schema.get("tz_constraint")
        return {"type": "string", "format": f"{zone}-date-time" if zone in ("aware", "naive") else "date-time"}

    def url_schema(self, schema: Any) -> Schema:
        schemes = "|".join(map(re.escape, schema.get("allowed_schemes") or ("http", "https")))
        return {"type": "string", "pattern": f"^{_PATTERNS['uri'].replace('https?', f'({schemes})')}$"}

    def dict_schema(self, schema: Any) -> Schema:
        written = super().dict_schema(schema)
        keys = schema.get("keys_schema", {})
        if keys.get("type") in ("int", "float", "bool", "date", "uuid"):
            written["propertyNames"] = self.generate_inner(keys)
        return written


def is_struct(kind: Any) -> bool:
    """Returns whether the type is a msgspec struct, or has one as a direct type argument."""
    parts = (kind, *getattr(kind, "__args__", ()))
    return any(isinstance(each, type) and issubclass(each, msgspec.Struct) for each in parts)


@functools.lru_cache(maxsize=256)
def from_type(kind: Any) -> Typed:
    if is_struct(kind):
        schema = msgspec.json.schema(kind)
        return Typed(schema, _narrow(schema, schema), msgspec.json.Decoder(kind).decode)
    return from_adapter(TypeAdapter(kind))


def from_adapter(adapter: "TypeAdapter[Any]") -> Typed:
    exact = adapter.json_schema(schema_generator=_Exact)
    return Typed(adapter.json_schema(), _narrow(exact, exact), adapter.validate_json)


def _narrow(schema: Any, root: Schema) -> Any:
    if not isinstance(schema, dict):
        return [_narrow(each, root) for each in schema] if isinstance(schema, list) else schema
    result = {name: value for name, value in schema.items() if name not in _UNENFORCED}
    for name in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
        if name in result:
            result[name] = _narrow(result[name], root)
    for name in ("$defs", "properties", "patternProperties"):
        if name in result:
            result[name] = {key: _narrow(each, root) for key, each in result[name].items()}
    if "oneOf" in result:
        result["anyOf"] = result.pop("oneOf")
    if tag := schema.get("discriminator", {}).get("propertyName"):
        # A discriminator may have a default, but the union needs it to tell which member is meant.
        result["anyOf"] = [{"allOf": [each, {"required": [tag]}]} for each in result["anyOf"]]
    if "properties" in result:
        result.setdefault("additionalProperties", False)  # the type would only discard them
    if _NOT_REGULAR.search(result.get("pattern", "")):
        del result["pattern"]
    _narrow_format(result, "base64" if schema.get("contentEncoding") == "base64" else schema.get("format"))
    if "propertyNames" in result:
        _narrow_keys(result, result.pop("propertyNames"), root)
    return result


def _narrow_format(schema: Schema, name: str | None) -> None:
    schema.pop("format", None)
    if name in _PATTERNS:
        schema.setdefault("pattern", f"^{_PATTERNS[name]}$")
    elif name in _KNOWN_FORMATS:
        schema["format"] = _KNOWN_FORMATS[name]


def _narrow_keys(schema: Schema, keys: Schema, root: Schema) -> None:
    keys = _narrow(resolve(root, keys.get("$ref")) or keys, root)
    values = schema.get("additionalProperties", True)
    schema.pop("minProperties", None)  # a repeated key would be counted twice
    patterns = {"integer": f"^-?{_DIGITS}$", "number": f"^{_PATTERNS['decimal']}$", "boolean": "^(true|false)$"}
    pattern = f"^{_PATTERNS['uuid4']}$" if keys.get("format") == "uuid" else keys.get("pattern")
    if names := [keys["const"]] if "const" in keys else keys.get("enum"):
        schema.pop("maxProperties", None)
        schema |= {"properties": dict.fromkeys(map(str, names), values), "additionalProperties": False}
    elif pattern := pattern or patterns.get(keys.get("type", "")):
        schema |= {"patternProperties": {pattern: values}, "additionalProperties": False}
