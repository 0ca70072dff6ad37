"""A model as its files describe it, before and after its weights are fetched."""

import contextlib
import copy
import math
import re
from typing import Any

import torch

from ..errors import ModelError
from ..kernels.ops import Recording
from .architectures import FAMILIES, WRAPPERS
from .builder import Builder, Shard
from .checkpoints.formats import Formats
from .checkpoints.matrices import Matrices
from .checkpoints.tensors import DTYPES, StoredTensor, open_checkpoint
from .config import ModelConfig
from .files import ModelFiles, read_json

FLOAT_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_MANY_TENSORS = 5000
_BITS = {None: 0, "int8": 8, "int4": 4}
# What other families, forks and training tools use to change the arithmetic, and the values that don't.
_UNIMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "add_cross_attention": (False,),
    "attention_chunk_size": (),
    "attention_multiplier": (),
    "clip_qkv": (),
    "embedding_multiplier": (1,),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "per_layer_config": ({},),
    "residual_multiplier": (1,),
    "rope_interleaved": (False,),
    "use_bidirectional_attention": (False,),
    "dual_chunk_attention_config": ({},),
}
# Tensors that older libraries saved and that no forward pass needs, or that only quantize activations.
_SPARE = re.compile(r"(inv_freq|\.attn\.(masked_)?bias|_shape|\.(input|output|k|v|q|kv)_(scale\w*|zero_point))$")
_PREDICTION_HEAD = "mtp."  # drafts tokens for other engines' speculation


class ModelSource:
    def __init__(self, model: str, revision: str | None = None, progress: bool = False) -> None:
        self.files = ModelFiles(model, revision, progress)
        self.warnings: list[str] = []
        self._check_for_adapter()
        fields = read_json(self.files.require("config.json"))
        if text_type := WRAPPERS.get(str(fields.get("model_type"))):
            fields = _text_fields(ModelConfig(model, fields)) | {"model_type": text_type}
        if "quantization_config" not in fields and self.files.find("quantize_config.json", download=False):
            fields["quantization_config"] = {"quant_method": "gptq", **self.files.json("quantize_config.json")}
        self.model_type = str(fields.get("model_type"))
        self.family = FAMILIES.get(self.model_type)
        if self.family:
            aliases = {usual: fields[own] for own, usual in self.family.aliases.items() if own in fields}
            fields = self.family.defaults | aliases | fields
        self.config = ModelConfig(model, fields)
        self.tensors: dict[str, StoredTensor] = {}
        self.open_weights(download=False)

    def _check_for_adapter(self) -> None:
        files = self.files
        if not files.find("adapter_config.json", download=not files.find("config.json")):
            return
        has_weights = any(files.find(f"adapter_model.{kind}", download=False) for kind in ("safetensors", "bin"))
        if has_weights or not files.folder or not files.find("config.json"):
            raise ModelError(
                f"{files.name} is an adapter (it has adapter_config.json), which headrace does not apply. Merge it "
                "into its base model with PEFT's merge_and_unload, and save that."
            )
        self.warnings.append(f"{files.name} has adapter_config.json but no adapter's weights, so none is applied.")

    def open_weights(self, download: bool) -> None:
        if not self.tensors:
            self.tensors = open_checkpoint(self.files, download)
            if self.model_type in WRAPPERS.values() and any("language_model." in name for name in self.tensors):
                self.tensors = _text_model(self.tensors)

    def for_estimates(self) -> "ModelSource":
        """Opening thousands of experts' tensors for a dozen plans would take long, so those go by the config."""
        if len(self.tensors) < _MANY_TENSORS:
            return self
        outline = copy.copy(self)
        outline.tensors = {}
        return outline

    @property
    def stored_dtype(self) -> torch.dtype:
        """That of the largest float tensor."""
        sizes = [(math.prod(tensor.shape), tensor.dtype) for tensor in self.tensors.values()]
        declared = FLOAT_DTYPES.get(str(self.config.get("dtype", self.config.get("torch_dtype"))))
        if not sizes and not declared and not self.files.folder:
            sizes = self._sizes_on_hub()
        floats = [(size, dtype) for size, dtype in sizes if dtype in FLOAT_DTYPES.values()]
        return max(floats, key=lambda entry: entry[0])[1] if floats else declared or torch.float32

    def _sizes_on_hub(self) -> list[tuple[int, torch.dtype]]:
        from huggingface_hub import get_safetensors_metadata

        with contextlib.suppress(Exception):  # offline, or not safetensors
            counts = get_safetensors_metadata(self.files.name, revision=self.files.revision).parameter_count
            return [(count, DTYPES[name]) for name, count in counts.items()]
        return []

    def record(self, dtype: torch.dtype, quantization: str | None, context: int, shard: Shard) -> Recording:
        assert self.family
        for name, harmless in _UNIMPLEMENTED.items():
            self.config.expect(name, *harmless)
        formats = Formats(self.config, self.tensors)
        builder = Builder(self.config, Matrices(formats, dtype, _BITS[quantization]), shard, context)
        self.family.record(builder)
        for name in sorted(self.tensors.keys() - formats.used):
            layer = re.search(r"\b(?:layers|h)\.(\d+)\.", name)
            if (
                layer
                and not name.startswith(_PREDICTION_HEAD)
                and int(layer[1]) < builder.layers
                and not self._is_spare(name)
            ):
                raise ModelError(
                    f"{name} in {self.tensors[name].path} has no place in the {self.model_type} model that "
                    "config.json describes. Check that both come from the same model."
                )
        return builder.recording

    def _is_spare(self, name: str) -> bool:
        # AutoGPTQ writes a bias of zeros for every layer.
        return bool(_SPARE.search(name)) or (name.endswith(".bias") and not self.tensors[name].read().any())


def _text_fields(wrapper: ModelConfig) -> dict[str, Any]:
    fields = wrapper.fields | wrapper.section("text_config").fields
    if wrapper.get("tie_word_embeddings"):  # the head is the wrapper's own
        fields["tie_word_embeddings"] = True
    return fields


def _text_model(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    return {
        name.replace("language_model.", ""): tensor
        for name, tensor in tensors.items()
        if "language_model." in name or name.startswith("lm_head")
    }
