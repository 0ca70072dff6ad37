"""Runs a decoder through transformers, with its attention on our paged KV cache."""

import weakref
from array import array
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from ...kernels.backend import Backend, HostWeights, LoadOptions, Numerics
from ...kernels.reference.attention import PagedLayer, Scoring
from ...kernels.reference.eager import EagerStep, eager_scratch_bytes
from ...kernels.resources import Resources
from ...kernels.rowmajor import PageViews, view_pages
from ...kernels.step import Draws, Limits, Sampled, Span
from ...kernels.storage import Pages, Storage
from .outline import Outline, differ, head_shape
from .spec import TransformersSpec

_NAME = "headrace"
LAYER_TYPES = ("full_attention", "sliding_attention")
# Arguments by which models ask the attention function for arithmetic that ours lacks.
_UNIMPLEMENTED = ("s_aux", "sinks", "position_bias", "head_mask", "alibi")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, size] and returns [1, tokens, heads, size]. The config leads to the `PagedModel`."""
    queries, keys, values = (each[0].transpose(0, 1) for each in (query, key, value))
    return module.config.headrace_attend()(queries, keys, values, options)[None], None


transformers.AttentionInterface.register(_NAME, _attention)


class Unfit(Exception):
    """The model does something that our paged attention does not."""


def layer_pages(text: Any) -> list[Pages]:
    kv_heads, size = head_shape(text)
    return [Pages(kv_heads, size, size) for _ in range(text.num_hidden_layers)]


class PagedModel:
    """Redirects a transformers model's attention to a paged KV cache.

    A step's tokens go through the model as one sequence, each with its own position. `views` has each layer's
    pages, which all share one block table. `slides` is whether the model really applies its `sliding_window`.
    """

    def __init__(self, model: Any, text: Any, views: dict[Pages, PageViews], slides: bool) -> None:
        self._model = model
        self._text = text
        self._layers = list(views.items())
        self._slides = slides
        self._step = EagerStep(torch.device("cpu"))
        self._layer = 0
        for module in model.modules():
            if config := getattr(module, "config", None):
                config._attn_implementation = _NAME
                # The model outlives a sleep if its weights are kept, and must not keep the KV cache alive.
                config.headrace_attend = weakref.WeakMethod(self._attend)

    def logits(self, step: EagerStep) -> Tensor:
        self._step = step
        self._layer = 0
        with torch.inference_mode():
            output = self._model(
                step.tokens[None], position_ids=step.positions[None], use_cache=False, logits_to_keep=step.logit_rows
            )
        if self._layer != len(self._layers):
            raise Unfit("not all of its layers use transformers' attention interface")
        logits: Tensor = output.logits[0]
        return logits if len(logits) == len(step.logit_rows) else logits[step.logit_rows]

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
        for name in _UNIMPLEMENTED:
            if options.get(name) is not None:
                raise Unfit(f"its attention takes {name}")
        layer = self._layer
        self._layer += 1
        kinds = getattr(self._text, "layer_types", None)
        # Some models state their window only in the mask, which transformers doesn't build for custom attention.
        window = getattr(self._text, "sliding_window", None) if not kinds or kinds[layer] == LAYER_TYPES[1] else None
        window = options.get("sliding_window", window) if self._slides else None
        paged = PagedLayer(*self._layers[layer], table=0, spans=self._step.spans)
        paged.store(keys, values)
        scale = options.get("scaling") or queries.shape[-1] ** -0.5
        scoring = Scoring(scale, window or 0, cap=options.get("softcap") or 0)
        return paged.attend(queries, self._step.positions, scoring).to(queries.dtype)


class BatchedSpec(TransformersSpec):
    def __init__(self, outline: Outline, numerics: Numerics, slides: bool) -> None:
        self.pages = layer_pages(outline.text)
        super().__init__(outline, numerics)
        self.slides = slides
        self.warning = (
            f"{outline.source.model_type} models run through transformers, batched on our cache. That is slower than "
            "our own kernels, and answers vary with load within rounding."
        )

    def list_storage(self) -> list[Storage]:
        return list(self.pages)

    def scratch_bytes(self, limits: Limits) -> int:
        return eager_scratch_bytes(self, limits) + 128 * limits.tokens * int(self.outline.text.hidden_size)

    def _build(self, options: LoadOptions, resources: Resources) -> Backend:
        return BatchedBackend(self, options, resources)


class BatchedBackend(Backend):
    def __init__(self, spec: BatchedSpec, options: LoadOptions, resources: Resources) -> None:
        """Checks that the real weights, fed token by token through the paged KV cache, give transformers' logits."""
        super().__init__(spec, options, resources)
        self._outline = outline = spec.outline
        self._step = EagerStep(self.device)
        self._model = outline.load(self.numerics.dtype, self.device, options.host_weights, attn_implementation="eager")
        options.progress(spec.weights_bytes())
        views = {each: view_pages(each, self.numerics, self.cache, self.places[each].offset) for each in spec.pages}
        if options.host_weights:  # they were checked at the first load
            self._paged = PagedModel(self._model, outline.text, views, spec.slides)
            return
        tokens = [(7 * i + 3) % outline.vocabulary for i in range(min(6, self.limits.context))]
        with torch.inference_mode():
            expected = self._model(torch.tensor([tokens], device=self.device), use_cache=False).logits[0, -1].float()
        self._paged = PagedModel(self._model, outline.text, views, spec.slides)
        for start, token in enumerate(tokens):
            self.forward([Span(start, [token], [array("i", [self.limits.blocks - 1])], 1)])
        exact = self.numerics.dtype == torch.float32 and not self.numerics.int8_cache
        if differ(self.logits[0], expected, 0.001 if exact else 0.1):
            raise outline.refusal("it gives other logits on a paged cache than by itself")

    def forward(self, spans: list[Span]) -> None:
        self._step.begin(spans)
        self.logits[: len(self._step.logit_rows)] = self._paged.logits(self._step)

    def sample(self, draws: Draws) -> Callable[[], Sampled]:
        return self._step.sample(self.logits, draws)

    def weights_on_host(self) -> HostWeights:
        return {self._outline: self._model.to("cpu")}
