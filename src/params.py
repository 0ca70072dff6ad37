"""What a caller asks for: prompts and sampling options."""

import hashlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import BeforeValidator, Field, field_serializer, model_validator
from typing_extensions import Unpack

from .effects import ANY_ANSWER, COMPILED, CONSTRAINT, GENERATION, ISOLATION, PYTHON_ONLY, RESOURCES, SEED
from .errors import HeadraceError, InvalidRequest
from .keywords import SamplingOptions
from .validation import Options, declarations, given_options, is_free_form, option

MAX_TOP_LOGPROBS = 20
OWN_ADAPTER = ""  # names the adapter that was given as the model, which serves requests that name no adapter

Message: TypeAlias = Mapping[str, Any]
StopString = Annotated[str, Field(min_length=1, max_length=1024)]


def _as_sequence(value: Any) -> Any:
    if value is None:
        return ()
    return (value,) if isinstance(value, str) or callable(value) else value


_OneOrMany = BeforeValidator(_as_sequence)


class _UnlistedSalt(str):
    """A result's cache salt. It still isolates a request that reuses the result's options, but is never serialized."""


class _LocalFunctions(tuple[Callable[..., object], ...]):
    """A result's logits processors. They can seldom be pickled, and must not stop the result from being."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tuple, ()


with warnings.catch_warnings():
    # `schema` hides a method that pydantic has deprecated.
    warnings.filterwarnings("ignore", 'Field name "schema"')

    class SamplingParams(Options):
        """A request's options: how its tokens are sampled, and when it ends."""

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
            GENERATION,
            "The most tokens to generate. 0 only runs the prefill.",
            "Until the context is full, or 4,096 in bulk calls",
            not_in_commands=("bench",),
            ge=0,
        )
        min_tokens: int = option(
            0, GENERATION, "No end token or stop string ends the output before this many tokens", "0", ge=0
        )
        temperature: float | None = option(
            None,
            GENERATION,
            "Divides the logits. 0 is greedy decoding.",
            "The model's, or 1",
            neutral=1.0,
            ge=0,
            le=1e6,
        )
        top_p: float | None = option(
            None,
            GENERATION,
            "After `top_k`, keep the likeliest tokens that together have this probability",
            "The model's, or 1",
            neutral=1.0,
            gt=0,
            le=1,
        )
        top_k: int | None = option(
            None, GENERATION, "Keep this many of the likeliest tokens", "The model's, or all", neutral=0, ge=-1
        )
        min_p: float | None = option(
            None,
            GENERATION,
            "After `top_p`, keep the tokens with at least this fraction of the likeliest one's probability",
            "The model's, or 0",
            neutral=0.0,
            ge=0,
            le=1,
        )
        seed: int | None = option(None, SEED, "Makes sampling repeatable", "Random, and reported in `params`")
        stop: Annotated[tuple[StopString, ...], _OneOrMany] = option(
            (), GENERATION, "A stop string, or a list of them. The content ends before the first match.", max_length=256
        )
        stop_token_ids: Annotated[tuple[int, ...], _OneOrMany] = option(
            (), GENERATION, "Token ids that end the output, beside the model's end tokens", max_length=4096
        )
        ignore_eos: bool = option(
            False, GENERATION, "Keep generating past the model's end tokens", "Off", not_in_commands=("bench",)
        )
        repetition_penalty: float | None = option(
            None,
            GENERATION,
            "Scales the logits of tokens in the prompt or output",
            "The model's, or 1",
            neutral=1.0,
            ge=1e-6,
            le=1e6,
        )
        presence_penalty: float = option(
            0, GENERATION, "Subtracted once from the logit of each token in the output", "0", ge=-1e6, le=1e6
        )
        frequency_penalty: float = option(
            0, GENERATION, "Subtracted from a token's logit for each time it is in the output", "0", ge=-1e6, le=1e6
        )
        logit_bias: dict[int, Annotated[float, Field(allow_inf_nan=True, le=1e9)]] | None = option(
            None, GENERATION, "A map from token id to what is added to its logit"
        )
        allowed_token_ids: tuple[int, ...] | None = option(
            None,
            COMPILED,
            "The only tokens that may be generated. List the end token too, if the reply should end by itself.",
            "All",
            min_length=1,
            max_length=2**20,
        )
        bad_words: Annotated[tuple[StopString, ...], _OneOrMany] = option(
            (),
            COMPILED,
            "Texts that the output may not contain, even within a longer word. Leading spaces are ignored.",
            max_length=4096,
        )
        skip_special_tokens: bool = option(
            True, GENERATION, "Leave special tokens out of the text. The end token is always left out.", "On"
        )
        logprobs: bool = option(
            False, GENERATION, "Report each generated token's log-probability, from the unmodified logits", "Off"
        )
        prompt_logprobs: bool = option(False, GENERATION, "Report each prompt token's log-probability", "Off")
        top_logprobs: int = option(
            0,
            GENERATION,
            "Also report this many of the likeliest tokens at each position",
            "0",
            ge=0,
            le=MAX_TOP_LOGPROBS,
        )
        hidden_states: Literal["last", "all"] | None = option(
            None,
            PYTHON_ONLY,
            'Report the [final hidden state](training.md#hidden-states) of the prompt\'s `"last"` token, or of `"all"`',
        )
        logits_processors: Annotated[tuple[Callable[..., object], ...], _OneOrMany] = option(
            (),
            PYTHON_ONLY,
            "[Functions that change the logits](training.md#logits-processors) before each token is drawn",
            max_length=256,
        )
        priority: int | None = option(
            None, RESOURCES, "A lower number runs first", "0, or 10 in `map`, `generate_many` and batch files"
        )
        timeout: float | None = option(None, RESOURCES, "The time limit in seconds, queueing included", gt=0)
        truncate: bool = option(
            False, ANY_ANSWER, "Drop the start of raw text, or a chat's oldest turns, to fit the context", "Off"
        )
        continue_final_message: bool = option(
            False, GENERATION, "Continue the last message instead of starting a new one", "Off"
        )
        cache_salt: str | None = option(
            None,
            ISOLATION,
            "Share cached prefixes only with requests that have the same salt",
            max_length=4096,
            repr=False,
        )
        tenant: str | None = option(
            None,
            RESOURCES,
            "Whose request it is. [Tenants](applications.md#tenants) get fair shares, and never share cached prefixes.",
            min_length=1,
            max_length=256,
        )
        adapter: str | None = option(
            None, ANY_ANSWER, "The name of a loaded [LoRA adapter](training.md#adapters)", min_length=1
        )
        schema: Any = option(
            None, CONSTRAINT, "Structured output: [a type or JSON Schema](agents.md#typed-output) that it must fit"
        )
        regex: str | None = option(
            None, CONSTRAINT, "A regular expression that the output must match", max_length=65536
        )
        choices: tuple[str, ...] | None = option(
            None,
            CONSTRAINT,
            "The output must be one of these texts. It is chosen token by token, so use `classify` for the likeliest.",
            min_length=1,
            max_length=65536,
        )
        grammar: str | None = option(
            None,
            CONSTRAINT,
            "A Lark or GBNF grammar that the output must follow",
            from_file=True,
            min_length=1,
            max_length=262_144,
        )
        tools: tuple[Any, ...] | None = option(
            None,
            COMPILED,
            "[Functions](agents.md#tools), or their schemas, that the reply may call",
            not_in_commands=("chat",),
            max_length=1024,
        )
        tool_choice: str | dict[str, Any] | None = option(
            None,
            GENERATION,
            '`"auto"`, `"none"`, `"required"` or a tool\'s name',
            '`"auto"`',
            not_in_commands=("chat",),
        )
        parallel_tool_calls: bool | None = option(
            None,
            GENERATION,
            "Allow more than one tool call in a reply",
            'On for `"auto"`, off for a required call',
            not_in_commands=("chat",),
        )
        max_reasoning_tokens: int | None = option(
            None,
            GENERATION,
            "[Closes the reasoning](agents.md#reasoning) after this many tokens",
            "None, or up to half the reply under an output constraint or a required call",
            ge=0,
        )
        template_kwargs: dict[str, Any] | None = option(None, GENERATION, "Extra variables for the chat template")

        if TYPE_CHECKING:

            def __init__(self, **options: Unpack[SamplingOptions[Any]]) -> None: ...

        @field_serializer("cache_salt")
        def _listed_salt(self, salt: str | None) -> str | None:
            return None if isinstance(salt, _UnlistedSalt) else salt

        @model_validator(mode="after")
        def _consistent(self) -> "SamplingParams":
            if self.max_tokens is not None and self.min_tokens > self.max_tokens:
                raise ValueError(f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}")
            if len(constraints := constraints_in(self)) > 1:
                raise ValueError(f"{' and '.join(constraints)} each constrain the output: give only one")
            return self


_DECLARED = declarations(SamplingParams)
_CONSTRAINTS = [name for name, each in _DECLARED.items() if each.effects.is_constraint]
_SLOW_TO_PREPARE = [name for name, each in _DECLARED.items() if each.effects.is_slow_to_prepare]
EMBEDDING_OPTIONS = frozenset(name for name, each in _DECLARED.items() if each.effects.applies_to_embedding)
_PYTHON_ONLY = [name for name, each in _DECLARED.items() if each.effects.is_python_only]
FILE_OPTIONS = frozenset(_DECLARED.keys() - _PYTHON_ONLY)  # in a file, a field with another name is data
NEUTRAL_VALUES = {name: each.neutral for name, each in _DECLARED.items() if each.neutral is not None}
FREE_FORM_OPTIONS = [name for name, field in SamplingParams.model_fields.items() if is_free_form(field.annotation)]


def constraints_in(params: SamplingParams) -> list[str]:
    """Returns the names of the output constraints that are set."""
    return [name for name in _CONSTRAINTS if getattr(params, name) is not None]


def refuse_python_only(options: Mapping[str, Any], place: str) -> None:
    for name in _PYTHON_ONLY:
        if options.get(name):
            raise InvalidRequest(f"{name} can't be used in {place}. It is for calls from Python, such as generate().")


def as_reported(params: SamplingParams) -> SamplingParams:
    """Returns the options as a result reports them. Whoever knows a salt can probe its owner's cached prompts."""
    if params.cache_salt is not None:
        params = params.model_copy(update={"cache_salt": _UnlistedSalt(params.cache_salt)})
    if params.logits_processors:
        params = params.model_copy(update={"logits_processors": _LocalFunctions(params.logits_processors)})
    return params


def is_slow_to_prepare(params: SamplingParams) -> bool:
    return any(getattr(params, name) not in (None, ()) for name in _SLOW_TO_PREPARE)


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
    """Combines sets of options. An option that a later layer sets overrides the earlier layers."""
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
    """Returns the seed for one item of a bulk call. Never change the formula: stored batch jobs resume with it."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{index}".encode()).digest()[:8], "little") >> 11
