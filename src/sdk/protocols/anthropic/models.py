"""This module writes the bodies of /v1/models in Anthropic's format."""

from ..bodies import Json


def model_body(name: str) -> Json:
    return {
        "id": name,
        "type": "model",
        "display_name": name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
    }


def model_list_body(names: list[str]) -> Json:
    return {"data": [model_body(name) for name in names], "has_more": False, "first_id": names[0], "last_id": names[-1]}
