"""Opens a checkpoint through transformers: its config, its modules on the meta device, and the loaded model."""

import itertools
import re
from typing import Any

import torch
import transformers

from ...errors import ModelError, describe
from ...kernels.backend import HostWeights
from ..checkpoints.leftovers import is_spare
from ..source import ModelSource
from .randomness import OwnRandomness


def _refusal(source: ModelSource, problem: str) -> ModelError:
    """The problem comes after the reason why our own kernels don't run the model, which may be easier to cure."""
    return ModelError(f"{source.why_transformers} {problem}")


def read_config(source: ModelSource, trust_remote_code: bool) -> Any:
    known = source.model_type in transformers.CONFIG_MAPPING
    if not known and not (source.config.get("auto_map") and trust_remote_code):
        cure = (
            "If you trust its own code, pass trust_remote_code=True"
            if source.config.get("auto_map")
            else "Try a newer transformers"
        )
        unknown = source.config.error("model_type", f"transformers doesn't know it. {cure}")
        raise _refusal(source, str(unknown))
    if source.config.get("quantization_config"):
        raise _refusal(source, "That path takes no quantized weights, and this checkpoint has a quantization_config.")
    source.config.expect("is_encoder_decoder", False)
    return transformers.AutoConfig.from_pretrained(**source.files.for_transformers, trust_remote_code=trust_remote_code)


class Outline:
    def __init__(self, source: ModelSource, trust_remote_code: bool) -> None:
        self.source = source
        self.trust_remote_code = trust_remote_code
        self.config = read_config(source, trust_remote_code)
        self.text = self.config.get_text_config()
        self._maker = transformers.AutoModelForCausalLM
        causal = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if not causal and type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            self._maker = transformers.AutoModelForImageTextToText
        try:
            with torch.device("meta"), OwnRandomness():
                self.empty = self._maker.from_config(self.config, trust_remote_code=trust_remote_code)
        except ValueError as error:
            raise self.refusal(f"transformers has no causal language model for it ({describe(error)[:80]})") from error
        self.parameters: int = sum(parameter.numel() for parameter in self.empty.parameters())
        head = self.empty.get_output_embeddings()
        self.vocabulary: int = getattr(head, "out_features", None) or self.text.vocab_size

    def refusal(self, reason: str) -> ModelError:
        return _refusal(self.source, f"There {self.source.files.name} can't run: {reason}.")

    def load(self, dtype: torch.dtype, device: torch.device, host_weights: HostWeights, **options: Any) -> Any:
        if self in host_weights:
            try:
                return host_weights[self].to(device)
            except BaseException:
                host_weights[self].to("cpu")  # `to` works in place, and may have moved some of the weights
                raise
        with OwnRandomness():
            model, report = self._maker.from_pretrained(
                **self.source.files.for_transformers,
                dtype=dtype,
                trust_remote_code=self.trust_remote_code,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # they are refused below, by name
                **options,
            )
        if report["missing_keys"]:
            raise self.refusal(f"its weights lack {min(report['missing_keys'])}")
        if report["mismatched_keys"]:
            raise self.refusal(f"its {min(report['mismatched_keys'])[0]} has another shape than config.json implies")
        modules = dict(model.named_modules())
        for name in sorted(report["unexpected_keys"]):
            layer = re.match(r".*?\.\d+(?=\.)", name)
            owner = layer[0] if layer else name.rpartition(".")[0]
            if owner and owner in modules and not is_spare(name, self.source.stored.get(name)):
                raise self.refusal(f"its weights have {name}, for which its config.json has no place")
        if device.type == "cpu":
            # transformers memory-maps the weights, so overwriting their file would change them or crash the process.
            for tensor in itertools.chain(model.parameters(), model.buffers()):
                tensor.data = tensor.data.clone()
        return model.to(device).eval()


def head_shape(text: Any) -> tuple[int, int]:
    """Returns a layer's number of KV heads, and their size."""
    heads = text.num_attention_heads
    size = getattr(text, "head_dim", None) or text.hidden_size // heads
    return 1 if getattr(text, "multi_query", False) else getattr(text, "num_key_value_heads", None) or heads, size


def differ(ours: torch.Tensor, theirs: torch.Tensor, tolerance: float) -> bool:
    """Returns whether any row of logits is off by more than `tolerance` times its spread."""
    spread = (theirs - theirs.mean(-1, keepdim=True)).norm(dim=-1)
    return not ((ours - theirs).norm(dim=-1) <= tolerance * spread).all()
