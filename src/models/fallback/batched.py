"""Runs any other decoder through transformers, with its attention on our paged cache."""

from array import array
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from ...errors import ModelError, describe
from ...kernels.backend import Numerics
from ...kernels.ops import Buffer, Recording
from ...kernels.reference.backend import ReferenceBackend
from ...kernels.step import Limits, Span
from ...kernels.storage import Pages
from ..source import ModelSource

_NAME = "headrace"
_KINDS = ("full_attention", "sliding_attention")
# Arguments by which models ask the attention function for arithmetic that ours lacks.
_UNIMPLEMENTED = ("s_aux", "sinks", "position_bias", "head_mask", "alibi")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """[1, heads, tokens, size] in, and [1, tokens, heads, size] out. The engine is found through the config."""
    return module.config._headrace(
        query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1), options
    ), None


transformers.AttentionInterface.register(_NAME, _attention)


def read_config(source: ModelSource, trust_remote_code: bool) -> Any:
    known = source.model_type in transformers.CONFIG_MAPPING
    if not known and not (source.config.get("auto_map") and trust_remote_code):
        cure = (
            "If you trust its own code, pass trust_remote_code=True"
            if source.config.get("auto_map")
            else "Try a newer transformers"
        )
        raise source.config.error("model_type", f"neither headrace nor transformers knows it. {cure}")
    source.config.expect("quantization_config")
    source.config.expect("is_encoder_decoder", False)
    files = source.files
    return transformers.AutoConfig.from_pretrained(
        files.folder or files.name, revision=files.revision, trust_remote_code=trust_remote_code
    )


class TransformersBackend(ReferenceBackend):
    """A step's tokens go through the model as one row, with their own positions."""

    name = "transformers"

    def __init__(self, source: ModelSource, numerics: Numerics, trust_remote_code: bool) -> None:
        self._source = source
        self._trust = trust_remote_code
        self._config = read_config(source, trust_remote_code)
        self._text = text = self._config.get_text_config()
        if odd := [kind for kind in getattr(text, "layer_types", None) or () if kind not in _KINDS]:
            raise self._refusal(f"its layer_types include {odd[0]}")
        if "longrope" in str(getattr(text, "rope_parameters", "")):
            raise self._refusal("its longrope rope_parameters would change with the batch")
        try:
            with torch.device("meta"):
                outline = transformers.AutoModelForCausalLM.from_config(
                    self._config, trust_remote_code=trust_remote_code
                )
        except ValueError as error:
            raise self._refusal("transformers has no causal language model for it") from error
        if not outline._supports_attention_backend and not outline._can_set_attn_implementation():
            raise self._refusal("it does not use transformers' attention interface")
        self._parameters: int = sum(parameter.numel() for parameter in outline.parameters())
        heads = text.num_attention_heads
        size = getattr(text, "head_dim", None) or text.hidden_size // heads
        kv_heads = 1 if getattr(text, "multi_query", False) else getattr(text, "num_key_value_heads", None) or heads
        logits = Buffer(text.vocab_size, wide=True, per_logit_row=True)
        super().__init__(Recording(logits), numerics)
        self._pages = [Pages(kv_heads, size, size) for _ in range(text.num_hidden_layers)]
        self.storage = list(self._pages)

    def _refusal(self, reason: str) -> ModelError:
        return ModelError(f"{self._source.files.name} (model_type {self._source.model_type}) can't run: {reason}.")

    def weights_bytes(self) -> int:
        return self._parameters * self.numerics.dtype.itemsize

    def scratch_bytes(self, limits: Limits) -> int:
        return super().scratch_bytes(limits) + 128 * limits.tokens * int(self._text.hidden_size)

    def load(self, limits: Limits, loaded: Callable[[int], None]) -> None:
        super().load(limits, loaded)
        files = self._source.files
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            files.folder or files.name,
            revision=files.revision,
            dtype=self.numerics.dtype,
            trust_remote_code=self._trust,
            attn_implementation="eager",
            output_loading_info=True,
        )
        if report["missing_keys"]:
            raise self._refusal(f"its weights lack {min(report['missing_keys'])}")
        self._model = model.to(self.device).eval()
        loaded(self.weights_bytes())
        self._switch_attention()

    def _switch_attention(self) -> None:
        """Checks that the model, fed token by token through our cache, still gives its own logits."""
        tokens = [(7 * i + 3) % self.recording.logits.width for i in range(min(6, self.limits.context))]
        with torch.inference_mode():
            expected = self._model(torch.tensor([tokens], device=self.device), use_cache=False).logits[0, -1].float()
        for module in self._model.modules():
            if config := getattr(module, "config", None):
                config._attn_implementation = _NAME
                config._headrace = self._attend
        tables = [array("i", [self.limits.blocks - 1])]
        try:
            for start, token in enumerate(tokens):
                self.forward([Span(start, [token], tables, 1)])
        except ModelError:
            raise
        except Exception as error:
            raise self._refusal(f"it does not fit our paged attention ({describe(error)})") from error
        error_size = (self.buffers[self.recording.logits][0] - expected).norm() / (expected - expected.mean()).norm()
        if not error_size < (0.001 if self.numerics.dtype == torch.float32 and not self.numerics.int8_cache else 0.1):
            raise self._refusal("it gives other logits on a paged cache than by itself")

    def forward(self, spans: list[Span]) -> None:
        self.begin(spans)
        self._layer = 0
        with torch.inference_mode():
            output = self._model(
                self.tokens[None], position_ids=self.positions[None], use_cache=False, logits_to_keep=self.logit_rows
            )
        if self._layer != len(self._pages):
            raise self._refusal("not all of its layers use transformers' attention interface")
        logits = output.logits[0]
        self.buffers[self.recording.logits][: len(self.logit_rows)] = (
            logits if len(logits) == len(self.logit_rows) else logits[self.logit_rows]
        )

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
        for name in _UNIMPLEMENTED:
            if options.get(name) is not None:
                raise self._refusal(f"its attention takes {name}")
        layer = self._layer
        self._layer += 1
        kinds = getattr(self._text, "layer_types", None)
        # Some models state their window only in the mask, which is not built for us.
        window = getattr(self._text, "sliding_window", None) if not kinds or kinds[layer] == _KINDS[1] else None
        window = options.get("sliding_window", window)
        paged = self.paged(self._pages[layer])
        paged.store(keys, values)
        scale = options.get("scaling") or queries.shape[-1] ** -0.5
        return paged.attend(queries, scale, window or 0, options.get("softcap") or 0, None).to(queries.dtype)[None]
