"""This module reads a request's `model`, and writes the bodies of /v1/models."""

import reprlib
from collections.abc import Container
from typing import Any

from ..bodies import Json
from .errors import ModelNotFound


def find_model(wanted: Any, names: list[str]) -> str:
    """A model that is a folder has a path for a name, and a URL doesn't keep the slashes at its ends."""
    if wanted in names:
        return str(wanted)
    for name in names:
        if isinstance(wanted, str) and name.strip("/") == wanted.strip("/"):
            return name
    shown = repr(wanted[:200]) if isinstance(wanted, str) else reprlib.repr(wanted)
    raise ModelNotFound(f"There is no model {shown} here. The models are {', '.join(map(repr, names))}.")


def with_adapter(body: Json, model: str, adapters: list[str], unloaded: Container[str] = ()) -> Json:
    """Returns the body with the `adapter` that its `model` selects.

    A misspelled adapter must not get the base model's answer. Without adapters there is nothing to choose, so any name
    is accepted, except that of an adapter which has been `unloaded`.
    """
    wanted = body.get("model")
    is_checked = adapters or (isinstance(wanted, str) and wanted in unloaded)
    if not is_checked or wanted is None or body.get("adapter") is not None:
        return body
    name = find_model(wanted, [model, *adapters])
    return body | {"adapter": name} if name in adapters else body


def model_body(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "headrace"}


def model_list_body(names: list[str]) -> Json:
    return {"object": "list", "data": [model_body(name) for name in names]}
