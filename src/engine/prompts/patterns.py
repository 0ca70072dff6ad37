"""This module writes regular expressions for the texts of bounded numbers, dates and times.

JSON Schema has no bounds for dates, and llguidance constrains an object's keys only by one pattern.
"""

import calendar
import math
import re
from collections.abc import Iterable
from datetime import date, datetime, time, timedelta

DAYS = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
ANY = r"[\s\S]"
_CHARACTER = r"\\[pP]\{\w+\}|\\[dDsSwWnt\W]|\[(?:\\.|[^\]\[\\])+\]|[^\\()\[\]|?*+{}^$]"
_REPEATED = re.compile(rf"({_CHARACTER})([?*+]|\{{\d+(?:,\d*)?\}})?")
_QUANTIFIERS = {"": "{1}", "?": "{0,1}", "*": "{0,}", "+": "{1,}"}


def any_of(options: Iterable[str]) -> str:
    """Leaves out the empty options, and returns "" if there are no others."""
    joined = "|".join(filter(None, options))
    return joined and f"({joined})"


def _between(low: str, high: str, top: str) -> str:
    """Matches the texts from `low` to `high`. These have the shape of `top`, which has each place's highest digit."""
    if not low:
        return ""
    if low[0] == high[0]:
        return low[0].replace(".", r"\.") + _between(low[1:], high[1:], top[1:])
    first, last, bottom, rest = int(low[0]), int(high[0]), re.sub(r"\d", "0", top[1:]), top[1:]
    if (low[1:], high[1:]) == (bottom, rest):
        return f"[{first}-{last}]" + re.sub(r"\d", r"[0-\g<0>]", rest.replace(".", r"\."))
    middle = _between(f"{first + 1}{bottom}", f"{last - 1}{rest}", top) if last - first > 1 else ""
    return any_of([_between(low, f"{first}{rest}", top), middle, _between(f"{last}{bottom}", high, top)])


def numbers(low: int, high: int, places: int) -> str:
    """Matches the numbers that have `places` decimals, and lie from `low` to `high` in units of the last one."""

    def written(number: int) -> str:
        digits = str(number).zfill(places + 1)
        return f"{digits[:-places]}.{digits[-places:]}" if places else digits

    def unsigned(low: int, high: int) -> str:
        options = []
        while low <= high:
            top = 10 ** max(len(str(low)), places + 1) - 1
            options.append(_between(written(low), written(min(high, top)), written(top)))
            low = top + 1
        return any_of(options)

    negative = unsigned(max(-high, 1), -low)
    return any_of([negative and f"-{negative}", unsigned(max(low, 0), high)])


def dates(first: date, last: date) -> str:
    if first > last:
        return ""
    options = []
    for year in sorted({first.year, last.year}):
        for month in range(1, 13):
            start = max(first, date(year, month, 1))
            end = min(last, date(year, month, calendar.monthrange(year, month)[1]))
            options.append(_between(start.isoformat(), end.isoformat(), "9999-99-99") if start <= end else "")
    if years := range(first.year + 1, last.year):
        options.append(f"{_between(f'{years[0]:04}', f'{years[-1]:04}', '9999')}-({DAYS})")
        leap = any_of(f"{year:04}" for year in years if calendar.isleap(year))
        options.append(leap and f"{leap}-02-29")
    return any_of(options)


def times(first: time, last: time) -> str:
    """Matches whole seconds."""
    return _between(f"{first:%H:%M:%S}", f"{last:%H:%M:%S}", "29:59:59") if first <= last else ""


def datetimes(first: datetime, last: datetime) -> str:
    if first > last:
        return ""
    if first.date() == last.date():
        return f"{first.date()}T{times(first.time(), last.time())}"
    whole_days = dates(first.date() + timedelta(days=1), last.date() - timedelta(days=1))
    return any_of(
        [
            f"{first.date()}T{times(first.time(), time.max)}",
            whole_days and f"{whole_days}T{times(time.min, time.max)}",
            f"{last.date()}T{times(time.min, last.time())}",
        ]
    )


def stripped(shortest: int, longest: int | None) -> str:
    """Matches the texts of these lengths that have no whitespace at either end."""
    options = ["", r"\S"][shortest : None if longest is None else longest + 1]
    if longest is None or longest > 1:
        options.append(rf"\S{ANY}{{{max(shortest - 2, 0)},{'' if longest is None else longest - 2}}}\S")
    return f"({'|'.join(options)})"


def anchored(pattern: str) -> str:
    """Rewrites a pattern that is searched for with ^ and $ around it, unless it has groups or alternatives."""
    if re.search(r"[(|]|\\[AzZ]", pattern):
        return pattern
    start = "" if pattern.startswith("^") else f"^{ANY}*" if pattern else "^"
    return start + pattern + ("" if re.search(r"(?<!\\)\$$", pattern) else f"{ANY}*$")


def with_length(pattern: str, shortest: int, longest: int | None) -> str:
    """Narrows a pattern to the given lengths, if it is a plain sequence of repeated characters.

    Where several parts can vary, each gets an equal share of the length.
    """
    body = anchored(pattern)[1:-1]
    if anchored(pattern) != f"^{body}$" or _REPEATED.sub("", body):
        return pattern
    parts = _REPEATED.findall(body)
    counts = [_QUANTIFIERS.get(quantifier, quantifier)[1:-1].split(",") for _, quantifier in parts]
    least = [int(count[0]) for count in counts]
    most = [int(count[-1]) if count[-1] else math.inf for count in counts]
    for at in reversed(range(len(parts))):
        least[at] = int(min(most[at], least[at] + max(0, shortest - sum(least))))
    if longest is not None:
        spare = max(0, longest - sum(least))
        for done, at in enumerate(sorted(range(len(parts)), key=lambda at: most[at] - least[at])):
            most[at] = min(most[at], least[at] + spare // (len(parts) - done))
            spare -= int(most[at]) - least[at]
    written = (f"{part}{{{a},{'' if b == math.inf else b}}}" for (part, _), a, b in zip(parts, least, most))
    return f"^{''.join(written)}$"
