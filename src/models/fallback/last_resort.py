"""Runs any causal language model that transformers can, with transformers' own cache, a request at a time.

The scheduler's blocks hold nothing here. They count room, and a request's first block names it. A cache can be
made again from its request's tokens, so any may be dropped: after a failed step, or when they outgrow the plan.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...kernels.backend import Kept, Numerics
from ...kernels.ops import Buffer, Recording
from ...kernels.reference.backend import ReferenceBackend
from ...kernels.step import Limits, Span
from ...kernels.storage import Pages, State
from .outline import Outline, differ

_CACHE_NAMES = ("past_key_values", "cache_params", "cache", "state", "mems")
_SCORES_AT_ONCE = 2**18  # for each head, so a piece of a prompt is shorter the more it must attend to


@dataclass
class _Request:
    tokens: list[int] = field(default_factory=list)
    cache: dict[str, Any] = field(default_factory=dict)  # as the model's keyword
    cached: int = 0  # tokens
    bytes: int = 0

    def drop_cache(self) -> None:
        self.cache = {}
        self.cached = self.bytes = 0


class LastResortBackend(ReferenceBackend):
    name = "transformers"
    has_paged_cache = False

    def __init__(self, outline: Outline, numerics: Numerics, obstacle: str) -> None:
        super().__init__(
            Recording(Buffer(outline.vocabulary, fp32=True, per_logit_row=True)), replace(numerics, int8_cache=False)
        )
        self._outline = outline
        self.storage = _estimate_storage(outline.text)
        self.warning = (
            f"{outline.source.model_type} models run through transformers with its own cache, a request at a time, "
            f"since {obstacle}. Requests take turns and gain nothing from a batch, and there is no prefix cache, "
            "swap, speculation or int8 cache. Answers vary with load within rounding."
        )

    def weights_bytes(self) -> int:
        return self._outline.parameters * self.numerics.dtype.itemsize

    def scratch_bytes(self, limits: Limits) -> int:
        text = self._outline.text
        scores = 16 * _count(text, "num_attention_heads", 1) * max(_SCORES_AT_ONCE, limits.context)
        return super().scratch_bytes(limits) + scores + 256 * limits.tokens * _count(text, "hidden_size", 1024)

    def load(self, limits: Limits, loaded: Callable[[int], None]) -> None:
        super().load(replace(limits, blocks=1), loaded)
        self.limits = limits
        self.slabs.size = self.slabs.held = limits.blocks - 1  # they only count what transformers' caches hold
        self._room = limits.blocks * self.layout.block_bytes
        self._requests: OrderedDict[int, _Request] = OrderedDict()  # least recently run first
        self._model = self._outline.load(self.numerics.dtype, self.device, self.kept)
        self._keywords = inspect.signature(self._model.forward).parameters
        loaded(self.weights_bytes())
        self._piece = 0
        self._check_causal()
        # The most tokens that its cache is known to take at a time, after the first piece.
        for self._piece in (limits.tokens, 1, 0):
            if not self._piece or self._continues_in(min(self._piece, 5)):
                break

    def weights_on_host(self) -> Kept:
        return {self._outline: self._model.to("cpu")}

    def _check_causal(self) -> None:
        """transformers will also put a language model's head on an encoder."""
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
        """If it fails, the request is left without a cache."""
        cache, cached = request.cache, request.cached
        request.drop_cache()
        options = {"logits_to_keep": rows} if "logits_to_keep" in self._keywords else {}
        with torch.inference_mode():
            ids = torch.tensor([tokens], device=self.device)
            output = self._model(input_ids=ids, use_cache=self._piece > 0, **cache, **options)
        if name := next((name for name in _CACHE_NAMES if output.get(name) is not None), None):
            request.cache = {"cache" if "cache" in self._keywords else name: output[name]}
        request.cached = cached + len(tokens)
        logits: Tensor = output.logits[0, -rows:].float()
        return logits

    def forward(self, spans: list[Span]) -> None:
        self.begin(spans)
        tokens = iter(self.tokens.tolist())
        logits = []
        for span in spans:
            name = span.tables[0][0]
            request = self._requests.pop(name, None) or _Request()
            self._requests[name] = request
            request.tokens[span.start :] = [next(tokens) for _ in span.tokens]
            logits.append(self._advance(request, span))
            self._make_room(request)
        self.logits[: len(self.logit_rows)] = torch.cat(logits)

    def _advance(self, request: _Request, span: Span) -> Tensor:
        if request.cached != span.start or not self._piece:
            request.drop_cache()
        logits = []
        while (start := request.cached) < span.end:
            if not self._piece:
                size = span.end
            else:
                size = min(self._piece if start else self.limits.tokens, max(1, _SCORES_AT_ONCE // (start + 512)))
            end = min(start + size, span.end)
            wanted = min(end - start, end - (span.end - span.logit_rows))
            piece = self._call(request, request.tokens[start:end], max(1, wanted))
            logits += [piece] if wanted > 0 else []
        return torch.cat(logits)

    def _make_room(self, latest: _Request) -> None:
        """The plan's sizes are estimates, and nobody says when a request has ended, so the caches are measured."""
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
    except Exception:  # it differs between layers
        value = None
    return value if type(value) is int and value > 0 else default


def _estimate_storage(text: Any) -> list[Pages | State]:
    """As if every layer had keys and values, and a state too if the config speaks of one. Neither is ever allocated."""
    layers, width = _count(text, "num_hidden_layers", 1), _count(text, "hidden_size", 1024)
    heads = _count(text, "num_attention_heads", 0)
    size = _count(text, "qk_head_dim", 0) or _count(text, "head_dim", width // (heads or 1))
    pages = Pages(layers * _count(text, "num_key_value_heads", heads), size, size) if heads else Pages(1, 16, 16)
    depth = max(
        _count(text, name, 0) for name in ("state_size", "mamba_d_state", "ssm_state_size", "linear_key_head_dim")
    )
    # The scheduler keeps two places for a state. This is half of one that is twice the model's width.
    return [pages, State((layers, depth, width))] if depth else [pages]
