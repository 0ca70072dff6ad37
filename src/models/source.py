"""A model as its files describe it, before and after its weights are fetched."""

import contextlib
import copy
import math
from functools import cached_property
from typing import Any

import torch

from ..errors import ModelError
from ..kernels.recording import Recording
from . import lora
from .architectures import ENCODERS, FAMILIES
from .architectures.family import Family
from .architectures.gemma4 import ASSISTANT
from .assistant import Assistant
from .builder import Builder, Shard
from .checkpoints.formats import Formats
from .checkpoints.leftovers import first_stray, is_spare
from .checkpoints.matrices import Matrices
from .checkpoints.quantization_config import find_quantization_config
from .checkpoints.tensors import DTYPES, StoredTensor, open_checkpoint, open_module
from .config import ModelConfig, Unimplemented
from .files import ModelFiles, read_json
from .gguf.files import GgufFiles, open_files
from .gguf.names import usual_tensors
from .layers.pooling import end_decoder
from .peft_models import copy_of_adapter
from .pooling import Pooling, read_pooling
from .vision.encoders import open_vision
from .vision.family import VisionFamily
from .vision.names import vision_tensors
from .wrappers import decoder_tensors, encoder_tensors, is_bare, text_fields, text_name, text_tensors

FLOAT_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_MANY_TENSORS = 5000
_BITS = {None: 0, "int8": 8, "int4": 4}
# Config fields by which other families, forks and training tools change the arithmetic, with their harmless values.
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


class ModelSource:
    def __init__(
        self, model: str, revision: str | None = None, progress: bool = False, gguf_file: str | None = None
    ) -> None:
        self.files = open_files(model, revision, progress, gguf_file)
        self.warnings: list[str] = []
        self.own_adapter: lora.Lora | None = None  # set if the model is itself a LoRA adapter
        self.tokenizer_files: ModelFiles | None = None  # set if that adapter has its own tokenizer
        self._pooling_files = self.files
        self._take_own_adapter(progress)
        fields = self.files.json("config.json") or read_json(self.files.require("config.json"))
        self.config = ModelConfig(model, fields)
        self.config.fields["quantization_config"] = find_quantization_config(self.files, self.config) or None
        self.model_type = str(fields.get("model_type"))
        self.family: Family | None = None
        self.why_transformers = f"{self.model_type} models run through transformers."  # if there is no family
        self.stored: dict[str, StoredTensor] = {}  # every tensor, by its name in the files
        self.tensors: dict[str, StoredTensor] = {}  # the text model's tensors, and the vision encoder's
        self.module_tensors: dict[str, StoredTensor] = {}  # the tensors of sentence-transformers modules
        self.used: set[str] = set()  # the names of the tensors that the first rank reads
        self.has_mtp_head = False  # this is known once the model has been recorded
        self.assistant: Assistant | None = None
        self._wrapped = self._is_pooling_refused = False
        self.pooling: Pooling | None = None
        self.why_no_pooling = f"{self.files.name} has no modules.json to say how a text becomes a vector."
        self._find_family()
        self._find_pooling()
        self.open_weights(download=False)

    def _find_family(self) -> None:
        inner = text_fields(self.config)
        fields = inner or self.config.fields
        model_type = str(fields.get("model_type"))
        family = FAMILIES.get(model_type) or (None if fields.get("is_decoder") else ENCODERS.get(model_type))
        if not family:
            return
        config = ModelConfig(self.config.model, family.complete(fields))
        if self._may_fall_back(family, config) and (lack := _unimplemented(family, config)):
            self.why_transformers = f"{lack} So it runs through transformers."
            self.warnings.append(self.why_transformers)
            return
        self.family, self.config, self.model_type = family, config, model_type
        self._wrapped = inner is not None

    def _may_fall_back(self, family: Family, config: ModelConfig) -> bool:
        """The fallback only generates, from float weights. Recording any other model names what our kernels lack."""
        pools = family.is_encoder or self._pooling_files.find("modules.json")
        return not (pools or self.files.gguf_file or self.own_adapter or config.get("quantization_config"))

    @property
    def is_encoder(self) -> bool:
        return bool(self.family and self.family.is_encoder)

    def _find_pooling(self) -> None:
        """A decoder whose pooling we lack can still generate."""
        if not self.family:
            self.why_no_pooling = f"{self.why_transformers} That path only generates."
            return
        try:
            if isinstance(self._pooling_files, GgufFiles):
                pooling, self.why_no_pooling = self._pooling_files.pooling, f"{self.files.name} has no pooling_type."
            else:
                pooling = read_pooling(self._pooling_files, self.config, self.is_encoder)
            if pooling and pooling.task == "embed" and pooling.mode != "last" and not self.is_encoder:
                raise Unimplemented(f"{self.files.name} is a decoder that does not pool by its last token.")
            self.pooling = pooling
        except ModelError as error:
            if self.is_encoder:
                raise
            self.why_no_pooling = str(error)
            self._is_pooling_refused = True

    @cached_property
    def vision(self) -> VisionFamily:
        """This raises a ModelError that says why, unless we can run the model's images."""
        if not self.family:
            raise ModelError(f"{self.why_transformers} That path takes only text.")
        if not self.generates:
            raise ModelError(f"{self.files.name} only embeds or reranks text.")
        return open_vision(self.files, self.config)

    @property
    def generates(self) -> bool:
        return not self.pooling or (not self.is_encoder and self._has_head())

    def _has_head(self) -> bool:
        """Many embedding models are saved without their LM head."""
        tied = self.config.get("tie_word_embeddings") and not is_bare(self.stored)
        return bool(tied or not self.stored or any("lm_head." in name for name in self.stored))

    def _take_own_adapter(self, progress: bool) -> None:
        """An adapter's base is in its own folder, or else where its config says."""
        files = self.files
        if not files.find(lora.CONFIG, download=not files.find("config.json")):
            return
        has_weights = any(files.find(name, download=False) for name in lora.WEIGHTS)
        if not has_weights and files.folder and files.find("config.json"):
            self.warnings.append(f"{files.name} has adapter_config.json but no adapter's weights, so none is applied.")
            return
        self.own_adapter = lora.Lora.open(files)
        if files.find("tokenizer.json"):
            self.tokenizer_files = files
        if not (files.find("config.json") and open_checkpoint(files, download=False)):
            if not self.own_adapter.base:
                raise ModelError(f"{files.name} is an adapter that names no base. Load its base with adapters=.")
            self.files = open_files(self.own_adapter.base, self.own_adapter.revision, progress)
            if not files.find("modules.json"):
                self._pooling_files = self.files

    def open_adapter(self, address: "str | torch.nn.Module") -> lora.Lora:
        """An adapter for a shallower model may fit all of its layers, so its base's config is compared if cached."""
        if not self.family:
            raise ModelError(f"{self.why_transformers} That path takes no adapters.")
        adapter = lora.Lora.open(ModelFiles(address)) if isinstance(address, str) else copy_of_adapter(address)
        base: dict[str, Any] = {}
        with contextlib.suppress(ModelError):
            path = ModelFiles(adapter.base).find("config.json", download=False) if adapter.base else None
            base = read_json(path) if path else {}
        own = self.config.fields
        for name in ("model_type", "num_hidden_layers", "hidden_size"):
            if name in base and name in own and base[name] != own[name] and not (self._wrapped or self.files.gguf_file):
                raise adapter.wrong_base(self.files.name, f"their {name} is {base[name]} and {own[name]}")
        adapter.check_copies(self.tensors, self.files.name)
        return adapter

    def open_weights(self, download: bool) -> None:
        if isinstance(self.files, GgufFiles):
            if download:
                self.files.fetch()
            self.stored = self.tensors = usual_tensors(self.files.header, self.config)
            self.warnings += [each for each in self.files.warnings if each not in self.warnings]
        elif not self.tensors:
            self.stored = open_checkpoint(self.files, download)
            self.tensors = self.usual_names(self.stored) | (vision_tensors(self.stored) if self._wrapped else {})
            for layer in self.pooling.dense if self.pooling and self.stored else ():
                self.module_tensors |= open_module(self._pooling_files, layer.folder)
            self.tensors |= self.module_tensors
            # Most wrappers tie their head unless they say otherwise, and then store none.
            headless = self.tensors and not any(name.startswith("lm_head.") for name in self.tensors)
            if self._wrapped and headless and "tie_word_embeddings" not in self.files.json("config.json"):
                self.config.fields["tie_word_embeddings"] = True
        if self._is_pooling_refused and not self._has_head():
            raise ModelError(self.why_no_pooling)
        if self.own_adapter:
            self.own_adapter.check_copies(self.tensors, self.files.name)

    def usual_names(self, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Renames the tensors as the architectures ask for them."""
        if self.is_encoder:
            return encoder_tensors(stored)
        if self._wrapped:
            stored = text_tensors(stored)
        elif self.pooling:
            stored = decoder_tensors(stored)
        return {self.family.held_name(name) if self.family else name: tensor for name, tensor in stored.items()}

    def _stored_layers(self) -> dict[str, str]:
        """Maps the layers that the family renames to their names in the files."""
        layers = {name.rpartition(".")[0] for name in self.stored} if self.family and self.family.renames else ()
        own = ((layer, text_name(layer) if self._wrapped else layer) for layer in layers)
        return {self.family.held_name(f"{name}.")[:-1]: layer for layer, name in own if self.family}

    def for_estimates(self) -> "ModelSource":
        """Returns a source that is quick to plan. One with thousands of experts' tensors is sized by its config."""
        if len(self.tensors) < _MANY_TENSORS or self.files.gguf_file:
            return self
        outline = copy.copy(self)
        outline.tensors = {}
        return outline

    @property
    def stored_format(self) -> str | None:
        method: str | None = self.config.section("quantization_config").get("quant_method")
        return "gguf" if self.files.gguf_file else method

    @property
    def stored_dtype(self) -> torch.dtype:
        """The dtype of the largest float tensor."""
        sizes = [(math.prod(tensor.shape), tensor.dtype) for tensor in self.tensors.values()]
        declared = FLOAT_DTYPES.get(str(self.config.get("dtype", self.config.get("torch_dtype"))))
        if not sizes and not declared and not self.files.folder:
            sizes = self._sizes_on_hub()
        floats = [(size, dtype) for size, dtype in sizes if dtype in FLOAT_DTYPES.values()]
        if floats:
            return max(floats, key=lambda entry: entry[0])[1]
        return declared or (torch.bfloat16 if self.stored_format else torch.float32)

    def _sizes_on_hub(self) -> list[tuple[int, torch.dtype]]:
        from huggingface_hub import get_safetensors_metadata

        with contextlib.suppress(Exception):  # offline, or not safetensors
            counts = get_safetensors_metadata(self.files.name, revision=self.files.revision).parameter_count
            return [(count, DTYPES[name]) for name, count in counts.items()]
        return []

    def record(
        self,
        dtype: torch.dtype,
        quantization: str | None,
        context: int,
        shard: Shard,
        images: bool = False,
        draft_head: bool = False,
    ) -> Recording:
        """A `draft_head` is the assistant if the model has taken one, and otherwise the checkpoint's own."""
        assert self.family
        formats = Formats(self.config, self.tensors, self._stored_layers())
        matrices = Matrices(formats, dtype, _BITS[quantization])
        inputs = self.vision.inputs if images else None
        builder = Builder(self.config, matrices, shard, context, self.pooling, self.generates, inputs)
        _build(self.family, builder)
        self.has_mtp_head = bool(builder.record_mtp_head and self.generates)
        if draft_head and self.assistant:
            self.assistant.record(builder)
        elif draft_head and not self.has_mtp_head:
            raise ModelError(f"{self.files.name} has no multi-token prediction head that headrace can run.")
        elif draft_head and builder.record_mtp_head:
            builder.recording.needs_every_row = True
            if shard.rank == 0:
                builder.record_mtp_head()
        used = formats.tensors.used
        # Only the first rank reads the final norm and the heads.
        if shard.rank == 0 and (name := first_stray(self.tensors, used, builder.layers, self.generates)):
            raise ModelError(
                f"{name} in {self.tensors[name].path} has no place in the {self.model_type} model that "
                "config.json describes. Check that both come from the same model."
            )
        self.used = used
        return builder.recording

    def take_assistant(self, assistant: "ModelSource") -> None:
        """An assistant's tensors become a part of this model's. Call this again once either's have been fetched."""
        self.assistant = Assistant.of(assistant.config)
        if self.tensors:
            self.tensors = self.tensors | {f"{ASSISTANT}.{name}": tensor for name, tensor in assistant.tensors.items()}

    def with_tensors(self, tensors: dict[str, StoredTensor]) -> "ModelSource":
        other = copy.copy(self)
        other.tensors = tensors
        return other

    def is_spare(self, name: str) -> bool:
        return is_spare(name, self.tensors[name])


def _build(family: Family, builder: Builder) -> None:
    for name in _UNIMPLEMENTED.keys() - family.defaults.keys():
        builder.config.expect(name, *_UNIMPLEMENTED[name])
    family.record(builder)
    if not family.is_encoder:
        end_decoder(builder)


def _unimplemented(family: Family, config: ModelConfig) -> Unimplemented | None:
    """Returns the part of a model's arithmetic that our kernels lack, if any."""
    trial = ModelConfig(config.model, config.fields)  # recording may change some fields
    try:
        _build(family, Builder(trial, Matrices(Formats(trial, {}), torch.float32, 0), Shard(), context=1))
    except Unimplemented as error:
        return error
    return None
