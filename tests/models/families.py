"""Small random checkpoints of the families that have layers of their own kind. Each setting is one that matters."""

import transformers

from tests.checkpoints import SIZES, save_random, save_random_model, variant
from tests.models.hybrids import EXPERTS, spread_decays
from tests.models.hybrids import SIZES as HYBRID

SLIDING, FULL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}
GEMMA4 = {"head_dim": 16, "global_head_dim": 48, "sliding_window": 12, "vocab_size_per_layer_input": 333}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 96,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 12,
    "v_head_dim": 16,
}
ROUTED = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "routed_scaling_factor": 1.7}
GROUPED = ROUTED | {"n_group": 4, "topk_group": 2}
NEMOTRON = {
    "num_hidden_layers": ...,
    "head_dim": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 12,
    "n_groups": 2,
    "ssm_state_size": 6,
    "num_key_value_heads": 4,
    "chunk_size": 16,
    "moe_shared_expert_intermediate_size": 96,
}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.4,
    "logits_scaling": 2.0,
}
GRANITE4 = MULTIPLIERS | {
    "layer_types": ["mamba", "attention"],
    "mamba_n_heads": 8,
    "mamba_d_state": 6,
    "num_key_value_heads": 4,
    "mamba_chunk_size": 16,
    "shared_intermediate_size": 96,
    "intermediate_size": 32,
}
LFM2 = {"layer_types": ["conv", FULL]}
# With sixteen heads, an indexer's scores are hardly ever tied at zero, where transformers' choice is arbitrary.
INDEXER = {"index_n_heads": 16, "index_head_dim": 24, "index_topk": 12}
KDA = {"linear_head_dim": 8, "linear_num_heads": 4}
QWEN4 = HYBRID | {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", FULL],
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "num_key_value_heads": 4,
    "hc_count": 3,
    "hc_lowrank": 32,
    "indexer_n_heads": 16,
    "indexer_head_dim": 24,
    "indexer_budget": 12,
}
NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 200, "split_ngram_parts": 8}
DEEPSEEK_V4 = {
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, "compressed_sparse_attention", "heavily_compressed_attention"],
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 32},
    "intermediate_size": ...,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "partial_rotary_factor": 0.25,
    "rope_scaling": {name: YARN[name] for name in YARN.keys() - {"rope_theta"}},
    "sliding_window": 12,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "swiglu_limit": 1.0,
}
GLM5_NEXT = {
    "layer_types": ["linear_attention", "indexed_attention"],
    "mlp_layer_types": ["dense", "sparse"],
    "qk_rope_head_dim": 0,
    "index_kpool": 3,
    "hc_mult": 3,
    "swiglu_limit": 1.0,
}
MODELS = {
    "gemma4 with shared caches and inputs by layer": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL, SLIDING, FULL], "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 32, "final_logit_softcapping": 5.0},
    ),
    "gemma4 with experts and keys as values": (
        "gemma4_text",
        GEMMA4
        | {"layer_types": [SLIDING, FULL], "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
        | {"hidden_size_per_layer_input": 0},
    ),
    "gpt_oss": (
        "gpt_oss",
        {"head_dim": 16, "sliding_window": 12, "num_local_experts": 6, "num_experts_per_tok": 2, "swiglu_limit": 1.0}
        | {"intermediate_size": 96, "rope_parameters": YARN | {"truncate": False}},
    ),
    "deepseek_v2": (
        "deepseek_v2",
        LATENT | GROUPED | {"q_lora_rank": None, "topk_method": "group_limited_greedy", "first_k_dense_replace": 1},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT
        | GROUPED
        | {"first_k_dense_replace": 1, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT | ROUTED | {"rope_interleave": False, "attention_bias": True}),
    "glm4_moe": ("glm4_moe", GROUPED | {"head_dim": 32, "use_qk_norm": True, "attention_bias": True}),
    "nemotron_h": ("nemotron_h", NEMOTRON | ROUTED | {"hybrid_override_pattern": "M*E-"}),
    "nemotron_h with latent experts": (
        "nemotron_h",
        NEMOTRON | ROUTED | {"hybrid_override_pattern": "ME*", "moe_latent_size": 32, "use_bias": True},
    ),
    "granite4": ("granitemoehybrid", GRANITE4 | {"num_local_experts": 6}),
    "granite4, dense": ("granitemoehybrid", GRANITE4 | {"num_local_experts": 0, "position_embedding_type": "rope"}),
    "lfm2": ("lfm2", LFM2 | {"conv_bias": True, "block_multiple_of": 32}),
    "lfm2_moe": ("lfm2_moe", LFM2 | {"num_dense_layers": 1, "num_experts": 6, "moe_intermediate_size": 32}),
    "ministral3": ("ministral3", {"head_dim": 16, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.4}}),
    "muse_glimmer": ("muse_glimmer_text", {"head_dim": 16, "sliding_window": 12, "final_logit_softcapping": 1.0}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", {"layer_types": [SLIDING, FULL], "sliding_window": 12, "rope_scaling": YARN}),
    "granite": ("granite", MULTIPLIERS),
    "qwen4": ("qwen4_text", QWEN4),
    "qwen4_moe": (
        "qwen4_moe_text",
        QWEN4 | EXPERTS | NGRAMS | {"output_gate_type": "sigmoid", "intermediate_size": ...},
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        GEMMA4 | {"layer_types": [SLIDING, FULL], "attention_k_eq_v": True, "tie_word_embeddings": False},
    ),
    "minimax_m2": (
        "minimax_m2",
        {"head_dim": 32, "rotary_dim": 16, "num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32},
    ),
    "lfm3": (
        "lfm3",
        {"num_hidden_layers": 3, "layer_types": ["conv", SLIDING, FULL], "head_dim": 16, "sliding_window": 12},
    ),
    "deepseek_v32": (
        "deepseek_v32",
        LATENT | GROUPED | INDEXER | {"first_k_dense_replace": 1, "rope_parameters": YARN | {"mscale_all_dim": 0.7}},
    ),
    "glm_moe_dsa": (
        "glm_moe_dsa",
        LATENT | ROUTED | INDEXER | {"first_k_dense_replace": 1, "index_topk_pattern": "FS"},
    ),
    "kimi_linear": (
        "kimi_linear",
        LATENT
        | ROUTED
        | KDA
        | {"layer_types": ["linear_attention", FULL], "q_lora_rank": None, "num_local_experts": 12},
    ),
    "deepseek_v4": ("deepseek_v4", ROUTED | INDEXER | DEEPSEEK_V4 | {"index_topk": 3}),
    "glm5_next": ("glm5_next_text", LATENT | ROUTED | INDEXER | KDA | GLM5_NEXT),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 12}),
}


def save_family(name, folder, **changes):
    model_type, fields = MODELS[name][0], MODELS[name][1] | changes
    if model_type == "glm5_next_text":  # only its wrapper has a head
        vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
        config = transformers.Glm5NextConfig(
            text_config=SIZES | fields, vision_config=vision | {"projection_intermediate_size": 16}
        )
        return variant(save_random_model(config, folder / "as made"), folder / "spread", spread_decays)
    if model_type == "muse_glimmer_text":  # only its wrapper has a head
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        sizes = {"out_hidden_size": 64, "projector_hidden_size": 16}
        config = transformers.MuseGlimmerConfig(text_config=SIZES | fields, vision_config=vision, **sizes)
        return save_random_model(config, folder)
    return variant(save_random(model_type, folder / "as made", **fields), folder / "spread", spread_decays)
