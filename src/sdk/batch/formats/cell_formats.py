"""How job format 5 turns a workbook's cell into the text that a spreadsheet shows, by the cell's number format.

Separators and the names of months are those of US English, since a file does not say which locale showed it.
"""

import operator
import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache
from itertools import pairwise
from typing import Any

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+(?:\.0+)?|.', re.I | re.S)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?\d+(?:\.\d+)?)\]")
_COMPARISONS = {
    "<=": operator.le, ">=": operator.ge, "<>": operator.ne, "<": operator.lt, ">": operator.gt, "=": operator.eq,
}  # fmt: skip
_ESCAPE = re.compile(r"_x(00[01][0-9A-Fa-f])_")  # a control character, which XML can't hold
_DIGITS = ("0", "#", "?")
_MAX_FORMAT = 255  # characters, as in Excel
_EXACT = Context(prec=1024, rounding=ROUND_HALF_UP)
_MONTHS = (
    "January", "February", "March", "April", "May", "June", "July", "August", "September", "October", "November",
    "December",
)  # fmt: skip
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_DAY_ZERO = datetime(1899, 12, 30)
# Each computer shows these two built-in formats in its own order of day and month, so they are read as ISO 8601.
_LOCAL_FORMATS = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
# openpyxl's copy of the built-in accounting format lacks its semicolons.
_ACCOUNTING = (r'_("$"* #,##0.00_)', r'_("$"* \(#,##0.00\)', '_("$"* "-"??_)', "_(@_)")
_MENDED_FORMATS = _LOCAL_FORMATS | {"".join(_ACCOUNTING): ";".join(_ACCOUNTING)}

_Section = tuple[str, ...]


def shown(value: Any, number_format: str) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        text = _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value)
        return "".join(text if token == "@" else _literal(token) for token in _text_section(number_format))
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    sections = _sections(number_format)
    if isinstance(value, int | float):
        return _number(Decimal(value if isinstance(value, int) else f"{value:.15g}"), sections).strip()
    if _is_general(sections[0]):
        return str(value).removesuffix(" 00:00:00")
    return _moment(value, sections[0]).strip()


@lru_cache(maxsize=1024)
def _sections(number_format: str) -> tuple[_Section, ...]:
    return tuple(each for each in _split(number_format)[:3] if "@" not in each) or (("General",),)


@lru_cache(maxsize=1024)
def _text_section(number_format: str) -> _Section:
    return next((each for each in _split(number_format) if "@" in each), ("@",))


def _split(number_format: str) -> list[_Section]:
    number_format = _MENDED_FORMATS.get(number_format, number_format)
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format if 0 < len(number_format) <= _MAX_FORMAT else "General"):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return list(map(tuple, sections))


def _is_general(section: _Section) -> bool:
    return any(token.lower() == "general" for token in section)


def _literal(token: str) -> str:
    if token.startswith("[$"):  # a currency's symbol, and then a locale
        return token[2:-1].partition("-")[0]
    if len(token) > 1 and token[0] in "[_*":  # a colour, a condition, or padding
        return ""
    return token[1:] if token[0] == "\\" else token.strip('"')


def _choose(number: Decimal, sections: tuple[_Section, ...]) -> tuple[_Section, bool]:
    """Returns the section for a number, and whether a minus sign goes before what that section shows."""
    conditions = [next(filter(None, map(_CONDITION.fullmatch, section)), None) for section in sections]
    if any(conditions):
        for section, condition in zip(sections, conditions):
            if not condition or _COMPARISONS[condition[1]](number, Decimal(condition[2])):
                is_for_negatives = condition and condition[1] in ("<", "<=") and Decimal(condition[2]) <= 0
                return section, number < 0 and not is_for_negatives
        return ("General",), number < 0
    if number < 0 and len(sections) > 1:
        return sections[1], False
    return sections[2 if number == 0 and len(sections) > 2 else 0], number < 0


def _number(number: Decimal, sections: tuple[_Section, ...]) -> str:
    if not number.is_finite():
        return str(number)
    section, is_signed = _choose(number, sections)
    if "/" in section:  # a fraction is read as its decimal value
        section, is_signed = ("General",), number < 0
    size = number.copy_abs()
    if _is_general(section):
        # A column's width decides where a spreadsheet turns to an exponent. A long id must keep all its digits.
        plain = f"{size:f}" if -10 < size.adjusted() < 21 else f"{size:E}"
        text = "".join(plain if token.lower() == "general" else _literal(token) for token in section)
    elif marker := next((token for token in section if token.lower() in ("e+", "e-")), None):
        text = _scientific(size, section, marker)
    else:
        text = _fixed(size.scaleb(2 * section.count("%"), _EXACT), section)
    return f"-{text.lstrip()}" if is_signed and re.search("[1-9]", text) else text


def _scientific(size: Decimal, section: _Section, marker: str) -> str:
    mantissa, power = section[: section.index(marker)], section[section.index(marker) + 1 :]
    whole, fraction = _around_point(mantissa)
    step, places = max(1, _count_digits(whole)), _count_digits(fraction)
    exponent = size.adjusted() // step * step if size else 0
    if _rounded(size.scaleb(-exponent, _EXACT), places) >= 10**step:
        exponent += step
    sign = "-" if exponent < 0 else marker[1].strip("-")
    return _fixed(size.scaleb(-exponent, _EXACT), mantissa) + marker[0] + sign + _fixed(Decimal(abs(exponent)), power)


def _around_point(section: _Section) -> tuple[_Section, _Section]:
    point = section.index(".") if "." in section else len(section)
    return section[:point], section[point:]


def _count_digits(tokens: _Section) -> int:
    return sum(token in _DIGITS for token in tokens)


def _rounded(size: Decimal, places: int) -> Decimal:
    return size.quantize(Decimal(f"1e-{places}"), context=_EXACT)


def _fixed(size: Decimal, section: _Section) -> str:
    """A comma among the digits groups them in threes, and each comma after them divides by a thousand."""
    places = [at for at, token in enumerate(section) if token in _DIGITS]
    if not places:
        return "".join(map(_literal, section))
    end = places[-1] + 1
    while section[end : end + 1] == (",",):
        size, end = size.scaleb(-3, _EXACT), end + 1
    is_grouped = "," in section[places[0] : places[-1]]
    kept = tuple(token for at, token in enumerate(section) if token != "," or not places[0] < at < end)
    whole, fraction = _around_point(kept)
    before, _, after = f"{_rounded(size, _count_digits(fraction)):f}".partition(".")
    return _whole_part(before.lstrip("0"), whole, is_grouped) + _fraction_part(after.rstrip("0"), fraction)


def _whole_part(digits: str, tokens: _Section, is_grouped: bool) -> str:
    """The placeholders are filled from the right, and the first takes all the digits that are left."""
    if "0" in tokens:
        digits = digits.zfill(_count_digits(tokens[tokens.index("0") :]))
    left = [digit + "," * (is_grouped and at > 0 and at % 3 == 0) for at, digit in enumerate(reversed(digits))]
    left.reverse()
    if not _count_digits(tokens):
        tokens = (*tokens, "#")
    first = next(at for at, token in enumerate(tokens) if token in _DIGITS)
    pieces = []
    for at, token in reversed(list(enumerate(tokens))):
        if token not in _DIGITS:
            pieces.append(_literal(token))
        elif left:
            pieces.append("".join(left) if at == first else left.pop())
    return "".join(reversed(pieces))


def _fraction_part(digits: str, tokens: _Section) -> str:
    left = iter(digits)
    return "".join(next(left, token.strip("#?")) if token in _DIGITS else _literal(token) for token in tokens)


def _moment(value: date | time | timedelta, section: _Section) -> str:
    if isinstance(value, timedelta):
        moment = _DAY_ZERO + min(abs(value), datetime.max - _DAY_ZERO)
    elif isinstance(value, time):
        moment = datetime.combine(_DAY_ZERO, value)
    else:
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    codes = [token.lower() for token in section]
    places = max((len(code.partition(".")[2]) for code in codes if code[0] == "s"), default=0)
    half = timedelta(microseconds=5 * 10**5 // 10**places)
    moment = min(moment.replace(tzinfo=None), datetime.max - half) + half  # what follows truncates, so this rounds
    units = [(at, code.strip("[")[0]) for at, code in enumerate(codes) if re.fullmatch(r"\[?[ymdhs]+(\]|\.0+)?", code)]
    # An m means minutes after hours or before seconds, and otherwise months.
    minutes = {at for (_, last), (at, _) in pairwise(units) if last == "h"}
    minutes |= {at for (at, _), (_, following) in pairwise(units) if following == "s"}
    has_half_days = "am/pm" in codes or "a/p" in codes
    text = "".join(_time_part(moment, token, at in minutes, has_half_days) for at, token in enumerate(section))
    return f"-{text}" if isinstance(value, timedelta) and value < timedelta() else text


def _time_part(moment: datetime, token: str, is_minutes: bool, has_half_days: bool) -> str:
    code = token.lower()
    if code in ("am/pm", "a/p"):
        return (token.upper() if code == "am/pm" else token).split("/")[moment.hour >= 12]
    if elapsed := re.fullmatch(r"\[(h+|m+|s+)\]", code):
        unit = timedelta(seconds={"h": 3600, "m": 60, "s": 1}[code[1]])
        return str((moment - _DAY_ZERO) // unit).zfill(len(elapsed[1]))
    letters, point, zeros = code.partition(".")
    width = min(len(letters), 2)
    match letters[:1], len(letters):
        case "y", 1 | 2:
            return f"{moment.year % 100:02}"
        case "y", _:
            return f"{moment.year:04}"
        case "m", 1 | 2:
            return str(moment.minute if is_minutes else moment.month).zfill(width)
        case "m", count:
            return _MONTHS[moment.month - 1][: {3: 3, 5: 1}.get(count)]
        case "d", 1 | 2:
            return str(moment.day).zfill(width)
        case "d", count:
            return _DAYS[moment.weekday()][: {3: 3}.get(count)]
        case "h", _:
            return str((moment.hour % 12 or 12) if has_half_days else moment.hour).zfill(width)
        case "s", _:
            return str(moment.second).zfill(width) + point + f"{moment.microsecond:06}"[: len(zeros)]
    return _literal(token)
