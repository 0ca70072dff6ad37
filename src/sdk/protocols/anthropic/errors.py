"""This module writes errors in Anthropic's format."""

from ..bodies import Json

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(status: int, message: str) -> Json:
    return {"type": "error", "error": {"type": _TYPES.get(status, "invalid_request_error"), "message": message}}
