"""Engine options."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator
from typing_extensions import Unpack

from .errors import HeadraceError, InvalidConfig
from .keywords import EngineOptions, ReplyFormatName
from .sizes import parse_size
from .validation import Options, option


def _bytes(size: Any) -> Any:
    return parse_size(size) if isinstance(size, str) else size


def _text(path: Any) -> Any:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


Size = Annotated[int, BeforeValidator(_bytes), Field(ge=0)]
TextOrPath = Annotated[str, BeforeValidator(_text), Field(min_length=1)]


class EngineConfig(Options):
    """How an engine is set up. No option is needed."""

    _error: ClassVar[type[HeadraceError]] = InvalidConfig
    _other_engines_names: ClassVar[dict[str, str]] = {
        "gpu_memory_utilization": "memory_limit",
        "cpu_offload_gb": "host_memory_limit",
        "enable_lora": "adapters",
        "speculative_model": "draft_model",
        "max_model_len": "max_context",
        "max_num_seqs": "max_running",
        "max_num_batched_tokens": "max_step_tokens",
        "num_gpu_blocks_override": "kv_cache_tokens",
        "enable_prefix_caching": "prefix_cache",
        "kv_cache_dtype": "kv_dtype",
        "preemption_mode": "preemption",
        "tensor_parallel_size": "tensor_parallel",
    }

    device: str | None = option(None, '`"cpu"`, `"cuda"`, `"cuda:1"`, `"xpu"` or `"mps"`', "The best present")
    backend: Literal["triton", "native", "reference"] | None = option(
        None, '`"native"` (CPU), `"triton"` or `"reference"` (plain torch)', "The fastest for the device"
    )
    dtype: Literal["float32", "bfloat16", "float16"] | None = option(
        None,
        '`"float32"`, `"bfloat16"` or `"float16"`. The native back end has [one 16-bit '
        "format](design.md#the-cpu-kernels) for both.",
        "As stored, or 16 bits for an encoder",
    )
    memory_limit: Size | None = option(
        None, "All that the engine may hold on a device", "[From what is free](memory.md)"
    )
    kv_cache_tokens: int | None = option(None, "The cache's size", "From the plan", ge=16)
    offload: Literal["auto", "off"] = option(
        "auto",
        '`"auto"` [keeps in host memory](memory.md#weights-in-host-memory) the weights that don\'t fit on'
        ' a GPU. `"off"` refuses.',
        '`"auto"`',
    )
    host_memory_limit: Size | None = option(
        None, "All that an engine on a GPU may hold on the host: offloaded weights and swap", "85% of what is free"
    )
    swap_space: Size | None = option(None, "Room for swapped-out cache", "From free host memory")
    swap_dir: Path | None = option(None, "A folder for swapped-out cache, in place of memory")
    preemption: Literal["auto", "swap", "recompute"] = option("auto", '`"auto"`, `"swap"` or `"recompute"`', '`"auto"`')
    max_context: int | None = option(
        None, "The longest prompt plus output", "The model's, or the cache's if that is less", ge=2
    )
    max_running: int | None = option(
        None, "Requests in one step", "64 on a CPU and 256 on a GPU, or less to fit", ge=1, le=4096
    )
    max_step_tokens: int | None = option(
        None,
        "Tokens in one step. Fewer shorten the gaps in streams while a long prompt is read.",
        "256 on a CPU and 2,048 on a GPU, or less to fit",
        ge=1,
        le=65536,
    )
    max_queued: int = option(131_072, "Requests in the queue", "131,072", ge=1)
    when_full: Literal["wait", "reject"] = option("wait", 'Past `max_queued`, `"wait"` or `"reject"`', '`"wait"`')
    prefix_cache: bool = option(True, "Reuse shared prefixes", "On")
    quantization: Literal["int8", "int4"] | None = option(None, '`"int8"` or `"int4"` weights, made while loading')
    kv_dtype: Literal["int8"] | None = option(None, '`"int8"` for the cache', "`dtype`")
    deterministic: bool = option(True, "Off allows a GPU vendor's matmul", "On")
    tensor_parallel: int = option(1, "Devices to split the model over", "1", ge=1, le=64)
    speculation: Literal["auto", "ngram", "off"] = option(
        "auto",
        '`"ngram"` always [drafts tokens](applications.md#speculation), `"auto"` does so while it pays, or `"off"`.'
        " The output is the same.",
        '`"auto"`',
    )
    draft_model: TextOrPath | None = option(
        None, "A smaller model with the same tokenizer, which drafts where the text does not repeat itself"
    )
    threads: int | None = option(None, "Threads for the native kernels", "The physical cores allowed", ge=1, le=1024)
    cpu_variant: Literal["portable", "avx2", "avx512", "avx512_vnni"] | None = option(
        None, '`"portable"`, `"avx2"`, `"avx512"` or `"avx512_vnni"`', "The fastest that runs"
    )
    revision: str | None = option(None, "A branch, tag or commit on the hub", "The main branch")
    gguf_file: TextOrPath | None = option(
        None, "Which [GGUF file](models.md#gguf) of a repository or folder", "A folder's only one"
    )
    adapters: dict[Annotated[str, Field(min_length=1)], TextOrPath] | None = option(
        None, "[LoRA adapters](training.md#adapters) to load at start: names, and each one's folder or hub name"
    )
    tokenizer: TextOrPath | None = option(None, "Another hub name or folder to take it from", "The model's")
    chat_template: TextOrPath | None = option(None, "Jinja text, or a file", "The model's")
    reply_format: ReplyFormatName | None = option(
        None, "[How reasoning and calls are spelled](agents.md#reply-formats)", "From the template"
    )
    trust_remote_code: bool = option(False, "Allow the checkpoint's own Python", "Off")
    progress: bool | None = option(None, "A bar while loading", "On a terminal")

    if TYPE_CHECKING:

        def __init__(self, **options: Unpack[EngineOptions]) -> None: ...

    @field_validator("device", mode="before")
    @classmethod
    def _known_device(cls, device: Any) -> str | None:
        if device is not None and not re.fullmatch(r"cpu|mps|(cuda|xpu)(:\d+)?", str(device)):
            raise ValueError('choose "cpu", "cuda", "cuda:1", "xpu" or "mps"')
        return None if device is None else str(device)

    @model_validator(mode="after")
    def _consistent(self) -> "EngineConfig":
        if self.backend == "native" and self.device not in (None, "cpu"):
            raise ValueError(f'backend="native" runs on the CPU, not on {self.device}')
        if self.max_context and self.kv_cache_tokens and self.max_context > self.kv_cache_tokens:
            raise ValueError(
                f"max_context={self.max_context:,} exceeds kv_cache_tokens={self.kv_cache_tokens:,}: "
                f"raise the cache, or lower max_context to {self.kv_cache_tokens:,}"
            )
        return self
