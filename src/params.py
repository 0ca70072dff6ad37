"""What a caller asks for: prompts and sampling options."""

import hashlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeAlias

from pydantic import Field, field_validator, model_validator
from typing_extensions import Unpack

from .errors import HeadraceError, InvalidRequest
from .keywords import SamplingOptions
from .validation import Options, given_options, option

MAX_TOP_LOGPROBS = 20
OWN_ADAPTER = ""  # the name of an adapter that is the model itself, and so serves requests that name none

Message: TypeAlias = Mapping[str, Any]
StopString = Annotated[str, Field(min_length=1, max_length=1024)]

with warnings.catch_warnings():
    # `schema` hides a method that pydantic has deprecated.
    warnings.filterwarnings("ignore", 'Field name "schema"')

    class SamplingParams(Options):
        """How one request is sampled and when it ends."""

        _error: ClassVar[type[HeadraceError]] = InvalidRequest
        _other_engines_names: ClassVar[dict[str, str]] = {
            "n": "engine.sample(prompt, n)",
            "lora_request": "adapter",
            "max_new_tokens": "max_tokens",
            "guided_json": "schema",
            "guided_regex": "regex",
            "guided_grammar": "grammar",
            "guided_choice": "choices",
            "truncate_prompt_tokens": "truncate",
            "chat_template_kwargs": "template_kwargs",
        }

        max_tokens: int | None = option(
            None,
            "The longest reply. 0 only reads the prompt.",
            "Until the context is full, or 4,096 in bulk calls",
            ge=0,
        )
        min_tokens: int = option(0, "No end token or stop before this many", "0", ge=0)
        temperature: float | None = option(None, "0 is greedy", "The model's, or 1", ge=0, le=1e6)
        top_p: float | None = option(
            None, "Then keep the likeliest that have this share of the probability", "The model's, or 1", gt=0, le=1
        )
        top_k: int | None = option(
            None, "Keep this many likeliest tokens, after the temperature", "The model's, or all", ge=-1
        )
        min_p: float | None = option(
            None,
            "Then keep those with at least this share of the likeliest one's probability",
            "The model's, or 0",
            ge=0,
            le=1,
        )
        seed: int | None = option(None, "Makes sampling repeatable", "Random, and reported in `params`")
        stop: tuple[StopString, ...] = option((), "A string or a list. The content ends before it.", max_length=256)
        stop_token_ids: tuple[int, ...] = option((), "More end tokens", max_length=4096)
        ignore_eos: bool = option(False, "Go on past the model's end tokens", "Off")
        repetition_penalty: float | None = option(
            None, "Scales the logits of tokens in the prompt or output", "The model's, or 1", ge=1e-6, le=1e6
        )
        presence_penalty: float = option(
            0, "Subtracted once from the logit of each token in the output", "0", ge=-1e6, le=1e6
        )
        frequency_penalty: float = option(0, "Subtracted for each use of a token in the output", "0", ge=-1e6, le=1e6)
        logit_bias: dict[int, Annotated[float, Field(allow_inf_nan=True, le=1e9)]] | None = option(
            None, "Token ids, and what to add to each"
        )
        allowed_token_ids: tuple[int, ...] | None = option(
            None,
            "The only tokens that may be written. List the end token too, if the reply should end by itself.",
            "All",
            min_length=1,
            max_length=2**20,
        )
        bad_words: tuple[StopString, ...] = option(
            (),
            "Texts that the output may not have, as they are usually tokenized, with or without a space before",
            max_length=4096,
        )
        skip_special_tokens: bool = option(
            True, "Leave special tokens out of the text. The end token is never in it.", "On"
        )
        logprobs: bool = option(
            False, "Report each new token's log-probability, from the model's own distribution", "Off"
        )
        prompt_logprobs: bool = option(False, "The same for the prompt's tokens", "Off")
        top_logprobs: int = option(0, "Also report this many likeliest tokens", "0", ge=0, le=MAX_TOP_LOGPROBS)
        priority: int | None = option(None, "Lower runs first", "0, or 10 in `map`, `generate_many` and batch files")
        timeout: float | None = option(None, "Seconds, queueing included", gt=0)
        truncate: bool = option(False, "Drop the start of raw text, or the oldest turns, to fit", "Off")
        continue_final_message: bool = option(False, "Go on with the last message", "Off")
        cache_salt: str | None = option(None, "Share cached prefixes only within this", max_length=4096)
        adapter: str | None = option(None, "The name of a loaded [adapter](training.md#adapters)", min_length=1)
        schema: Any = option(None, "[A type or JSON Schema](agents.md#typed-output) that the output must fit")
        regex: str | None = option(None, "A regular expression that the output must match", max_length=65536)
        choices: tuple[str, ...] | None = option(
            None,
            "Texts, of which the output is one. It is decided token by token, so to find the likeliest, use "
            "`classify`.",
            min_length=1,
            max_length=65536,
        )
        grammar: str | None = option(
            None, "Lark or GBNF text that the output must follow", min_length=1, max_length=262_144
        )
        tools: tuple[Any, ...] | None = option(
            None, "[Functions](agents.md#tools), or their schemas, that the reply may call", max_length=1024
        )
        tool_choice: str | dict[str, Any] | None = option(
            None, '`"auto"`, `"none"`, `"required"` or a tool\'s name', '`"auto"`'
        )
        parallel_tool_calls: bool | None = option(
            None, "Off allows one call", 'On for `"auto"`, off for a required call'
        )
        max_reasoning_tokens: int | None = option(
            None,
            "[Closes the reasoning](agents.md#reasoning) after this many",
            "None, or half the reply under a shape",
            ge=0,
        )
        template_kwargs: dict[str, Any] | None = option(None, "More variables for the chat template")

        if TYPE_CHECKING:

            def __init__(self, **options: Unpack[SamplingOptions[Any]]) -> None: ...

        @field_validator("stop", "stop_token_ids", "bad_words", mode="before")
        @classmethod
        def _one_or_many(cls, value: Any) -> Any:
            if value is None:
                return ()
            return (value,) if isinstance(value, str) else value

        @model_validator(mode="after")
        def _consistent(self) -> "SamplingParams":
            if self.max_tokens is not None and self.min_tokens > self.max_tokens:
                raise ValueError(f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}")
            if len(shapes := constraints_in(self)) > 1:
                raise ValueError(f"{' and '.join(shapes)} each fix the output's shape: give only one")
            return self


def constraints_in(params: SamplingParams) -> list[str]:
    return [name for name in ("schema", "regex", "choices", "grammar") if getattr(params, name) is not None]


@dataclass(frozen=True)
class Request:
    """A prompt with its own options. `id` and `metadata` come back on its completion."""

    prompt: str | Sequence[Message] | Sequence[int]
    params: SamplingParams | None = None
    id: Any = None
    metadata: Any = None


Prompt: TypeAlias = str | Sequence[Message] | Sequence[int] | Request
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
