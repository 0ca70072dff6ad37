"""Runs any causal language model that transformers can, with transformers' own cache, one request at a time.

The scheduler's blocks hold nothing here. They only count memory, and a request is identified by its first block. A
request's cache can be rebuilt from its tokens, so any cache may be dropped: after a failed step, or when the caches
outgrow the plan.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...kernels.backend import Backend, HostWeights, LoadOptions, Numerics
from ...kernels.reference.eager import EagerStep, eager_scratch_bytes
from ...kernels.resources import Resources
from ...kernels.step import Draws, Limits, Sampled, Span
from ...kernels.storage import Pages, State, Storage
from .outline import Outline, differ
from .randomness import OwnRandomness
from .spec import TransformersSpec

_CACHE_NAMES = ("past_key_values", "cache_params", "cache", "state", "mems")
_SCORES_AT_ONCE = 2**18  # for each head, so prefill chunks get shorter as the context grows


@dataclass
class _Request:
    tokens: list[int] = field(default_factory=list)
    cache: dict[str, Any] = field(default_factory=dict)  # as a keyword argument for the model
    cached: int = 0  # tokens
    bytes: int = 0

    def drop_cache(self) -> None:
        self.cache = {}
        self.cached = self.bytes = 0


class LastResortSpec(TransformersSpec):
    has_paged_cache = False

    def __init__(self, outline: Outline, numerics: Numerics, obstacle: str) -> None:
        super().__init__(outline, replace(numerics, int8_cache=False))
        self.warning = (
            f"{outline.source.model_type} models run through transformers with its own cache, a request at a time, "
            f"since {obstacle}. Requests take turns and gain nothing from a batch, and there is no prefix cache, "
            "swap, speculation or int8 cache. Answers vary with load within rounding."
        )

    def list_storage(self) -> list[Storage]:
        return _estimate_storage(self.outline.text)

    def scratch_bytes(self, limits: Limits) -> int:
        text = self.outline.text
        scores = 16 * _count(text, "num_attention_heads", 1) * max(_SCORES_AT_ONCE, limits.context)
        return eager_scratch_bytes(self, limits) + scores + 256 * limits.tokens * _count(text, "hidden_size", 1024)

    def _build(self, options: LoadOptions, resources: Resources) -> Backend:
        return LastResortBackend(self, options, resources)


class LastResortBackend(Backend):
    def __init__(self, spec: LastResortSpec, options: LoadOptions, resources: Resources) -> None:
        super().__init__(spec, options, resources)
        limits = options.limits
        self._outline = spec.outline
        self._step = EagerStep(self.device)
        self._room = limits.blocks * self.layout.block_bytes
        self._requests: OrderedDict[int, _Request] = OrderedDict()  # least recently run first
        self._model = spec.outline.load(self.numerics.dtype, self.device, options.host_weights)
        self._keywords = inspect.signature(self._model.forward).parameters
        options.progress(spec.weights_bytes())
        self._chunk = 0
        self._check_causal()
        # Find the most tokens that the model's cache takes at a time after the first chunk, or 0 if it takes none.
        for self._chunk in (limits.tokens, 1, 0):
            if not self._chunk or self._continues_in(min(self._chunk, 5)):
                break

    def weights_on_host(self) -> HostWeights:
        return {self._outline: self._model.to("cpu")}

    def _check_causal(self) -> None:
        """Refuses an encoder, on which transformers will also put a language-model head."""
        one, other = (self._call(_Request(), [3, 4, last, last], 4)[:2] for last in (5, 6))
        if differ(one, other, 0.001 if self.numerics.dtype == torch.float32 else 0.05):
            raise self._outline.refusal("it is no decoder, since a token's logits depend on those after it")

    def _continues_in(self, size: int) -> bool:
        tokens = [(7 * i + 3) % self.recording.logit_count for i in range(min(6 + 2 * size, self.limits.context))]
        request = _Request()
        try:
            expected = self._call(_Request(), tokens, len(tokens))[-1]
            logits = self._call(request, tokens[:6], 1)
            for start in range(6, len(tokens), size):
                logits = self._call(request, tokens[start : start + size], 1)
        except Exception:
            return False
        return not differ(logits[-1], expected, 0.001 if self.numerics.dtype == torch.float32 else 0.1)

    def _call(self, request: _Request, tokens: list[int], rows: int) -> Tensor:
        """Runs one chunk. If that fails, the request is left without a cache."""
        cache, cached = request.cache, request.cached
        request.drop_cache()
        options = {"logits_to_keep": rows} if "logits_to_keep" in self._keywords else {}
        with torch.inference_mode(), OwnRandomness():  # some draw as they run, as Reformer does for its hashes
            ids = torch.tensor([tokens], device=self.device)
            output = self._model(input_ids=ids, use_cache=self._chunk > 0, **cache, **options)
        if name := next((name for name in _CACHE_NAMES if output.get(name) is not None), None):
            request.cache = {"cache" if "cache" in self._keywords else name: output[name]}
        request.cached = cached + len(tokens)
        logits: Tensor = output.logits[0, -rows:].float()
        return logits

    def forward(self, spans: list[Span]) -> None:
        self._step.begin(spans)
        tokens = iter(self._step.tokens.tolist())
        logits = []
        for span in spans:
            name = span.tables[0][0]
            request = self._requests.pop(name, None) or _Request()
            self._requests[name] = request
            request.tokens[span.start :] = [next(tokens) for _ in span.tokens]
            logits.append(self._advance(request, span))
            self._make_room(request)
        self.logits[: len(self._step.logit_rows)] = torch.cat(logits)

    def sample(self, draws: Draws) -> Callable[[], Sampled]:
        return self._step.sample(self.logits, draws)

    def _advance(self, request: _Request, span: Span) -> Tensor:
        if request.cached != span.start or not self._chunk:
            request.drop_cache()
        logits = []
        while (start := request.cached) < span.end:
            if not self._chunk:
                size = span.end
            else:
                size = min(self._chunk if start else self.limits.tokens, max(1, _SCORES_AT_ONCE // (start + 512)))
            end = min(start + size, span.end)
            wanted = min(end - start, end - (span.end - span.logit_rows))
            chunk = self._call(request, request.tokens[start:end], max(1, wanted))
            logits += [chunk] if wanted > 0 else []
        return torch.cat(logits)

    def _make_room(self, latest: _Request) -> None:
        """Measures the caches and drops the oldest, since the plan only estimates and no request's end is reported."""
        storages = (tensor.untyped_storage() for tensor in _tensors_in(latest.cache, set()))
        latest.bytes = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        held = sum(request.bytes for request in self._requests.values())
        for request in self._requests.values():
            if held <= self._room or request is latest:
                break
            held -= request.bytes
            request.drop_cache()


def _tensors_in(value: Any, seen: set[int]) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif id(value) not in seen and not isinstance(value, type | torch.nn.Module):
        seen.add(id(value))
        parts = value.values() if isinstance(value, dict) else getattr(value, "__dict__", {}).values()
        for part in value if isinstance(value, list | tuple) else parts:
            yield from _tensors_in(part, seen)


def _count(text: Any, name: str, default: int) -> int:
    try:
        value = getattr(text, name, None)
    except Exception:  # the field differs between layers
        value = None
    return value if type(value) is int and value > 0 else default


def _estimate_storage(text: Any) -> list[Storage]:
    """Assumes that every layer has keys and values, and a state too if the config names one. None is allocated."""
    layers, width = _count(text, "num_hidden_layers", 1), _count(text, "hidden_size", 1024)
    heads = _count(text, "num_attention_heads", 0)
    size = _count(text, "qk_head_dim", 0) or _count(text, "head_dim", width // (heads or 1))
    pages = Pages(layers * _count(text, "num_key_value_heads", heads), size, size) if heads else Pages(1, 16, 16)
    state_size = max(
        _count(text, name, 0) for name in ("state_size", "mamba_d_state", "ssm_state_size", "linear_key_head_dim")
    )
    # A real state is about twice the model's width. The scheduler counts two state slots, so each gets half.
    return [pages, State((layers, state_size, width))] if state_size else [pages]
