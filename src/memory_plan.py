"""Where an engine's memory goes."""

from .results import Result
from .sizes import format_size

_BAR_WIDTH = 32


class MemoryPlan(Result, kw_only=True):
    """How an engine divides its memory. Sizes are in bytes for each device, and `notes` explains unusual choices."""

    model: str
    device: str
    backend: str
    cpu_variant: str | None
    dtype: str
    quantization: str | None
    kv_dtype: str
    tensor_parallel: int
    threads: int
    memory_limit: int
    weights_bytes: int
    kv_cache_bytes: int
    scratch_bytes: int
    graph_bytes: int
    swap_bytes: int
    kv_cache_tokens: int
    max_context: int
    max_running: int
    max_step_tokens: int
    notes: list[str]
    state_bytes: int = 0  # recurrent state that each running request takes from the KV cache, at any length
    offloaded_bytes: int = 0  # weights in host memory, which `weights_bytes` does not count
    adapter_bytes: int = 0
    draft_bytes: int = 0  # all of the draft model's memory
    vision_bytes: int = 0  # the vision encoder's part of `weights_bytes` and `scratch_bytes`
    max_image_tokens: int = 0  # in an image, or in a tile if the model cuts images up. It is 0 if images are refused.

    @property
    def total_bytes(self) -> int:
        """The device memory in use when the KV cache is full. Swap space is not counted."""
        models = self.weights_bytes + self.adapter_bytes + self.draft_bytes
        return models + self.kv_cache_bytes + self.scratch_bytes + self.graph_bytes

    def __str__(self) -> str:
        devices = self.device if self.tensor_parallel == 1 else f"{self.tensor_parallel} x {self.device}"
        kernels = f"{self.backend} ({self.cpu_variant})" if self.cpu_variant else self.backend
        parts = [
            ("weights", self.weights_bytes, self.quantization or self.dtype),
            ("adapters", self.adapter_bytes, ""),
            ("draft", self.draft_bytes, ""),
            ("cache", self.kv_cache_bytes, f"{self.kv_cache_tokens:,} tokens in {self.kv_dtype}"),
            ("scratch", self.scratch_bytes, f"{self.max_step_tokens:,} tokens a step"),
            ("graphs", self.graph_bytes, ""),
            ("unused", self.memory_limit - self.total_bytes, f"of {format_size(self.memory_limit)}"),
        ]
        lines = [f"{self.model} on {devices}, {kernels} back end"]
        for name, size, detail in parts:
            if size > 0:
                bar = "#" * max(1, round(_BAR_WIDTH * size / max(self.memory_limit, self.total_bytes)))
                lines.append(f"  {name:8}{format_size(size):>11}  {bar:{_BAR_WIDTH}}  {detail}".rstrip())
        swap = f"up to {format_size(self.swap_bytes)}, taken on demand" if self.swap_bytes else "none"
        lines.append(f"Longest context: {self.max_context:,} tokens. Requests at once: {self.max_running}.")
        if self.vision_bytes:
            lines.append(
                f"Images: the vision encoder has {format_size(self.vision_bytes)} of the weights and scratch, and "
                f"encodes up to {self.max_image_tokens:,} tokens at once."
            )
        if self.state_bytes:
            lines.append(
                f"State: each running request takes {format_size(self.state_bytes)} of the cache, at any length."
            )
        lines.append(f"Swap: {swap}. Work past that waits its turn.")
        return "\n".join(lines + self.notes)
