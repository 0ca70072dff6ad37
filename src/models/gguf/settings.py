"""This module turns a GGUF file's metadata into the fields of config.json."""

from typing import Any, NamedTuple

from ..checkpoints.ggml import GgmlTensor
from ..config import ModelConfig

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
_SCALING_FIELDS = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_truncate": "truncate",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}
# The 27B models scale attention scores differently. The file doesn't say so, so they are recognized by depth.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}


class Header(NamedTuple):
    metadata: ModelConfig
    tensors: dict[str, GgmlTensor]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    @property
    def own(self) -> ModelConfig:
        """The metadata under the architecture's name, with that prefix removed."""
        metadata, prefix = self.metadata, f"{self.architecture}."
        fields = {
            name.removeprefix(prefix): value for name, value in metadata.fields.items() if name.startswith(prefix)
        }
        return ModelConfig(metadata.model, fields, metadata.file)


def config_of(header: Header) -> dict[str, Any]:
    own, tensors, architecture = header.own, header.tensors, header.architecture
    if architecture not in _MODEL_TYPES:
        raise header.metadata.unimplemented("general.architecture", f"only {', '.join(_MODEL_TYPES)} in GGUF")
    if "token_embd.weight" not in tensors:
        raise header.metadata.error("token_embd.weight", "so it holds no whole model")
    own.expect("attention.causal", True)
    fields = {ours: own.fields[theirs] for theirs, ours in _FIELDS.items() if theirs in own.fields}
    layers = own.count("block_count") - own.count("nextn_predict_layers", 0)
    fields |= {
        "model_type": "mixtral" if architecture == "llama" and own.get("expert_count") else _MODEL_TYPES[architecture],
        "num_hidden_layers": layers,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "norm_topk_prob": True,
        "rope_parameters": None,
        "rope_scaling": _rope_scaling(header),
    }
    fields.setdefault("head_dim", own.count("embedding_length") // own.count("attention.head_count"))
    fields.setdefault("num_key_value_heads", own.count("attention.head_count"))
    fields["mlp_only_layers"] = [n for n in range(layers) if f"blk.{n}.ffn_gate_inp.weight" not in tensors]
    if architecture in _GEMMA_27B_LAYERS:
        is_27b = layers == _GEMMA_27B_LAYERS[architecture]
        fields["query_pre_attn_scalar"] = (
            fields["hidden_size"] // fields["num_attention_heads"] if is_27b else fields["head_dim"]
        )
        fields.setdefault("sliding_window", None)
    elif architecture == "gemma4":
        fields |= _gemma4(header, layers)
    elif own.get("ssm.inner_size"):
        fields["linear_value_head_dim"] = own.count("ssm.inner_size") // own.count("ssm.time_step_rank")
        fields["layer_types"] = [
            "linear_attention" if f"blk.{layer}.ssm_a" in tensors else "full_attention" for layer in range(layers)
        ]
    if architecture != "gemma4":
        fields["partial_rotary_factor"] = own.count("rope.dimension_count", fields["head_dim"]) / fields["head_dim"]
    return fields


def _rope_factors(header: Header) -> list[float]:
    factors = header.tensors.get("rope_freqs.weight")
    return factors.read()[0].tolist() if factors else []


def _rope_scaling(header: Header) -> dict[str, Any] | None:
    own = header.own
    if factors := _rope_factors(header):  # Llama 3's scaling, stored as a factor for each frequency
        return {"rope_type": "longrope", "short_factor": factors, "long_factor": factors}
    if own.get("rope.scaling.type", "none") == "none":
        return None
    scaling = {ours: own.fields[theirs] for theirs, ours in _SCALING_FIELDS.items() if theirs in own.fields}
    return {"truncate": header.architecture != "gpt-oss", "mscale": 1.0} | scaling


def _gemma4(header: Header, layers: int) -> dict[str, Any]:
    own, factors = header.own, _rope_factors(header) or [1.0]

    def by_layer(name: str) -> list[Any]:
        return own.by_layer(name, layers, bool) if isinstance(own.get(name), list) else [own.count(name)] * layers

    slides, kv_heads, sizes = map(
        by_layer, ("attention.sliding_window_pattern", "attention.head_count_kv", "feed_forward_length")
    )
    head_sizes = [own.count("attention.key_length_swa" if each else "attention.key_length") for each in slides]
    full = {"rope_type": "proportional", "partial_rotary_factor": factors.count(1) / len(factors)}
    return {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(layer): {"head_dim": head_sizes[layer], "num_key_value_heads": kv_heads[layer]}
            for layer in range(layers)
        },
        "intermediate_size": sizes[0],
        "use_double_wide_mlp": sizes[-1] != sizes[0],
        "attention_k_eq_v": f"blk.{[*slides[:-1], False].index(False)}.attn_v.weight" not in header.tensors,
        "enable_moe_block": bool(own.get("expert_count")),
        "vocab_size_per_layer_input": None,
        "rope_scaling": None,
        "rope_parameters": {
            "full_attention": full,
            "sliding_attention": {"rope_theta": own.number("rope.freq_base_swa", 10_000)},
        },
    }
