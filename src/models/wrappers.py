"""This module finds the text model inside a multimodal checkpoint, or under any transformers class that saved it."""

import re
from typing import Any

from .architectures import FAMILIES
from .checkpoints.tensors import StoredTensor
from .config import ModelConfig

# Multimodal model types (wrappers) that run text through their text model unchanged. They are keyed by that model's
# default type, which the config may override.
_BY_TEXT_TYPE = {
    "deepseek_v3": "kimi_k25",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4_unified",
    "glm5_next_text": "glm5_next",
    "lfm2": "lfm2_vl",
    "lfm3": "lfm3_vl",
    "llama": "deepseek_vl deepseek_vl_hybrid idefics3 janus llava llava_next llava_next_video perception_lm smolvlm "
    "video_llava vipllava voxtral",
    "mistral": "idefics2 mistral3",
    "muse_glimmer_text": "muse_glimmer",
    "nemotron_h": "nemotron_h_omni",
    "qwen2": "fast_vlm got_ocr2 internvl llava_onevision ovis2 pp_chart2table qwen2_audio video_llama_3",
    "qwen2_vl_text": "qwen2_vl",
    "qwen2_5_vl_text": "qwen2_5_vl",
    "qwen3": "lighton_ocr llava_onevision1_5 ovis2_5 qianfan_ocr",
    "qwen3_vl_text": "qwen3_vl",
    "qwen3_vl_moe_text": "qwen3_vl_moe",
    "qwen3_5_text": "minicpm_ocr minicpmv4_6 minicpmv4_7 qwen3_5",
    "qwen3_5_moe_text": "qwen3_5_moe",
    "qwen4_text": "qwen4",
    "qwen4_exp_text": "qwen4_exp",
    "qwen4_moe_text": "qwen4_moe",
}
WRAPPERS = {wrapper: text for text, wrappers in _BY_TEXT_TYPE.items() for wrapper in wrappers.split()}
_LAST_TENSORS = ("norm.weight", "embedding_norm.weight", "norm_f.weight", "hyper_connection_mixer.hc_norm.weight")
# When it saves some wrappers, transformers gives the text layers the names of the vision layers.
_RENAMED_LAYERS = re.compile(r"^(blocks|encoder\.layers)\.")
_TEXT_MODEL = re.compile(r"^(?:model\.)?(?:language_model|text_model|llm)\.(?:model\.|backbone\.)?")
_TABLES = ("embed_tokens.weight", "embeddings.weight")


def text_fields(wrapper: ModelConfig) -> dict[str, Any] | None:
    """Returns the text model's config, or None unless this is a known wrapper around a family that we implement."""
    usual = WRAPPERS.get(str(wrapper.get("model_type")))
    if not usual:
        return None
    text = wrapper.section("text_config")
    # A few text configs repeat the wrapper's own model type.
    named = str(text.get("model_type", usual))
    model_type = WRAPPERS.get(named, named)
    fields = wrapper.fields | text.fields | {"model_type": model_type}
    if wrapper.get("tie_word_embeddings"):  # the LM head belongs to the wrapper
        fields["tie_word_embeddings"] = True
    return fields if model_type in FAMILIES else None


def text_tensors(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Returns the text model's tensors, under the names that they would have in a text-only checkpoint."""
    roots = [name.removesuffix(table) for name in tensors for table in _TABLES if name.endswith(f".{table}")]
    root = next((root for root in roots if any(root + last in tensors for last in _LAST_TENSORS)), "model.")
    inside = {
        "model." + _RENAMED_LAYERS.sub("layers.", name.removeprefix(root)): tensor
        for name, tensor in tensors.items()
        if name.startswith(root)
    }
    inside |= {name: tensor for name, tensor in tensors.items() if name.startswith("mtp.")}
    return inside | {name[name.index("lm_head.") :]: tensor for name, tensor in tensors.items() if "lm_head." in name}


def text_name(name: str) -> str:
    """Renames one tensor of a wrapper as `text_tensors` would. It knows only the text model's usual places."""
    return name[name.index("lm_head.") :] if "lm_head." in name else _TEXT_MODEL.sub("model.", name)


def is_bare(tensors: dict[str, StoredTensor]) -> bool:
    """Returns whether a decoder was saved from the base model class, which has no LM head."""
    return any(table in tensors for table in _TABLES)


def decoder_tensors(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    root = "model." if is_bare(tensors) else ""
    return {root + name: tensor for name, tensor in tensors.items()}


def encoder_tensors(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Normalizes an encoder's tensor names. Early BERT checkpoints call a norm's weight gamma, and its bias beta."""

    def usual(name: str) -> str:
        name = re.sub(r"^(bert|roberta|mpnet|model)\.", "", name)
        return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")

    return {usual(name): tensor for name, tensor in tensors.items()}
