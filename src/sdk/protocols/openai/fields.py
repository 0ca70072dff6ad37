"""Every route of OpenAI's API treats null, ignored and extra fields alike."""

from collections.abc import Mapping
from typing import TypeVar

from msgspec import Struct

from ....errors import InvalidRequest
from ....params import refuse_python_only
from ..bodies import Json, convert

_Fields = TypeVar("_Fields", bound=Struct)
# These fields tell OpenAI's service how to handle a request. None changes the answer, except that `verbosity` is a hint
# to models that were trained on it.
_IGNORED = {
    "model", "user", "metadata", "client_metadata", "store", "service_tier", "safety_identifier",
    "prompt_cache_retention", "verbosity", "prediction", "access_programs", "storage_routing", "background_options",
    "image",
}  # fmt: skip
_MAX_FIELDS = _MAX_NAME_LENGTH = 256


def split_fields(body: Json, kind: type[_Fields], advice: Mapping[str, str]) -> tuple[_Fields, Json]:
    """Returns the fields that `kind` declares, and the other fields unchecked. A null field counts as left out.

    A struct declares a field as `Any` if the engine checks it, or if only its truth value matters.
    """
    if len(body) > _MAX_FIELDS:
        raise InvalidRequest(f"The body has {len(body):,} fields, so most of them are unknown.")
    if len(longest := max(body, key=len, default="")) > _MAX_NAME_LENGTH:
        raise InvalidRequest(f"Unknown field {longest[:80]!r}.")
    others = {name: value for name, value in body.items() if value is not None and name not in _IGNORED}
    refuse_python_only(others, "a request body")
    declared = {name: others.pop(name) for name in kind.__struct_fields__ if name in others}
    return convert(declared, kind, advice=advice), others
