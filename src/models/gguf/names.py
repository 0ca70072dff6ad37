"""This module gives GGUF tensors their Hugging Face names, and undoes the changes of llama.cpp's converter."""

import re
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ...errors import ModelError
from ..checkpoints.ggml import GgmlTensor
from ..checkpoints.tensors import StoredTensor
from ..config import ModelConfig
from .settings import Header

_OUTER = {
    "token_embd": "model.embed_tokens",
    "output": "lm_head",
    "output_norm": "model.norm",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_HALVES = ("gate", "up", "down")
_LAYERS = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_sinks.weight": "self_attn.sinks",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in _HALVES},
    **{f"ffn_{name}_exps": f"mlp.experts.*.{name}_proj" for name in _HALVES},
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in _HALVES},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA4 = _GEMMA | {
    **{f"ffn_{name}_exps": f"experts.*.{name}_proj" for name in _HALVES},
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_OWN_NAMES = {"gemma2": _GEMMA, "gemma3": _GEMMA, "gemma4": _GEMMA4, "gpt-oss": {"ffn_gate_inp": "mlp.router"}}
_NORMS_WITH_ONE_ADDED = ("gemma", "gemma2", "gemma3", "qwen3next", "qwen35", "qwen35moe")


def usual_tensors(header: Header, config: ModelConfig) -> dict[str, StoredTensor]:
    layers = _LAYERS | _OWN_NAMES.get(header.architecture, {})
    found: dict[str, StoredTensor] = {}
    for stored_name, stored in header.tensors.items():
        layer = re.match(r"blk\.(\d+)\.", stored_name)
        if stored_name == "rope_freqs.weight" or (layer and int(layer[1]) >= config.count("num_hidden_layers")):
            continue
        prefix, table = (f"model.layers.{layer[1]}.", layers) if layer else ("", _OUTER)
        own_name = stored_name[layer.end() :] if layer else stored_name
        for name, tensor in _unfused(own_name, stored, header.architecture, config).items():
            stem, _, kind = name.partition(".")
            if name not in table and stem not in table:
                raise ModelError(f"{stored_name} in {stored.path} has no place in a {header.architecture} model.")
            usual = prefix + table.get(name, f"{table.get(stem)}.{kind}")
            if "*" in usual:
                found |= {usual.replace("*", str(index)): tensor.entry(index) for index in range(tensor.shape[0])}
            else:
                found[usual] = _restored(usual, tensor, header.architecture, config)
    return found


def _rows(tensor: GgmlTensor, order: Tensor) -> GgmlTensor:
    """Selects rows of a matrix, or of each matrix in a stack, or elements of a vector."""
    if len(tensor.shape) == 1:
        return replace(tensor, shape=(len(order),), column_order=order)
    order = order if tensor.row_order is None else tensor.row_order[order]
    return replace(tensor, shape=(*tensor.shape[:-2], len(order), tensor.shape[-1]), row_order=order)


def _unfused(name: str, tensor: GgmlTensor, architecture: str, config: ModelConfig) -> dict[str, GgmlTensor]:
    """Splits the layers that the converter fused because they read the same input."""
    if name == "ffn_gate_up_exps.weight":
        gates, values = torch.arange(tensor.shape[1]).chunk(2)
        return {"ffn_gate_exps.weight": _rows(tensor, gates), "ffn_up_exps.weight": _rows(tensor, values)}
    if name == "attn_qkv_gate.weight":
        width = config.count("linear_num_value_heads") * config.count("linear_value_head_dim")
        qkv, gate = torch.arange(tensor.shape[0]).split([tensor.shape[0] - width, width])
        return {"attn_qkv.weight": _rows(tensor, qkv), "attn_gate.weight": _rows(tensor, gate)}
    if name in ("ssm_ba.weight", "ssm_beta_alpha.weight"):
        groups = config.count("linear_num_key_heads") if architecture == "qwen3next" else 1
        b, a = torch.arange(tensor.shape[0]).view(groups, 2, -1).transpose(0, 1).flatten(1)
        return {"ssm_beta.weight": _rows(tensor, b), "ssm_alpha.weight": _rows(tensor, a)}
    return {name: tensor}


def _restored(name: str, tensor: GgmlTensor, architecture: str, config: ModelConfig) -> StoredTensor:
    if architecture in ("llama", "mistral3") and re.search(r"\.[qk]_proj\.", name):
        # The converter interleaves the two RoPE halves of each head.
        pairs = config.count("head_dim") // 2
        return _rows(tensor, torch.arange(tensor.shape[0]).view(-1, pairs, 2).mT.flatten())
    if architecture in ("qwen35", "qwen35moe") and ".linear_attn." in name:
        tensor = _grouped_by_key_head(name, tensor, config)
    if name.endswith("A_log"):
        return _computed(tensor, tensor.shape, lambda rates: (-rates).log())
    if name.endswith("conv1d.weight"):
        return _computed(tensor, (tensor.shape[0], 1, tensor.shape[1]), torch.clone)
    if name.endswith("shared_expert_gate.weight"):
        return replace(tensor, shape=(1, tensor.shape[-1]))
    if architecture in _NORMS_WITH_ONE_ADDED and name.endswith("norm.weight") and "linear_attn" not in name:
        return _computed(tensor, tensor.shape, lambda weight: weight - 1)
    return tensor


def _computed(tensor: GgmlTensor, shape: tuple[int, ...], make: Callable[[Tensor], Tensor]) -> StoredTensor:
    return StoredTensor(tensor.file, torch.float32, shape, load=lambda: make(tensor.read().float()))


def _grouped_by_key_head(name: str, tensor: GgmlTensor, config: ModelConfig) -> GgmlTensor:
    """Reorders value heads by key head. The file has every key head's first value head, then every second, and so
    on."""
    key_heads, heads = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
    if key_heads == heads or ".norm." in name:
        return tensor
    size = 1 if re.search(r"in_proj_[ab]\.|A_log|dt_bias", name) else config.count("linear_value_head_dim")
    order = torch.arange(heads * size).view(-1, key_heads, size).transpose(0, 1).flatten()
    if ".out_proj." in name:
        return replace(tensor, column_order=order)
    before = tensor.shape[0] - len(order)  # the query and key rows come first
    return _rows(tensor, torch.cat([torch.arange(before), before + order]))
