"""Engine options."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator
from typing_extensions import Unpack

from .effects import CONTEXT, MODEL, NUMERICS, RESOURCES
from .errors import HeadraceError, InvalidConfig
from .keywords import EngineOptions, ReplyFormatName
from .sizes import parse_size
from .validation import Options, option


def _bytes(size: Any) -> Any:
    return parse_size(size) if isinstance(size, str) else size


def _in_bytes(size: int) -> int:
    if 0 < size <= 1024:  # other engines count in GiB
        raise ValueError(f'a plain number counts bytes, so give a unit, as in "{size}GiB"')
    return size


def _text(path: Any) -> Any:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


def _named(folder: Any) -> Any:
    if folder == "":  # as from an unset environment variable. It would mean the working directory.
        raise ValueError("name a folder, or give None")
    return folder


Folder = Annotated[Path, BeforeValidator(_named)]
Size = Annotated[int, BeforeValidator(_bytes), Field(ge=0), AfterValidator(_in_bytes)]
TextOrPath = Annotated[str, BeforeValidator(_text), Field(min_length=1)]


class EngineConfig(Options):
    """An engine's options. Every one has a default."""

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

    device: str | None = option(
        None, NUMERICS, '`"cpu"`, `"cuda"`, `"cuda:1"`, `"xpu"` or `"mps"`', "The best available"
    )
    backend: Literal["triton", "native", "reference"] | None = option(
        None, NUMERICS, '`"native"` (CPU), `"triton"` or `"reference"` (plain torch)', "The fastest for the device"
    )
    dtype: Literal["float32", "bfloat16", "float16"] | None = option(
        None,
        NUMERICS,
        '`"float32"`, `"bfloat16"` or `"float16"`. The native back end uses [one 16-bit '
        "format](design.md#the-cpu-kernels) for the last two.",
        "The checkpoint's, or 16-bit for an encoder",
    )
    memory_limit: Size | None = option(
        None, RESOURCES, "The most memory that the engine may use on each device", "[Set from free memory](memory.md)"
    )
    kv_cache_tokens: int | None = option(
        None, RESOURCES, "The size of the KV cache in tokens", "Set by the memory plan", ge=16
    )
    offload: Literal["auto", "off"] = option(
        "auto",
        RESOURCES,
        '`"auto"` [keeps in host memory](memory.md#weights-in-host-memory) the weights that don\'t fit on'
        ' a GPU. `"off"` refuses to start instead.',
        '`"auto"`',
    )
    host_memory_limit: Size | None = option(
        None, RESOURCES, "The most host memory for a GPU engine's offloaded weights and swap", "85% of free host memory"
    )
    swap_space: Size | None = option(None, RESOURCES, "Room for swapped-out KV cache", "Set from free host memory")
    swap_dir: Folder | None = option(
        None, RESOURCES, "A folder for swapped-out KV cache, in place of host memory, and for updated weights"
    )
    preemption: Literal["auto", "swap", "recompute"] = option(
        "auto",
        RESOURCES,
        'How a preempted request gets its KV cache back: `"auto"`, `"swap"` or `"recompute"`',
        '`"auto"`',
    )
    max_context: int | None = option(
        None, CONTEXT, "The most tokens of prompt plus output", "The model's, or the KV cache's size if less", ge=2
    )
    max_running: int | None = option(
        None, RESOURCES, "The most requests in one step", "64 on a CPU and 256 on a GPU, or less to fit", ge=1, le=4096
    )
    max_step_tokens: int | None = option(
        None,
        RESOURCES,
        "The most tokens in one step. A lower value shortens the pauses in streams during a long prefill.",
        "256 on a CPU and 2,048 on a GPU, or less to fit",
        ge=1,
        le=65536,
    )
    max_queued: int = option(131_072, RESOURCES, "The most requests in the queue", "131,072", ge=1)
    when_full: Literal["wait", "reject"] = option(
        "wait", RESOURCES, 'What to do with a request past `max_queued`: `"wait"` or `"reject"`', '`"wait"`'
    )
    prefix_cache: bool = option(True, RESOURCES, "Reuse the KV cache of shared prompt prefixes", "On")
    disk_cache: Folder | None = option(
        None, RESOURCES, "A folder that [keeps cached prefixes](memory.md#the-disk-cache) across restarts"
    )
    disk_cache_limit: Size = option(10 * 2**30, RESOURCES, "The most that the `disk_cache` folder may hold", "10 GiB")
    quantization: Literal["int8", "int4"] | None = option(
        None, NUMERICS, 'Quantize the weights to `"int8"` or `"int4"` while loading'
    )
    kv_dtype: Literal["int8"] | None = option(None, NUMERICS, '`"int8"` quantizes the KV cache', "`dtype`")
    deterministic: bool = option(True, NUMERICS, "Off allows a GPU vendor's matmul, which is not batch-invariant", "On")
    tensor_parallel: int = option(1, NUMERICS, "The number of devices to split the model over", "1", ge=1, le=64)
    speculation: Literal["auto", "ngram", "mtp", "off"] = option(
        "auto",
        RESOURCES,
        '[Speculative decoding](applications.md#speculation): `"auto"` drafts tokens while that is faster, `"ngram"`'
        ' always drafts by lookup, `"mtp"` always with the model\'s own head, and `"off"` never.'
        " The output is the same.",
        '`"auto"`',
    )
    draft_model: TextOrPath | None = option(
        None, RESOURCES, "A smaller model with the same tokenizer, or a Gemma 4 model's assistant, to draft tokens"
    )
    images: Literal["auto", "off"] = option(
        "auto",
        RESOURCES,
        '`"auto"` loads the [vision encoder](images.md) if the model has one and it fits. `"off"` runs only text.',
        '`"auto"`',
    )
    threads: int | None = option(
        None, RESOURCES, "Threads for the native kernels", "The physical cores that the process may use", ge=1, le=1024
    )
    cpu_variant: Literal["portable", "avx2", "avx512", "avx512_vnni", "amx"] | None = option(
        None,
        RESOURCES,
        '`"portable"`, `"avx2"`, `"avx512"`, `"avx512_vnni"` or `"amx"`. All give the same output.',
        'The fastest that the CPU supports, other than `"amx"`, which has run only in emulation',
    )
    revision: str | None = option(None, MODEL, "A branch, tag or commit on the hub", "The main branch")
    gguf_file: TextOrPath | None = option(
        None, MODEL, "The [GGUF file](models.md#gguf) to load from a repository or folder", "A folder's only one"
    )
    adapters: dict[Annotated[str, Field(min_length=1)], TextOrPath] | None = option(
        None, MODEL, "[LoRA adapters](training.md#adapters) to load at start, as a map from name to folder or hub name"
    )
    tokenizer: TextOrPath | None = option(None, MODEL, "A hub name or folder to take the tokenizer from", "The model's")
    chat_template: TextOrPath | None = option(None, MODEL, "A Jinja chat template, as text or a file", "The model's")
    reply_format: ReplyFormatName | None = option(
        None,
        MODEL,
        "[How the model writes reasoning and tool calls](agents.md#reply-formats)",
        "From the chat template",
    )
    trust_remote_code: bool = option(False, MODEL, "Allow running Python code from the checkpoint", "Off")
    progress: bool | None = option(None, RESOURCES, "Show a progress bar while loading", "On if there is a terminal")
    trace_content: bool = option(
        False, RESOURCES, "Record prompts and replies in [OpenTelemetry spans](integrations.md#tracing)", "Off"
    )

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
        if self.disk_cache and not self.prefix_cache:
            raise ValueError("disk_cache keeps the prefix cache on disk, so it needs prefix_cache=True")
        if self.disk_cache and self.tensor_parallel > 1:
            raise ValueError(
                "disk_cache can't be combined with tensor_parallel, whose ranks each hold a part of a page"
            )
        if self.max_context and self.kv_cache_tokens and self.max_context > self.kv_cache_tokens:
            raise ValueError(
                f"max_context={self.max_context:,} exceeds kv_cache_tokens={self.kv_cache_tokens:,}: "
                f"raise kv_cache_tokens, or lower max_context to {self.kv_cache_tokens:,}"
            )
        return self
