"""An exchange is one HTTP request and its reply: who asks and in which protocol, and what the log says of it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...results import Completion
from ..protocols.anthropic import errors as anthropic_errors
from ..protocols.openai import errors as openai_errors
from .replies import JsonReply


@dataclass
class Exchange:
    method: str
    path: str
    headers: Mapping[str, str]
    tenant: str | None = None  # the owner of the request's API key
    client_timeout: float | None = None  # in process, a wait past this raises TimeoutError
    began: float = field(default_factory=time.monotonic)
    status: int | None = None
    is_answered: bool = False  # the reply was sent to its end
    model: str = ""
    error: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    @property
    def route(self) -> str:
        """The API's version may be left out, or be part of the path at which the app is mounted."""
        return self.path.removeprefix("/v1").removeprefix("/v2").rstrip("/")

    @property
    def speaks_anthropic(self) -> bool:
        return self.route.startswith("/messages") or "anthropic-version" in self.headers

    def refusal(self, status: int, message: str, code: str) -> JsonReply:
        own = anthropic_errors.error_body(status, message) if self.speaks_anthropic else None
        return JsonReply.of(status, own or openai_errors.error_body(message, code))

    def failure(self, error: Exception) -> JsonReply:
        status, body = openai_errors.error_response(error)
        return JsonReply.of(status, anthropic_errors.error_body(status, str(error)) if self.speaks_anthropic else body)

    def count(self, results: list[Completion[Any]]) -> None:
        for usage in (result.usage for result in results):
            self.prompt_tokens += usage.prompt_tokens
            self.cached_tokens += usage.cached_tokens
            self.completion_tokens += usage.completion_tokens

    def __str__(self) -> str:
        """It has no text of a prompt or reply. What a client wrote is quoted, so that it can't forge a line."""
        fields = {
            "status": self.status if self.is_answered else "disconnected", "tenant": self.tenant and ascii(self.tenant),
            "model": self.model and ascii(self.model[:200]), "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens, "completion_tokens": self.completion_tokens, "error": self.error,
            "seconds": f"{time.monotonic() - self.began:.3f}",
        }  # fmt: skip
        told = " ".join(f"{name}={value}" for name, value in fields.items() if value)
        return f"{self.method[:16]} {self.path[:200]!a} {told}"
