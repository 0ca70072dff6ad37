"""This module derives a Python type's JSON Schema, narrowed so that the type accepts every value the schema allows.

Rules that a grammar can't enforce, such as uniqueness, are dropped here and left to the type's own validation.
"""

import functools
import math
import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from typing import Any, NamedTuple

import msgspec
import msgspec.inspect
from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from ...errors import InvalidRequest
from ..jobs.grammar_limits import resolve
from . import patterns
from .dict_keys import Schema, describe_struct_keys, narrow_keys

_HEX = "[0-9a-f]"
_LEAP_YEAR = "[1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_DATE = f"([1-9][0-9]{{3}}-({patterns.DAYS})|({_LEAP_YEAR})-02-29)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,6})?"
_ZONE = "(Z|[+-](0[0-9]|1[0-4]):[0-5][0-9])"
_CLOCK = r"T([0-9]{1,4}H([0-9]{1,4}M)?([0-9]{1,4}S)?|[0-9]{1,4}M([0-9]{1,4}S)?|[0-9]{1,4}(\.[0-9]{1,6})?S)"
_HOST = r"([a-z0-9]{1,30}(-[a-z0-9]{1,30})?\.){1,4}[a-z]{2,12}"
_DIGITS = "(0|[1-9][0-9]{0,19})"
_OCTET = patterns.numbers(0, 255, 0)
_REAL = rf"{_DIGITS}(\.[0-9]{{1,20}})?"
_PATTERNS = {
    "date": _DATE,
    "time": f"{_TIME}{_ZONE}?",
    "date-time": f"{_DATE}T{_TIME}{_ZONE}?",
    "aware-date-time": f"{_DATE}T{_TIME}{_ZONE}",
    "naive-date-time": f"{_DATE}T{_TIME}",
    "duration": f"P([0-9]{{1,5}}D({_CLOCK})?|{_CLOCK})",
    "uri": rf"https?://{_HOST}(:[1-9][0-9]{{0,3}})?([/?#][a-zA-Z0-9._~/?#=&%+:@-]{{0,400}})?",
    "email": rf"[a-zA-Z0-9_+-]{{1,20}}(\.[a-zA-Z0-9_+-]{{1,20}}){{0,2}}@{_HOST}",
    "decimal": f"-?{_REAL}",
    "complex": f"-?{_REAL}(j|[+-]{_REAL}j)?",
    "ipv4interface": rf"({_OCTET}\.){{3}}{_OCTET}(/{patterns.numbers(0, 32, 0)})?",
    "fraction": f"-?{_DIGITS}(/[1-9][0-9]{{0,19}})?",
    "base64": "([a-zA-Z0-9+/]{4})*",
    "binary": "[ -~]*",  # ASCII only, because its length limits count bytes
    **{f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}" for n in range(1, 9)},
}
_KNOWN_FORMATS = {"uuid": "uuid", "ipv4": "ipv4", "ipv6": "ipv6", "ipvanyaddress": "ipv4", "hostname": "hostname"}
_UNENFORCED = ("uniqueItems", "contentEncoding", "contentMediaType", "contentSchema", "not", "discriminator")
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bBZ]|\(\?P=")
_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}
# pydantic gives a limit these names when it follows a validator or applies to a union, whatever the value's type.
_LOOSE_LIMITS = {**_BOUNDS, "multiple_of": "multipleOf", "min_length": "minLength", "max_length": "maxLength"}
_SIZES = {"array": "Items", "object": "Properties"}
_DAY, _SECOND = timedelta(days=1), timedelta(seconds=1)
_FIRST, _LAST = datetime(1000, 1, 1), datetime(9999, 12, 30)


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

    def str_schema(self, schema: Any) -> Schema:
        written = super().str_schema(schema)
        strips = schema.get("strip_whitespace", self._config.str_strip_whitespace)
        least, most = written.get("minLength", 0), written.get("maxLength")
        if strips and (least or "pattern" in written):  # these are checked after stripping
            written["allOf"] = [{"pattern": f"^{patterns.stripped(least, most)}$"}]
        return written

    def complex_schema(self, schema: Any) -> Schema:
        return {"type": "string", "format": "complex"}

    def fraction_schema(self, schema: Any) -> Schema:
        return {"type": "string", "format": "fraction"}

    def date_schema(self, schema: Any) -> Schema:
        now = {"past": {"lt": date.today()}, "future": {"gt": date.today()}}.get(schema.get("now_op"), {})
        if not (bounds := _bounds(now | schema, _DAY, lambda day: datetime.combine(day, time.min))):
            return super().date_schema(schema)
        return _matching(patterns.dates(bounds[0].date(), bounds[1].date()), "date")

    def time_schema(self, schema: Any) -> Schema:
        whole_day = {"ge": time.min, "le": time.max}
        if not schema.keys() & _BOUNDS.keys():
            return super().time_schema(schema)
        first, last = _bounds(whole_day | schema, _SECOND, lambda clock: datetime.combine(_FIRST, clock, None))
        return _matching(patterns.times(first.time(), last.time()), "time")

    def datetime_schema(self, schema: Any) -> Schema:
        kind = schema.get("tz_constraint")
        name = f"{kind}-date-time" if kind in ("aware", "naive") else "date-time"
        # The present moves on while a grammar is cached, so the day's own hours are left to validation.
        today = datetime.combine(date.today(), time.min)
        now = {"past": {"lt": today + _DAY}, "future": {"ge": today}}.get(schema.get("now_op"), {})
        if not (bounds := _bounds(now | schema, _SECOND, _in_utc)):
            return {"type": "string", "format": name}
        zone = {"aware": _ZONE, "naive": ""}.get(kind, f"{_ZONE}?")
        pattern = patterns.datetimes(*bounds)
        if pattern and zone and any(schema[key].tzinfo for key in schema.keys() & _BOUNDS.keys()):
            inner = patterns.datetimes(bounds[0] + _DAY, bounds[1] - _DAY)  # here no zone can cross a bound
            return _matching(patterns.any_of([f"{pattern}Z", inner and inner + zone]), name)
        return _matching(pattern and pattern + zone, name)

    def url_schema(self, schema: Any) -> Schema:
        schemes = "|".join(map(re.escape, schema.get("allowed_schemes") or ("http", "https")))
        return {"type": "string", "pattern": f"^{_PATTERNS['uri'].replace('https?', f'({schemes})')}$"}

    def json_schema(self, schema: Any) -> Schema:
        raise InvalidRequest(
            "A grammar can't enforce pydantic's Json type, which is JSON inside a string. Use T in place of Json[T]."
        )

    def arguments_schema(self, schema: Any) -> Schema:
        for argument in () if schema.get("validate_by_name") else schema["arguments_schema"]:
            if isinstance(alias := argument.get("alias"), list):  # a function's schema shows no AliasChoices either
                raise _unshown(alias)
        return super().arguments_schema(schema)

    def generate_inner(self, schema: Any) -> Schema:
        alias, config = schema.get("validation_alias"), self._config.config_dict
        is_path = isinstance(alias, list) and not any(isinstance(path, list) and len(path) == 1 for path in alias)
        if is_path and not (config.get("validate_by_name") or config.get("populate_by_name")):
            raise _unshown(alias)
        written = super().generate_inner(schema)
        if "keys_schema" in schema and written.get("type") == "object":  # any kind of dictionary
            for values in written.pop("patternProperties", {}).values():
                written["additionalProperties"] = values
            written["propertyNames"] = self.generate_inner(schema["keys_schema"])
        return written


def _unshown(alias: list[Any]) -> InvalidRequest:
    """For such an alias, pydantic's JSON Schema has the field's own name, which validation doesn't read."""
    spelled = f"{'AliasChoices' if isinstance(alias[0], list) else 'AliasPath'}({', '.join(map(repr, alias))})"
    return InvalidRequest(
        f"A field is read only through {spelled}, which its JSON Schema doesn't describe. Use a plain alias or a "
        "nested model, or set validate_by_name=True."
    )


def _in_utc(moment: datetime) -> datetime:
    return moment.astimezone(timezone.utc).replace(tzinfo=None) if moment.tzinfo else moment


def _bounds(schema: Schema, step: timedelta, convert: Callable[[Any], datetime]) -> list[datetime]:
    """Returns the first and last whole `step` within the bounds of a date or time, or nothing if it has none."""
    first, last = _FIRST, _LAST
    for key in schema.keys() & _BOUNDS.keys():
        moment = min(max(convert(schema[key]), _FIRST - _DAY), _LAST + _SECOND)
        whole = moment.replace(microsecond=0)
        if key in ("ge", "gt"):
            first = max(first, whole + step if key == "gt" or whole < moment else whole)
        else:
            last = min(last, whole - step if key == "lt" and whole == moment else whole)
    return [first, last] if schema.keys() & _BOUNDS.keys() else []


def _matching(pattern: str, format: str) -> Schema:
    """Bounds so close that no text of the pattern fits between them are left to validation."""
    return {"type": "string", "pattern": f"^{pattern}$"} if pattern else {"type": "string", "format": format}


def is_struct(kind: Any) -> bool:
    """Returns whether the type is a msgspec struct, or has one as a direct type argument."""
    parts = (kind, *getattr(kind, "__args__", ()))
    return any(isinstance(each, type) and issubclass(each, msgspec.Struct) for each in parts)


def from_type(kind: Any) -> Typed:
    return _from_type(kind, date.today())


@functools.lru_cache(maxsize=256)
def _from_type(kind: Any, today: date) -> Typed:
    """`today` is part of the cache's key, since a past or future date depends on it."""
    if is_struct(kind):
        exact = msgspec.json.schema(kind)
        describe_struct_keys(msgspec.inspect.type_info(kind), exact, exact, set())
        return Typed(msgspec.json.schema(kind), _narrow(exact, exact), msgspec.json.Decoder(kind).decode)
    return from_adapter(TypeAdapter(kind))


def from_adapter(adapter: "TypeAdapter[Any]") -> Typed:
    exact = adapter.json_schema(schema_generator=_Exact)
    return Typed(adapter.json_schema(), _narrow(exact, exact), adapter.validate_json)


def _narrow(schema: Any, root: Schema) -> Any:
    if not isinstance(schema, dict):
        return [_narrow(each, root) for each in schema] if isinstance(schema, list) else schema
    result = {str(_LOOSE_LIMITS.get(name, name)): value for name, value in schema.items() if name not in _UNENFORCED}
    _narrow_limits(result)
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
        keys = result.pop("propertyNames")
        narrow_keys(result, keys, lambda each: _narrow(resolve(root, each.get("$ref")) or each, root))
    return result


def _narrow_limits(schema: Schema) -> None:
    """Moves a union's limits into its members, and gives each limit the keyword that applies to the value's type."""
    names = [name for name in _LOOSE_LIMITS.values() if name in schema]
    if "anyOf" in schema:
        limits = {name: schema.pop(name) for name in names}
        schema["anyOf"] = [limits | each for each in schema["anyOf"]]
        return
    kind = str(schema.get("type"))
    for name in names:
        if name.endswith("Length") and kind in _SIZES:
            schema[name.replace("Length", _SIZES[kind])] = schema.pop(name)
        elif not isinstance(schema[name], int | float) or not math.isfinite(schema[name]):
            del schema[name]  # JSON Schema has only finite numbers as bounds


def _narrow_format(schema: Schema, name: str | None) -> None:
    schema.pop("format", None)
    if name in _PATTERNS:
        schema.setdefault("pattern", f"^{_PATTERNS[name]}$")
    elif name in _KNOWN_FORMATS:
        schema["format"] = _KNOWN_FORMATS[name]
