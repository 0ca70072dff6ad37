"""This module finds a checkpoint's vision family, and records its encoder."""

import math
from typing import NamedTuple

import torch

from ...errors import ModelError
from ...kernels.recording import Recording
from ..checkpoints.formats import Formats
from ..checkpoints.leftovers import is_spare
from ..checkpoints.matrices import Matrices
from ..checkpoints.tensors import StoredTensor
from ..config import ModelConfig
from ..files import ModelFiles
from .builder import VisionBuilder
from .family import VisionFamily
from .gemma3 import Gemma3
from .gemma4 import Gemma4
from .mistral3 import Mistral3
from .names import vision_name
from .qwen3_vl import Qwen3Vl, Qwen35
from .smolvlm import SmolVlm

VISION_FAMILIES: dict[str, type[VisionFamily]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": SmolVlm,
    "mistral3": Mistral3,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
    "qwen3_vl": Qwen3Vl,
    "qwen3_vl_moe": Qwen3Vl,
    "qwen4": Qwen35,
    "qwen4_exp": Qwen35,
    "qwen4_moe": Qwen35,
    "smolvlm": SmolVlm,
}


class VisionRecording(NamedTuple):
    recording: Recording
    yields: list[int | None]  # as `VisionBuilder` describes
    used: set[str]  # the names of the tensors that it reads


def open_vision(files: ModelFiles, text: ModelConfig) -> VisionFamily:
    """Returns the model's vision family, or raises a ModelError that says why its images can't be run."""
    if files.gguf_file:
        raise ModelError("A GGUF file holds only the text model. Load the model's safetensors checkpoint for images.")
    model = ModelConfig(files.name, files.json("config.json"))
    model_type = str(model.get("model_type"))
    if not model.get("vision_config"):
        raise ModelError(f"{files.name} is a {model_type} model, which has no vision encoder.")
    if model_type not in VISION_FAMILIES:
        raise ModelError(
            f"headrace runs only the text of {model_type} models. It runs images on {', '.join(VISION_FAMILIES)}."
        )
    # transformers 5 saves the image processor's settings inside the processor's.
    outer = ModelConfig(files.name, files.json("processor_config.json"), "processor_config.json")
    if own := outer.section("image_processor").fields:
        processor = ModelConfig(files.name, outer.fields | own, outer.file)
    elif own := files.json("preprocessor_config.json"):
        processor = ModelConfig(files.name, outer.fields | own, "preprocessor_config.json")
    else:
        raise ModelError(f"{files.name} has no preprocessor_config.json to say how its images are resized.")
    family = VISION_FAMILIES[model_type](model, text, processor)
    if max(family.image_token, family.filler or 0) >= text.count("vocab_size"):
        raise ModelError(f"The image token of {files.name} is outside its vocabulary.")
    return family


def record_vision(
    family: VisionFamily, tensors: dict[str, StoredTensor], dtype: torch.dtype, bits: int, most_tokens: int
) -> VisionRecording:
    """Records the encoder for tiles of up to `most_tokens`. With no tensors, the recording is only for planning."""
    own = {name: _as_matrix(tensor) for name, tensor in tensors.items() if vision_name(name) == name}
    if tensors and not own:
        raise ModelError(f"The weights of {family.model.model} have no vision encoder.")
    # Quantized checkpoints seldom quantize the encoder, so until the tensors show otherwise it is planned as floats.
    formats = Formats(family.text if own else ModelConfig(family.text.model, {}), own)
    builder = VisionBuilder(
        ModelConfig(family.encoder.model, family.encoder.fields | {"vocab_size": 1}, family.encoder.file),
        Matrices(formats, dtype, bits),
        most_patches=most_tokens * family.merge**2,
        patches_per_token=family.merge**2,
        normalization=family.normalization(),
        taps=family.taps,
        text_width=family.text.count("hidden_size"),
    )
    family.record(builder)
    used = builder.tensors.used
    if stray := next((name for name in sorted(own.keys() - used) if not is_spare(name, own[name])), None):
        raise ModelError(f"{stray} in {own[stray].path} has no place in the encoder that config.json describes.")
    return VisionRecording(builder.recording, builder.yields, used)


def _as_matrix(tensor: StoredTensor) -> StoredTensor:
    """A convolution whose stride is its size is a matmul."""
    return tensor.reshaped(tensor.shape[0], math.prod(tensor.shape[1:])) if len(tensor.shape) > 3 else tensor
