"""Shrinks the default config of any of transformers' types, with windows and chunks short enough to pass."""

import copy
import re

import transformers

from tests.checkpoints import VOCABULARY

_LAYERS = "(num_hidden_layers|n_layers?|num_layers|decoder_layers|encoder_layers|depth|num_blocks)"
# The most that a field may be, by its name. The first that matches counts.
_MOST = {
    "vocab_size(_per_layer_input)?": VOCABULARY,
    _LAYERS: 4,
    "hidden_size|d_model|n_embd|embed_dim|emb_dim|embedding_(size|dim)|word_embed_proj_dim|out_hidden_size": 64,
    "(num|n|decoder|encoder)_(attention_)?heads?|num_decoder_attention_heads": 4,
    "num_(key_value|kv)_heads|multi_query_group_num": 2,
    "qk_rope_head_dim|rotary_dim": 8,
    "(global_|v_|qk_nope_|attention_|index_|linear_(key|value)_)?head_(dim|size)|kv_channels|d_head": 16,
    ".*(intermediate_size.*|ffn_dim|ffn_hidden_size|_rank)|n_inner|d_ff|dff|d_inner|hidden_size_per_layer_input": 32,
    "(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 8,
    "num_experts_per_tok(en)?|moe_(top_?)?k|top_k(_experts)?|n_group|index_n_heads|linear_num_key_heads": 2,
    "topk_group|first_k_dense_replace|num_dense_layers": 1,
    "linear_num_value_heads": 4,
    "(sliding|attention|local)?_?window(_size)?|.*chunk_size|floor_scale|index_topk": 16,
    ".*(d_state|state_size)": 8,
    "max_position_embeddings|n_positions|max_seq_len|n_ctx": 512,
    "(pad|bos|eos|decoder_start|sep)_token_id": 2,
}
# What those rules can't tell, by type. `...` leaves a field to be derived.
_OWN = {}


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
    derived = {"per_layer_config": ..., "qk_head_dim": ...}
    fields |= derived | {"is_decoder": True} if "is_decoder" in fields else derived
    fields |= copy.deepcopy(_OWN.get(config.model_type, {}))
    return {name: value for name, value in fields.items() if value is not ...}


def small_config(model_type):
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**_shrunk(kind()))
