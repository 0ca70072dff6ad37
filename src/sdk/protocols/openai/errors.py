"""This module gives each error its HTTP status, and its body in OpenAI's format."""

from typing import NamedTuple

from ....errors import ContextTooLong, EngineClosed, EngineOverloaded, InvalidRequest, RequestTimeout
from ..bodies import BodyTooLarge, Json


class ModelNotFound(InvalidRequest):
    """A request names neither the engine's model nor a loaded adapter."""


# Each row is a class, a status, a type and a code. The first class that matches is used.
_ERRORS = (
    (ContextTooLong, 400, "invalid_request_error", "context_length_exceeded"),
    (ModelNotFound, 404, "invalid_request_error", "model_not_found"),
    (BodyTooLarge, 413, "invalid_request_error", "request_too_large"),
    (InvalidRequest, 400, "invalid_request_error", "invalid_request"),
    (RequestTimeout, 408, "timeout_error", "timeout"),
    (EngineOverloaded, 429, "rate_limit_error", "rate_limit_exceeded"),
    (EngineClosed, 503, "server_error", "engine_closed"),
    (Exception, 500, "server_error", "request_failed"),
)


class ErrorResponse(NamedTuple):
    status: int
    body: Json


def error_response(error: Exception) -> ErrorResponse:
    status, kind, code = next(row[1:] for row in _ERRORS if isinstance(error, row[0]))
    return ErrorResponse(status, error_body(str(error), code, kind))


def error_body(message: str, code: str, kind: str = "invalid_request_error") -> Json:
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
