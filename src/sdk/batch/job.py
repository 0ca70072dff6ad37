"""The values that a batch job's identity is computed from, beside its input."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from ...config import EngineConfig
from ...memory_plan import MemoryPlan
from ...params import SamplingParams

if TYPE_CHECKING:
    from ...models.tokenizers.tokenizer import Tokenizer

JobFile: TypeAlias = dict[str, Any]  # the JSON object in OUTPUT.job


@dataclass(frozen=True, kw_only=True)
class ModelIdentity:
    """The model that an engine is serving, as far as a job must know it to tell it from another."""

    name: str
    revision: str | None  # the hub commit, or None for a local folder
    plan: MemoryPlan
    options: EngineConfig
    adapter_digests: Mapping[str, str]  # by name, for every loaded adapter
    weights_version: int  # it tells whether they change while the job runs, and is not stored
    weight_samples: dict[str, str]  # by tensor name: its first bytes in hex, or its SHA-256 if it has been updated
    # If there is a vision encoder: the samples of it that the last field lacks, and its processor's stated settings.
    vision: tuple[dict[str, str], dict[str, Any]] | None
    is_gguf: bool  # then headrace derives the next two, and another release may derive them differently
    config: dict[str, Any]  # config.json
    generation_config: dict[str, Any]  # generation_config.json, or empty
    tokenizer: "Tokenizer"


class RowTask(NamedTuple):
    """What a job does with each row, and which rows are its own."""

    params: SamplingParams
    embedding: dict[str, Any] | None = None  # `dimensions` and `prompt_name`, if the job embeds
    labels: tuple[str, ...] | None = None  # if the job classifies
    scores: bool = False  # whether it scores a column as the prompt's continuation
    n: int | None = None
    token_ids: bool = False
    shard: tuple[int, int] | None = None  # its number, and how many there are
    date: str | None = None  # the date for chat templates in ISO 8601, if the caller gave one

    @property
    def generates(self) -> bool:
        return self.embedding is None and not self.labels and not self.scores
