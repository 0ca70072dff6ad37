"""Runs a decoder through transformers, with its attention on our paged cache."""

from array import array
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from ...kernels.backend import Kept, Numerics
from ...kernels.ops import Buffer, Recording
from ...kernels.reference.attention import Scoring
from ...kernels.reference.backend import ReferenceBackend
from ...kernels.step import Limits, Span
from ...kernels.storage import Pages
from .outline import Outline, differ, head_shape

_NAME = "headrace"
KINDS = ("full_attention", "sliding_attention")
# Arguments by which models ask the attention function for arithmetic that ours lacks.
_UNIMPLEMENTED = ("s_aux", "sinks", "position_bias", "head_mask", "alibi")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """[1, heads, tokens, size] in, and [1, tokens, heads, size] out. The engine is found through the config."""
    queries, keys, values = (each[0].transpose(0, 1) for each in (query, key, value))
    return module.config.headrace_attend(queries, keys, values, options)[None], None


transformers.AttentionInterface.register(_NAME, _attention)


class Unfit(Exception):
    """The model does something that our paged attention does not."""


class PagedModel(ReferenceBackend):
    """A step's tokens go through the model as one row, with their own positions."""

    name = "transformers"

    def __init__(self, text: Any, vocabulary: int, numerics: Numerics, slides: bool) -> None:
        """`slides` is whether a `sliding_window` in the config means what it says."""
        super().__init__(Recording(Buffer(vocabulary, fp32=True, per_logit_row=True)), numerics)
        self._text = text
        self._slides = slides
        kv_heads, size = head_shape(text)
        self._pages = [Pages(kv_heads, size, size) for _ in range(text.num_hidden_layers)]
        self.storage = list(self._pages)

    def adopt(self, model: Any) -> None:
        self._model = model
        for module in model.modules():
            if config := getattr(module, "config", None):
                config._attn_implementation = _NAME
                config.headrace_attend = self._attend

    def forward(self, spans: list[Span]) -> None:
        self.begin(spans)
        self._layer = 0
        with torch.inference_mode():
            output = self._model(
                self.tokens[None], position_ids=self.positions[None], use_cache=False, logits_to_keep=self.logit_rows
            )
        if self._layer != len(self._pages):
            raise Unfit("not all of its layers use transformers' attention interface")
        logits = output.logits[0]
        self.logits[: len(self.logit_rows)] = logits if len(logits) == len(self.logit_rows) else logits[self.logit_rows]

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
        for name in _UNIMPLEMENTED:
            if options.get(name) is not None:
                raise Unfit(f"its attention takes {name}")
        layer = self._layer
        self._layer += 1
        kinds = getattr(self._text, "layer_types", None)
        # Some models state their window only in the mask, which is not built for us.
        window = getattr(self._text, "sliding_window", None) if not kinds or kinds[layer] == KINDS[1] else None
        window = options.get("sliding_window", window) if self._slides else None
        paged = self.paged(self._pages[layer])
        paged.store(keys, values)
        scale = options.get("scaling") or queries.shape[-1] ** -0.5
        return paged.attend(queries, Scoring(scale, window or 0, cap=options.get("softcap") or 0)).to(queries.dtype)


class BatchedBackend(PagedModel):
    def __init__(self, outline: Outline, numerics: Numerics, slides: bool) -> None:
        super().__init__(outline.text, outline.vocabulary, numerics, slides)
        self._outline = outline
        self.warning = (
            f"{outline.source.model_type} models run through transformers, batched on our cache. That is slower than "
            "our own kernels, and answers vary with load within rounding."
        )

    def weights_bytes(self) -> int:
        return self._outline.parameters * self.numerics.dtype.itemsize

    def weights_on_host(self) -> Kept:
        return {self._outline: self._model.to("cpu")}

    def scratch_bytes(self, limits: Limits) -> int:
        return super().scratch_bytes(limits) + 128 * limits.tokens * int(self._text.hidden_size)

    def load(self, limits: Limits, loaded: Callable[[int], None]) -> None:
        """Checks that the real weights too, fed token by token through our cache, give their own logits."""
        super().load(limits, loaded)
        model = self._outline.load(self.numerics.dtype, self.device, self.kept, attn_implementation="eager")
        loaded(self.weights_bytes())
        if self.kept:
            return self.adopt(model)
        tokens = [(7 * i + 3) % self.recording.logit_count for i in range(min(6, limits.context))]
        with torch.inference_mode():
            expected = model(torch.tensor([tokens], device=self.device), use_cache=False).logits[0, -1].float()
        self.adopt(model)
        for start, token in enumerate(tokens):
            self.forward([Span(start, [token], [array("i", [limits.blocks - 1])], 1)])
        exact = self.numerics.dtype == torch.float32 and not self.numerics.int8_cache
        if differ(self.logits[0], expected, 0.001 if exact else 0.1):
            raise self._outline.refusal("it gives other logits on a paged cache than by itself")
