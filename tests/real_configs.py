"""The dimensions of published models, for plans and compile checks that need no weights."""

import json

_NAMES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)


def _config(model_type, *sizes, context, **others):
    return {
        "model_type": model_type,
        "dtype": "bfloat16",
        **dict(zip(_NAMES, sizes)),
        "max_position_embeddings": context,
        **others,
    }


_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
_GEMMA3 = {"head_dim": 128, "sliding_window": 1024, "query_pre_attn_scalar": 168}
_QWEN_SMALL = {"linear_num_value_heads": 16, "tie_word_embeddings": True}
_GEMMA4_E2B = {"num_kv_shared_layers": 20, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0}
_GEMMA4_KINDS = ["sliding_attention"] * 4 + ["full_attention"]
_GEMMA4_A4B = {
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
_NEMOTRON = {
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "mamba_num_heads": 64,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}
_NGRAMS = {"ple_layer_ids": [1], "eos_token_id": 248044}
CONFIGS = {
    "gemma-4-e2b": _config(
        "gemma4_text", 262144, 1536, 6144, 35, 8, 1, context=131072, layer_types=7 * _GEMMA4_KINDS, **_GEMMA4_E2B
    ),
    "gemma-4-26b-a4b": _config("gemma4_text", 262144, 2816, 2112, 30, 16, 8, context=262144, **_GEMMA4_A4B),
    "gpt-oss-20b": _config("gpt_oss", 201088, 2880, 2880, 24, 64, 8, context=131072, num_local_experts=32),
    "deepseek-v3": _config("deepseek_v3", 129280, 7168, 18432, 61, 128, 128, context=163840),
    "glm-4.7-flash": _config("glm4_moe_lite", 154880, 2048, 10240, 47, 20, 20, context=202752),
    "nemotron-3-nano": _config("nemotron_h", 131072, 2688, 1856, 52, 32, 2, context=262144, **_NEMOTRON),
    "qwen3-0.6b": _config(
        "qwen3", 151936, 1024, 3072, 28, 16, 8, context=40960, head_dim=128, tie_word_embeddings=True
    ),
    "llama-3.2-1b": _config("llama", 128256, 2048, 8192, 16, 32, 8, context=131072, tie_word_embeddings=True),
    "llama-3.2-3b": _config("llama", 128256, 3072, 8192, 28, 24, 8, context=131072, tie_word_embeddings=True),
    "llama-3.1-8b": _config("llama", 128256, 4096, 14336, 32, 32, 8, context=131072),
    "llama-3.1-70b": _config("llama", 128256, 8192, 28672, 80, 64, 8, context=131072),
    "codellama-13b": _config("llama", 32016, 5120, 13824, 40, 40, 40, context=16384),
    "mistral-7b-awq": _config("mistral", 32000, 4096, 14336, 32, 32, 8, context=32768, quantization_config=_AWQ),
    "mixtral-8x7b": _config("mixtral", 32000, 4096, 14336, 32, 32, 8, context=32768),
    "gemma-2-9b": _config("gemma2", 256000, 3584, 14336, 42, 16, 8, context=8192),
    "gemma-3-27b": _config("gemma3_text", 262208, 5376, 21504, 62, 32, 16, context=131072, **_GEMMA3),
    "qwen3.5-0.8b": _config("qwen3_5_text", 248320, 1024, 3584, 24, 8, 2, context=262144, **_QWEN_SMALL),
    "qwen3.5-4b": _config("qwen3_5_text", 248320, 2560, 9216, 32, 16, 4, context=262144, tie_word_embeddings=True),
    "qwen3.5-27b": _config("qwen3_5_text", 248320, 5120, 17408, 64, 24, 4, context=262144, linear_num_value_heads=48),
    "qwen3.5-35b-a3b": _config("qwen3_5_moe_text", 248320, 2048, None, 40, 16, 2, context=262144),
    "deepseek-v3.2": _config("deepseek_v32", 129280, 7168, 18432, 61, 128, 128, context=163840),
    "deepseek-v4-flash": _config("deepseek_v4", 129280, 4096, 2048, 43, 64, 1, context=1048576),
    "qwen4-moe": _config("qwen4_moe_text", 248320, 2048, None, 40, 16, 2, context=32768, **_NGRAMS),
    "glm-5": _config("glm_moe_dsa", 154880, 6144, 12288, 78, 64, 64, context=202752),
    "kimi-linear": _config("kimi_linear", 163840, 2304, 9216, 27, 32, 32, context=1048576),
    "minimax-m2": _config("minimax_m2", 200064, 3072, 1536, 62, 48, 8, context=196608, head_dim=128),
    "mpnet-base": _config("mpnet", 30527, 768, 3072, 12, 12, context=514),
    "phi-3-mini": _config("phi3", 32064, 3072, 8192, 32, 32, 32, context=4096, sliding_window=2047),
    "baichuan2-7b": _config("baichuan", 125696, 4096, 11008, 32, 32, context=4096),
    "baichuan2-13b": _config("baichuan", 125696, 5120, 13696, 40, 40, context=None, model_max_length=4096),
}
_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
# Multimodal models: the configs of the wrapper, the text model and the processor.
SEEING = {
    "qwen3-vl-8b": (
        {"model_type": "qwen3_vl", "vision_config": {"out_hidden_size": 4096}},
        _config("qwen3_vl_text", 151936, 4096, 12288, 36, 32, 8, context=262144),
        {"size": {"shortest_edge": 65536, "longest_edge": 16777216}},
    ),
    "gemma-3-4b": (
        {"model_type": "gemma3", "vision_config": _SIGLIP | {"image_size": 896, "patch_size": 14}},
        _config("gemma3_text", 262208, 2560, 10240, 34, 8, 4, context=131072, sliding_window=1024),
        {"size": {"height": 896, "width": 896}},
    ),
    "gemma-4-e2b-seeing": (
        {"model_type": "gemma4", "vision_config": {"use_clipped_linears": True}},
        CONFIGS["gemma-4-e2b"],
        {"max_soft_tokens": 280},
    ),
}


def save_seeing(name, folder, **text_fields):
    wrapper, text, processor = SEEING[name]
    (folder / "config.json").write_text(json.dumps(wrapper | {"text_config": text | text_fields}))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


CONFIGS["llama-3.1-8b-awq"] = CONFIGS["llama-3.1-8b"] | {"quantization_config": _AWQ, "dtype": "float16"}
# With fewer layers, for a small machine. gpt-oss also has fewer tokens, so that its head keeps about its share.
CONFIGS["gemma-4-e2b-10-layers"] = CONFIGS["gemma-4-e2b"] | {
    "num_hidden_layers": 10,
    "num_kv_shared_layers": 5,
    "layer_types": 2 * _GEMMA4_KINDS,
}
CONFIGS["gpt-oss-20b-4-layers"] = CONFIGS["gpt-oss-20b"] | {"num_hidden_layers": 4, "vocab_size": 49152}
