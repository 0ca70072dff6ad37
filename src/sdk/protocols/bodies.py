"""Every protocol reads and writes its JSON with these functions."""

import base64
import json
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from ...errors import InvalidRequest

Json = dict[str, Any]
_Checked = TypeVar("_Checked")

# `json.loads` holds the GIL, so these limits bound the time for which one body can stall every other thread.
MAX_VALUES = 2**21
MAX_STRINGS = 2**19  # keys included
MAX_CONTAINERS = 2**17
_BYTES_PER_VALUE = 64  # about what a Python object and the reference to it take
_SLICE_BYTES = 2**16


class BodyTooLarge(InvalidRequest):
    """A body is past a limit on its bytes or its values."""


def parsed_size(raw: bytes | bytearray) -> int:
    """Estimates the memory that a JSON text's values will take, without parsing it, or raises BodyTooLarge."""
    quotes = commas = containers = 0
    backslash = b""  # one that ended the last slice, and escapes the first byte of this one
    for start in range(0, len(raw), _SLICE_BYTES):
        text = (backslash + raw[start : start + _SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        backslash = b"\\" if text.endswith(b"\\") else b""
        runs = text.split(b'"')
        outside_strings = b"".join(runs[quotes % 2 :: 2])
        quotes += len(runs) - 1
        commas += outside_strings.count(b",")
        containers += outside_strings.count(b"[") + outside_strings.count(b"{")
        if commas + containers > MAX_VALUES or quotes // 2 > MAX_STRINGS or containers > MAX_CONTAINERS:
            raise BodyTooLarge(
                f"A body may hold {MAX_VALUES:,} JSON values, with {MAX_STRINGS:,} strings and keys and "
                f"{MAX_CONTAINERS:,} arrays and objects. Send this one as several requests."
            )
    return _BYTES_PER_VALUE * (commas + 2 * containers + quotes // 4)


def parse_json(raw: bytes | bytearray) -> Json:
    try:
        # msgspec would refuse -Infinity, which clients send in logit_bias. Calling Python code for each number lets
        # other threads run.
        text = raw.decode("utf-8-sig", "surrogatepass")
        body = json.loads(text, parse_int=lambda digits: int(digits), parse_float=lambda digits: float(digits))
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The body is not valid JSON ({error}).") from None
    if not isinstance(body, dict):
        raise InvalidRequest("The body must be a JSON object.")
    return body


def convert(value: Any, kind: type[_Checked], path: str = "", advice: Mapping[str, str] | None = None) -> _Checked:
    """Converts the part of a body that is at `path`, or raises InvalidRequest with the path of the wrong field.

    `advice` has a sentence to add for some of the part's own fields. A struct must not define `__post_init__`, because
    msgspec would report a TypeError from a bug in it as a validation error.
    """
    try:
        return msgspec.convert(value, kind)
    except UnicodeEncodeError as error:  # msgspec encodes keys and tags to look them up
        raise InvalidRequest(f"{path or 'The body'} has a lone surrogate in {error.object[:80]!r}.") from None
    except msgspec.ValidationError as error:
        problem, _, inner_path = str(error).partition(" - at `$")
        inner_path = inner_path[:80].removesuffix("`")
        hint = (advice or {}).get(re.split(r"[.\[]", inner_path.removeprefix("."))[0], "")
        path = (path + inner_path).removeprefix(".")
        raise InvalidRequest(f"{path or 'The body'} is invalid: {problem[:200]}. {hint}".rstrip()) from None


def encode_vector(vector: Any) -> Any:
    """This is the JSON encoder's `default`: a memoryview becomes base64, and an array becomes a list."""
    return base64.b64encode(vector).decode() if isinstance(vector, memoryview) else vector.tolist()


def data_event(content: Json) -> bytes:
    return f"data: {json.dumps(content)}\n\n".encode()


def named_event(content: Json) -> bytes:
    return f"event: {content['type']}\n".encode() + data_event(content)
