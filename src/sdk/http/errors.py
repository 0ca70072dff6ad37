"""Errors in OpenAI's shape."""

from typing import Any

from ...errors import ContextTooLong, EngineClosed, EngineOverloaded, InvalidRequest, RequestTimeout

_ERRORS = (
    (ContextTooLong, 400, "invalid_request_error", "context_length_exceeded"),
    (InvalidRequest, 400, "invalid_request_error", "invalid_request"),
    (RequestTimeout, 408, "timeout_error", "timeout"),
    (EngineOverloaded, 429, "rate_limit_error", "rate_limit_exceeded"),
    (EngineClosed, 503, "server_error", "engine_closed"),
    (Exception, 500, "server_error", "request_failed"),
)


def error_body(error: Exception) -> tuple[int, dict[str, Any]]:
    status, kind, code = next(entry[1:] for entry in _ERRORS if isinstance(error, entry[0]))
    return status, refusal(str(error), code, kind)


def refusal(message: str, code: str, kind: str = "invalid_request_error") -> dict[str, Any]:
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
