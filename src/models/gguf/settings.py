"""This module turns a GGUF file's metadata into the fields of config.json, with llama.cpp's defaults."""

from typing import Any

from ..pooling import Pooling
from . import rotary
from .header import Header
from .metadata import Metadata

_MODEL_TYPES = {
    "llama": "llama",
    "mistral3": "ministral3",
    "qwen2": "qwen2",
    "qwen2vl": "qwen2",
    "qwen3": "qwen3",
    "qwen3vl": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen3vlmoe": "qwen3_moe",
    "qwen3next": "qwen3_5_moe_text",  # in GGUF its projections are laid out like Qwen3.5's
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "gemma": "gemma",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gpt-oss": "gpt_oss",
}
# Each of these is copied if the architecture uses it, which the functions below show by reading and checking it.
_FIELDS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_LINEAR_ATTENTION = ("qwen3next", "qwen35", "qwen35moe")
_ALWAYS_SPARSE = ("qwen3moe", "qwen3vlmoe", "qwen3next", "qwen35moe", "gpt-oss")
_MAY_BE_SPARSE = ("llama", "gemma4")
# With a sliding window, every n-th layer has full attention.
_WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "gpt-oss": 2}
# In these model types, a config without `rope_theta` means another base than a GGUF file without it does.
_OTHER_ROPE_BASE = ("mixtral", "gemma3_text", "gpt_oss")
# The 27B models scale attention scores differently. The file doesn't say so, so they are recognized by depth.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}
_MAX_PARTS = 4096  # of layers, heads or experts, each of which takes time to plan
_POOLING_NONE, _POOLING_LAST, _POOLING_RANK = 0, 3, 4


def config_of(header: Header) -> dict[str, Any]:
    metadata, tensors, architecture = header.metadata, header.tensors, header.architecture
    metadata.expect("general.type", "model")
    if architecture not in _MODEL_TYPES:
        raise metadata.unimplemented("general.architecture", f"only {', '.join(_MODEL_TYPES)} in GGUF")
    if "token_embd.weight" not in tensors:
        raise metadata.error("token_embd.weight", "so it holds no whole model")
    layers = _parts(metadata, "*.block_count") - metadata.count("*.nextn_predict_layers", 0)
    if layers < 1:
        raise metadata.error("*.nextn_predict_layers", "that leaves no other layer")
    metadata.count("*.context_length")
    metadata.number("*.attention.layer_norm_rms_epsilon")
    width, heads = metadata.count("*.embedding_length"), _parts(metadata, "*.attention.head_count", layers)
    metadata.expect("*.embedding_length_out", 0, width)
    head_size = _parts(metadata, "*.attention.key_length", default=width // heads or None)
    metadata.expect("*.attention.value_length", head_size)
    metadata.expect("*.attention.rope_pattern", [True] * layers)
    has_experts = architecture in _ALWAYS_SPARSE or (architecture in _MAY_BE_SPARSE and metadata.get("*.expert_count"))
    fields: dict[str, Any] = {
        "model_type": "mixtral" if architecture == "llama" and has_experts else _MODEL_TYPES[architecture],
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "head_dim": head_size,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "mlp_only_layers": [n for n in range(layers) if f"blk.{n}.ffn_gate_inp.weight" not in tensors],
        "norm_topk_prob": True,
        "rope_parameters": None,
        "rope_scaling": rotary.scaling(header, head_size),
    }
    base = rotary.base(header)
    if fields["model_type"] in _OTHER_ROPE_BASE:
        fields["rope_theta"] = base
    if architecture == "gemma4":
        fields |= _gemma4(header, layers, heads, head_size)
    else:
        fields |= _uniform_layers(header, layers, heads, head_size) | _windows(header, fields["model_type"], layers)
    if has_experts:
        fields |= _experts(header, layers)
    if architecture in _GEMMA_27B_LAYERS:
        fields["query_pre_attn_scalar"] = width // heads if layers == _GEMMA_27B_LAYERS[architecture] else head_size
    if architecture in ("gemma2", "gemma3", "gemma4"):
        metadata.number("*.final_logit_softcapping", 0)
    if architecture == "gemma2":
        metadata.number("*.attn_logit_softcapping", 0)
    if architecture in _LINEAR_ATTENTION:
        fields |= _linear_attention(header, layers)
    used = {ours: metadata.peek(f"*.{key}") for key, ours in _FIELDS.items() if metadata.was_read(f"*.{key}")}
    return {name: value for name, value in used.items() if value is not None} | fields


def pooling_of(metadata: Metadata) -> Pooling | None:
    """Like llama.cpp's server, an embedding model returns vectors of length 1."""
    kind = metadata.typed("*.pooling_type", int, _POOLING_NONE)
    modes: dict[int, Any] = {1: "mean", 2: "first", _POOLING_LAST: "last"}
    if kind != _POOLING_NONE and kind not in modes:
        raise metadata.unimplemented("*.pooling_type", "no reranker in GGUF" if kind == _POOLING_RANK else "0 to 3")
    return Pooling("embed", modes[kind], normalizes=True) if kind in modes else None


def _by_layer(metadata: Metadata, name: str, layers: int, default: int | None = None) -> list[int]:
    """Reads a size that is either one number, or an array with an entry for each layer."""
    if not isinstance(values := metadata.get(name), list):
        return [metadata.count(name, default)] * layers
    if len(values) < layers or not all(type(each) is int and each > 0 for each in values[:layers]):
        raise metadata.error(name, f"it must have a positive whole number for each of the {layers} layers")
    return values[:layers]


def _same_in_all(metadata: Metadata, name: str, layers: int, default: int | None = None) -> int:
    if len(sizes := set(_by_layer(metadata, name, layers, default))) > 1:
        raise metadata.unimplemented(name, "only one value for all layers")
    return sizes.pop()


def _parts(metadata: Metadata, name: str, layers: int = 1, default: int | None = None) -> int:
    return metadata.at_most(name, _same_in_all(metadata, name, layers, default), _MAX_PARTS)


def _uniform_layers(header: Header, layers: int, heads: int, head_size: int) -> dict[str, Any]:
    metadata = header.metadata
    if header.architecture not in _LINEAR_ATTENTION:
        metadata.expect("*.rope.dimension_count", head_size)
    fields = {
        "num_key_value_heads": _parts(metadata, "*.attention.head_count_kv", layers, heads),
        "partial_rotary_factor": metadata.count("*.rope.dimension_count", head_size) / head_size,
    }
    # A model that has only experts may leave the MLP's size out, or give it as 0.
    if metadata.get("*.feed_forward_length") or header.architecture not in _ALWAYS_SPARSE:
        fields["intermediate_size"] = _same_in_all(metadata, "*.feed_forward_length", layers)
    return fields


def _sliding_layers(metadata: Metadata, layers: int, period: int | None) -> list[bool]:
    name = "*.attention.sliding_window_pattern"
    if period and not isinstance(metadata.get(name), list):
        period = metadata.typed(name, int, period)
        return [not period or (layer + 1) % period != 0 for layer in range(layers)]
    if len(slides := metadata.array(name, bool, int)) < layers:
        raise metadata.error(name, f"it must have an entry for each of the {layers} layers")
    return list(map(bool, slides[:layers]))


def _layer_types(slides: list[bool]) -> list[str]:
    return ["sliding_attention" if each else "full_attention" for each in slides]


def _windows(header: Header, model_type: str, layers: int) -> dict[str, Any]:
    metadata, architecture, name = header.metadata, header.architecture, "*.attention.sliding_window"
    if not (period := _WINDOW_PERIODS.get(architecture)):
        if 0 < metadata.count(name, 0) < metadata.count("*.context_length") and model_type not in (
            "mixtral",
            "ministral3",
        ):
            raise metadata.unimplemented(name, f"no sliding window in {architecture}")
        return {}
    fields: dict[str, Any] = {}
    if architecture == "gemma3":
        rotary.base(header, "*.rope.freq_base_swa")
        metadata.count(name, 0)
        fields["sliding_window"] = metadata.get(name)
    else:
        metadata.expect("*.rope.freq_base_swa", rotary.base(header))
        fields["sliding_window"] = metadata.count(name, 4096 if architecture == "gemma2" else None)
    slides = _sliding_layers(metadata, layers, period)
    if slides != [(layer + 1) % period != 0 for layer in range(layers)]:
        fields["layer_types"] = _layer_types(slides)
    return fields


def _experts(header: Header, layers: int) -> dict[str, Any]:
    metadata, architecture, name = header.metadata, header.architecture, "*.expert_feed_forward_length"
    _parts(metadata, "*.expert_count")
    fields = {"num_experts_per_tok": _parts(metadata, "*.expert_used_count", layers)}
    usual = metadata.peek("*.feed_forward_length")
    if architecture in ("llama", "gpt-oss"):
        metadata.expect(name, usual)
        return fields
    usual = usual if type(usual) is int and usual > 0 else None
    fields["moe_intermediate_size"] = _same_in_all(
        metadata, name, layers, usual and usual // fields["num_experts_per_tok"]
    )
    if architecture in _LINEAR_ATTENTION:
        fields["shared_expert_intermediate_size"] = metadata.count("*.expert_shared_feed_forward_length", usual)
    return fields


def _linear_attention(header: Header, layers: int) -> dict[str, Any]:
    metadata = header.metadata
    _, _, key_heads, heads = (
        _parts(metadata, f"*.ssm.{name}") for name in ("conv_kernel", "state_size", "group_count", "time_step_rank")
    )
    if heads % key_heads or metadata.count("*.ssm.inner_size") % heads:
        raise metadata.error("*.ssm.time_step_rank", "it must divide inner_size, and be a multiple of group_count")
    kinds = ["linear_attention" if f"blk.{n}.ssm_a" in header.tensors else "full_attention" for n in range(layers)]
    value_size = metadata.at_most("*.ssm.inner_size", metadata.count("*.ssm.inner_size") // heads, _MAX_PARTS)
    return {"linear_value_head_dim": value_size, "layer_types": kinds}


def _gemma4(header: Header, layers: int, heads: int, head_size: int) -> dict[str, Any]:
    metadata = header.metadata
    slides = _sliding_layers(metadata, layers, None)
    if slides[-1]:
        raise metadata.unimplemented("*.attention.sliding_window_pattern", "only full attention in the last layer")
    metadata.count("*.attention.sliding_window")
    metadata.count("*.attention.shared_kv_layers", 0)
    if metadata.get("*.embedding_length_per_layer_input") is None:
        raise metadata.error("*.embedding_length_per_layer_input", "llama.cpp requires it too")
    metadata.count("*.embedding_length_per_layer_input", 0)
    sliding_size = _parts(metadata, "*.attention.key_length_swa")
    metadata.expect("*.attention.value_length_swa", sliding_size)
    metadata.expect("*.rope.dimension_count_swa", sliding_size)
    metadata.expect("*.rope.dimension_count", head_size)
    kv_heads = _by_layer(metadata, "*.attention.head_count_kv", layers, heads)
    sizes = _by_layer(metadata, "*.feed_forward_length", layers)
    first_full = f"blk.{slides.index(False)}"
    return {
        "layer_types": _layer_types(slides),
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(n): {"head_dim": sliding_size if slides[n] else head_size, "num_key_value_heads": kv_heads[n]}
            for n in range(layers)
        },
        "intermediate_size": sizes[0],
        "use_double_wide_mlp": sizes[-1] != sizes[0],
        "attention_k_eq_v": not any(f"{first_full}.attn_{name}.weight" in header.tensors for name in ("v", "qkv")),
        "enable_moe_block": bool(metadata.get("*.expert_count")),
        "vocab_size_per_layer_input": None,
        "rope_parameters": {
            "full_attention": {
                "rope_type": "proportional",
                "partial_rotary_factor": rotary.rotated_share(header, head_size),
            },
            "sliding_attention": {"rope_theta": rotary.base(header, "*.rope.freq_base_swa")},
        },
    }
