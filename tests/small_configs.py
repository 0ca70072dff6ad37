"""Shrinks the default config of any of transformers' types, with windows and chunks short enough to pass."""

import copy
import re

import transformers

from tests.checkpoints import VOCABULARY

_LAYERS = "(num_hidden_layers|n_layers?|num_layers|decoder_layers|encoder_layers|depth|num_blocks)"
# The most that a field may be, by its name. The first that matches counts.
_MOST = {
    "(unpadded_|decoder_)?vocab_size(_per_layer_input)?": VOCABULARY,
    _LAYERS: 4,
    "hidden_size|d_model|n_embd|embed_dim|emb_dim|embedding_(size|dim)|word_embed_proj_dim|out_hidden_size": 64,
    "(num|n|decoder|encoder)_(attention_)?heads?|num_decoder_attention_heads": 4,
    "num_(key_value|kv)_heads|multi_query_group_num": 2,
    "qk_rope_head_dim|rotary_dim": 8,
    "(global_|v_|qk_nope_|attention_|index_|linear_(key|value)_)?head_(dim|size)|kv_channels|d_head": 16,
    ".*(intermediate_size.*|ffn_dim|ffn_hidden_size|_rank)|n_inner|d_ff|dff|d_inner|hidden_size_per_layer_input": 32,
    "(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 8,
    "num_experts_per_tok(en)?|moe_(top_?)?k|top_k(_experts)?|n_group|num_expert_group|linear_num_key_heads": 2,
    "topk_group|first_k_dense_replace|num_dense_layers": 1,
    "linear_num_value_heads": 4,
    "(sliding|attention|local)?_?window(_size)?|.*chunk_size|floor_scale|index_topk": 16,
    ".*(d_state|state_size)": 8,
    "max_position_embeddings|n_positions|max_seq_len|n_ctx": 512,
    "pad_token_id": 0,
    "(bos|eos|decoder_start|sep)_token_id": 2,
}
# What those rules can't tell, by type. `...` leaves a field to be derived.
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_SHARING = {"num_kv_shared_layers": 0}
_MULTIMODAL_ROTARY = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
_OWN = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {"o_groups": 2},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma3n_text": _SHARING,
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "ministral": {"head_dim": 16},
    "mistral4": {"qk_nope_head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "qwen2_vl_text": _MULTIMODAL_ROTARY,
    "qwen2_5_vl_text": _MULTIMODAL_ROTARY,
    "qwen4_exp_text": {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 16}
    | {"indexer_compress_ratio": 4, "ple_embed_dim": 64, "ngram_vocab_size_base": 512, "split_ngram_parts": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "num_hidden_layers": 2},
    "step3p5": {"sliding_window": 16},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32, "mamba_dt_rank": 4},
    "zamba2": {"attention_hidden_size": ..., "attention_head_dim": ..., "mamba_headdim": ..., "kv_channels": ...},
    "kolibri1_1": {"index_layers": ...},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "emu3": {"vocabulary_map": {"<image>": 5, "<|extra_200|>": 6}},
    "mamba2": {"num_heads": 8, "n_groups": 2},
}


def _shrunk(config):
    fields = config.to_dict()
    for name in ("model_type", "transformers_version"):
        fields.pop(name, None)
    layers = next((value for name, value in fields.items() if re.fullmatch(_LAYERS, name)), None)
    for name, value in fields.items():
        inner = vars(config).get(name)
        if isinstance(inner, transformers.PreTrainedConfig):
            fields[name] = _shrunk(inner) | {"model_type": inner.model_type}
        elif isinstance(value, list) and len(value) == layers and layers > 4:
            kinds = [kind for at, kind in enumerate(value) if kind not in value[:at]]
            fields[name] = (kinds + kinds[-1:] * 4)[:4]
        elif type(value) is int:
            fields[name] = min(value, next((most for rule, most in _MOST.items() if re.fullmatch(rule, name)), value))
    if "kv_lora_rank" in fields and "num_key_value_heads" in fields:
        fields["num_key_value_heads"] = fields["num_attention_heads"]
        fields["head_dim"] = ...
    derived = {"per_layer_config": ..., "qk_head_dim": ...}
    fields |= derived | {"is_decoder": True} if "is_decoder" in fields else derived
    fields |= copy.deepcopy(_OWN.get(config.model_type, {}))
    return {name: value for name, value in fields.items() if value is not ...}


def small_config(model_type):
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**_shrunk(kind()))
