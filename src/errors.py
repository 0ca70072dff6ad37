"""Every error that headrace raises.

HeadraceError
├── InvalidRequest (ValueError)      this request can't be run as written
│   └── ContextTooLong
├── RequestTimeout (TimeoutError)    its timeout passed
├── RequestFailed                    it failed while it ran
├── TooManyErrors                    more of a batch job's rows failed than max_errors allows
├── EngineOverloaded                 the queue is full, and when_full="reject"
├── EngineClosed                     the engine is not running
├── InvalidConfig (ValueError)       an engine option is wrong
├── ModelError                       the checkpoint can't be read or run
└── InsufficientMemory               the model does not fit
"""

import pickle
import traceback
from typing import Any, TypeVar


class HeadraceError(Exception):
    """The base class of every headrace error."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain pickling drops __cause__, which is what a caller in another process needs most.
        cause = self.__cause__
        try:
            pickle.loads(pickle.dumps(cause))
        except Exception:
            cause = RuntimeError(describe(cause))
        return type(self), self.args, {**self.__dict__, "__cause__": cause}


class InvalidRequest(HeadraceError, ValueError):
    """A prompt or a sampling option is wrong. No other request is affected."""


class ContextTooLong(InvalidRequest):
    """The prompt does not fit in `max_context`.

    `prompt_tokens` is an estimate for a prompt that is many times too long, since it is not tokenized to its end. Both
    fields are None for a prompt of tens of millions of characters, which is refused before any model sees it.
    """

    def __init__(self, message: str = "", prompt_tokens: int | None = None, max_context: int | None = None) -> None:
        super().__init__(message)
        self.prompt_tokens = prompt_tokens
        self.max_context = max_context


class RequestTimeout(HeadraceError, TimeoutError):
    """The request's `timeout` passed, time in the queue included."""


class RequestFailed(HeadraceError):
    """The request failed while it ran."""


class TooManyErrors(HeadraceError):
    """More of a batch job's rows have failed than `max_errors` allows. The rows so far are saved."""


class EngineOverloaded(HeadraceError):
    """The queue is full, and the engine has `when_full="reject"`."""


class EngineClosed(HeadraceError):
    """The engine has not started, is draining or closed, or has failed."""


class InvalidConfig(HeadraceError, ValueError):
    """An engine option is wrong, or a batch job can't use its output."""


class ModelError(HeadraceError):
    """The checkpoint can't be found, read or run."""


class InsufficientMemory(HeadraceError):
    """The model and a usable KV cache do not fit in memory."""


_Error = TypeVar("_Error", bound=BaseException)


def caused_by(error: _Error, cause: BaseException | None) -> _Error:
    """Sets the cause as `raise error from cause` does, for an error that is passed on instead of raised."""
    error.__cause__ = cause
    return error


def clear_locals(error: BaseException) -> None:
    """Clears the local variables in the tracebacks of an error and its causes, so that keeping it pins no memory."""
    pending, seen = [error], set()
    while pending:
        if id(each := pending.pop()) not in seen:
            seen.add(id(each))
            traceback.clear_frames(each.__traceback__)
            pending += filter(None, (each.__cause__, each.__context__))


def is_out_of_memory(error: BaseException) -> bool:
    """Recognizes only failed allocations, so that no other error is reported as a lack of memory."""
    if isinstance(error, OSError):
        return error.errno == 12
    signs = ("can't allocate memory", "CUDA error: out of memory", "MPS backend out of memory", "[CUDA]: out of memory")
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or (isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs))
    )


def describe(error: BaseException | None) -> str:
    return f"{type(error).__name__}: {error}"
