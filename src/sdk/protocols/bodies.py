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


def parse_json(raw: bytes) -> Json:
    try:
        body = json.loads(raw)  # msgspec would refuse -Infinity, which clients send in logit_bias
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The body is not valid JSON ({error}).") from None
    if not isinstance(body, dict):
        raise InvalidRequest("The body must be a JSON object.")
    return body


def convert(value: Any, kind: type[_Checked], path: str = "", advice: Mapping[str, str] | None = None) -> _Checked:
    """Converts the part of a body that is at `path`, or raises InvalidRequest with the path of the wrong field.

    `advice` has a sentence to add for some top-level fields. A struct must not define `__post_init__`, because
    msgspec would report a TypeError from a bug in it as a validation error.
    """
    try:
        return msgspec.convert(value, kind)
    except UnicodeEncodeError as error:  # msgspec encodes keys and tags to look them up
        raise InvalidRequest(f"{path or 'The body'} has a lone surrogate in {error.object[:80]!r}.") from None
    except msgspec.ValidationError as error:
        problem, _, inner_path = str(error).partition(" - at `$")
        path = (path + inner_path[:80].removesuffix("`")).removeprefix(".")
        hint = (advice or {}).get(re.split(r"[.\[]", path)[0], "")
        raise InvalidRequest(f"{path or 'The body'} is invalid: {problem[:200]}. {hint}".rstrip()) from None


def encode_vector(vector: Any) -> Any:
    """This is the JSON encoder's `default`: a memoryview becomes base64, and an array becomes a list."""
    return base64.b64encode(vector).decode() if isinstance(vector, memoryview) else vector.tolist()


def data_event(content: Json) -> bytes:
    return f"data: {json.dumps(content)}\n\n".encode()


def named_event(content: Json) -> bytes:
    return f"event: {content['type']}\n".encode() + data_event(content)
