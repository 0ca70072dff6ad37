"""Engine options."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from .errors import HeadraceError, InvalidConfig
from .sizes import parse_size
from .validation import Options


def _bytes(size: Any) -> Any:
    return parse_size(size) if isinstance(size, str) else size


def _text(path: Any) -> Any:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


Size = Annotated[int, BeforeValidator(_bytes), Field(ge=0)]
TextOrPath = Annotated[str, BeforeValidator(_text), Field(min_length=1)]
ReplyFormatName = Literal[
    "hermes", "qwen_xml", "glm", "gemma4", "gpt_oss", "mistral", "mistral_call_id", "mistral_array", "llama3",
    "deepseek", "deepseek_r1", "kimi", "phi4_mini", "lfm",
]  # fmt: skip


class EngineConfig(Options):
    """How an engine is set up. No option is needed; docs/reference.md describes each."""

    _error: ClassVar[type[HeadraceError]] = InvalidConfig
    _other_engines_names: ClassVar[dict[str, str]] = {
        "gpu_memory_utilization": "memory_limit",
        "cpu_offload_gb": "host_memory_limit",
        "max_model_len": "max_context",
        "max_num_seqs": "max_running",
        "max_num_batched_tokens": "max_step_tokens",
        "num_gpu_blocks_override": "kv_cache_tokens",
        "enable_prefix_caching": "prefix_cache",
        "kv_cache_dtype": "kv_dtype",
        "preemption_mode": "preemption",
        "tensor_parallel_size": "tensor_parallel",
    }

    device: str | None = None
    backend: Literal["triton", "native", "reference"] | None = None
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    memory_limit: Size | None = None
    kv_cache_tokens: int | None = Field(default=None, ge=16)
    offload: Literal["auto", "off"] = "auto"
    host_memory_limit: Size | None = None
    swap_space: Size | None = None
    swap_dir: Path | None = None
    preemption: Literal["auto", "swap", "recompute"] = "auto"
    max_context: int | None = Field(default=None, ge=2)
    max_running: int | None = Field(default=None, ge=1, le=4096)
    max_step_tokens: int | None = Field(default=None, ge=1, le=65536)
    max_queued: int = Field(default=131_072, ge=1)
    when_full: Literal["wait", "reject"] = "wait"
    prefix_cache: bool = True
    quantization: Literal["int8", "int4"] | None = None
    kv_dtype: Literal["int8"] | None = None
    deterministic: bool = True
    tensor_parallel: int = Field(default=1, ge=1, le=64)
    speculation: Literal["auto", "ngram", "off"] = "auto"
    threads: int | None = Field(default=None, ge=1, le=1024)
    cpu_variant: Literal["portable", "avx2", "avx512", "avx512_vnni"] | None = None
    revision: str | None = None
    gguf_file: TextOrPath | None = None
    tokenizer: TextOrPath | None = None
    chat_template: TextOrPath | None = None
    reply_format: ReplyFormatName | None = None
    trust_remote_code: bool = False
    progress: bool | None = None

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
