"""This module writes the bodies of /v1/models."""

from ..bodies import Json


def model_body(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "headrace"}


def model_list_body(names: list[str]) -> Json:
    return {"object": "list", "data": [model_body(name) for name in names]}
