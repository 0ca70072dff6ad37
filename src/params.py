"""What a caller asks for: prompts and sampling options."""

import hashlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeAlias

from pydantic import Field, field_validator, model_validator

from .errors import HeadraceError, InvalidRequest
from .validation import Options, given_options

MAX_TOP_LOGPROBS = 20

Message: TypeAlias = Mapping[str, Any]
Prompt: TypeAlias = "str | Sequence[Message] | Sequence[int] | Request"
StopString = Annotated[str, Field(min_length=1, max_length=1024)]

with warnings.catch_warnings():
    # `schema` hides a method that pydantic has deprecated.
    warnings.filterwarnings("ignore", 'Field name "schema"')

    class SamplingParams(Options):
        """How one request is sampled and when it ends; docs/reference.md describes each option."""

        _error: ClassVar[type[HeadraceError]] = InvalidRequest
        _other_engines_names: ClassVar[dict[str, str]] = {
            "n": "engine.sample(prompt, n)",
            "max_new_tokens": "max_tokens",
            "guided_json": "schema",
            "guided_regex": "regex",
            "guided_choice": "choices",
            "truncate_prompt_tokens": "truncate",
            "chat_template_kwargs": "template_kwargs",
        }

        max_tokens: int | None = Field(default=None, ge=0)
        min_tokens: int = Field(default=0, ge=0)
        temperature: float | None = Field(default=None, ge=0, le=1e6)
        top_p: float | None = Field(default=None, gt=0, le=1)
        top_k: int | None = Field(default=None, ge=-1)
        min_p: float | None = Field(default=None, ge=0, le=1)
        seed: int | None = None
        stop: tuple[StopString, ...] = Field(default=(), max_length=256)
        stop_token_ids: tuple[int, ...] = Field(default=(), max_length=4096)
        ignore_eos: bool = False
        repetition_penalty: float | None = Field(default=None, ge=1e-6, le=1e6)
        presence_penalty: float = Field(default=0, ge=-1e6, le=1e6)
        frequency_penalty: float = Field(default=0, ge=-1e6, le=1e6)
        logit_bias: dict[int, Annotated[float, Field(allow_inf_nan=True, le=1e9)]] | None = None
        logprobs: bool = False
        prompt_logprobs: bool = False
        top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
        priority: int | None = None
        timeout: float | None = Field(default=None, gt=0)
        truncate: bool = False
        continue_final_message: bool = False
        cache_salt: str | None = Field(default=None, max_length=4096)
        schema: Any = None
        regex: str | None = Field(default=None, max_length=65536)
        choices: tuple[str, ...] | None = Field(default=None, min_length=1, max_length=65536)
        tools: tuple[Any, ...] | None = Field(default=None, max_length=1024)
        tool_choice: str | dict[str, Any] | None = None
        parallel_tool_calls: bool | None = None
        max_reasoning_tokens: int | None = Field(default=None, ge=0)
        template_kwargs: dict[str, Any] | None = None

        @field_validator("stop", "stop_token_ids", mode="before")
        @classmethod
        def _one_or_many(cls, value: Any) -> Any:
            if value is None:
                return ()
            return (value,) if isinstance(value, str) else value

        @model_validator(mode="after")
        def _consistent(self) -> "SamplingParams":
            if self.max_tokens is not None and self.min_tokens > self.max_tokens:
                raise ValueError(f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}")
            shapes = [name for name in ("schema", "regex", "choices") if getattr(self, name) is not None]
            if len(shapes) > 1:
                raise ValueError(f"{' and '.join(shapes)} each fix the output's shape: give only one")
            return self


@dataclass(frozen=True)
class Request:
    """A prompt with its own options. `id` and `metadata` come back on its completion."""

    prompt: str | Sequence[Message] | Sequence[int]
    params: SamplingParams | None = None
    id: Any = None
    metadata: Any = None


_DEFAULTS = SamplingParams.model_construct()


def merge(*layers: SamplingParams | Mapping[str, Any] | None) -> SamplingParams:
    """Combines sets of options. What a later one sets overrides an earlier one."""
    given = [layer for layer in layers if layer is not None and layer != {}]
    if len(given) == 1 and isinstance(given[0], SamplingParams):
        return given[0]
    options: dict[str, Any] = {}
    for layer in given:
        if not isinstance(layer, SamplingParams | Mapping):
            raise InvalidRequest(f"params must be a SamplingParams, not {type(layer).__name__}")
        options.update(given_options(layer) if isinstance(layer, SamplingParams) else layer)
    return SamplingParams(**options) if options else _DEFAULTS


def derive_seed(seed: int, index: int) -> int:
    """The seed of one item of a bulk call. Stored batch jobs depend on this formula."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{index}".encode()).digest()[:8], "little") >> 11
