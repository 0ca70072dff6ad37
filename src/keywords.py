"""The options as typed keywords, for editors and type checkers.

These types say what a call accepts. `EngineConfig` and `SamplingParams` hold the values after conversion.
"""

import datetime
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import UnionType
from typing import Any, Generic, Literal, TypeAlias

from typing_extensions import TypedDict, TypeVar

Parsed = TypeVar("Parsed", default=Any)
TextOrPath: TypeAlias = str | os.PathLike[str]
InputFormat = Literal["jsonl", "json", "csv", "tsv", "lines", "xlsx", "parquet", "arrow"]
ReplyFormatName = Literal[
    "hermes", "qwen_xml", "glm", "gemma4", "gpt_oss", "mistral", "mistral_call_id", "mistral_array", "llama3",
    "deepseek", "deepseek_r1", "deepseek_v32", "deepseek_v4", "minimax", "kimi", "phi4_mini", "lfm",
]  # fmt: skip


class EngineOptions(TypedDict, total=False):
    device: Any  # a string or a torch.device
    backend: Literal["triton", "native", "reference"] | None
    dtype: Literal["float32", "bfloat16", "float16"] | None
    memory_limit: int | str | None
    kv_cache_tokens: int | None
    offload: Literal["auto", "off"]
    host_memory_limit: int | str | None
    swap_space: int | str | None
    swap_dir: TextOrPath | None
    preemption: Literal["auto", "swap", "recompute"]
    max_context: int | None
    max_running: int | None
    max_step_tokens: int | None
    max_queued: int
    when_full: Literal["wait", "reject"]
    prefix_cache: bool
    disk_cache: TextOrPath | None
    disk_cache_limit: int | str
    quantization: Literal["int8", "int4"] | None
    kv_dtype: Literal["int8"] | None
    deterministic: bool
    tensor_parallel: int
    speculation: Literal["auto", "ngram", "off"]
    draft_model: TextOrPath | None
    images: Literal["auto", "off"]
    threads: int | None
    cpu_variant: Literal["portable", "avx2", "avx512", "avx512_vnni", "amx"] | None
    revision: str | None
    gguf_file: TextOrPath | None
    adapters: Mapping[str, TextOrPath] | None
    tokenizer: TextOrPath | None
    chat_template: TextOrPath | None
    reply_format: ReplyFormatName | None
    trust_remote_code: bool
    progress: bool | None
    trace_content: bool


class SamplingOptions(TypedDict, Generic[Parsed], total=False):
    max_tokens: int | None
    min_tokens: int
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    stop: str | Iterable[str] | None
    stop_token_ids: Iterable[int] | None
    ignore_eos: bool
    repetition_penalty: float | None
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    allowed_token_ids: Iterable[int] | None
    bad_words: str | Iterable[str] | None
    skip_special_tokens: bool
    logprobs: bool
    prompt_logprobs: bool
    top_logprobs: int
    hidden_states: Literal["last", "all"] | None
    logits_processors: Iterable[Callable[[list[int], Any], Any]] | None
    priority: int | None
    timeout: float | None
    truncate: bool
    continue_final_message: bool
    cache_salt: str | None
    tenant: str | None
    adapter: str | None
    schema: type[Parsed] | Mapping[str, Any] | str | UnionType | None
    regex: str | None
    choices: Iterable[str] | None
    grammar: str | None
    tools: Iterable[Callable[..., Any] | Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    max_reasoning_tokens: int | None
    template_kwargs: Mapping[str, Any] | None


class RowOptions(SamplingOptions[Parsed], total=False):
    template: str | None
    system: str | None
    chat: bool
    id_column: str | None
    progress: bool


class BulkOptions(RowOptions[Parsed], total=False):
    """The keywords of `map`."""

    ordered: bool
    window: int | None
    on_error: Literal["return", "raise"]


class BatchOptions(RowOptions[Any], total=False):
    """The keywords of `run_batch`."""

    format: InputFormat | None
    encoding: str | None
    sheet: str | None
    column: str | None
    image_column: str | None
    image_folder: TextOrPath | None
    keep_columns: bool | Sequence[str]
    n: int | None
    labels: Iterable[str] | None
    score_column: str | None
    token_ids: bool
    embed: bool
    dimensions: int | None
    prompt_name: str | None
    date: datetime.date | str | None
    shard: tuple[int, int] | None
    limit: int | None
    max_errors: int | None
    retry_errors: bool
    retry_cut_off: bool
