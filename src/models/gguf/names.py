"""This module gives GGUF tensors their Hugging Face names, and undoes the changes of llama.cpp's converter."""

import re
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ...errors import ModelError
from ..checkpoints.ggml import GgmlTensor
from ..checkpoints.tensors import Logarithms, StoredTensor
from ..config import ModelConfig
from .header import Header
from .rotary import FACTORS

_OUTER = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output.weight": "lm_head.weight",
    "output_norm.weight": "model.norm.weight",
}
_PER_LAYER_INPUTS = {
    "per_layer_token_embd.weight": "model.embed_tokens_per_layer.weight",
    "per_layer_model_proj.weight": "model.per_layer_model_projection.weight",
    "per_layer_proj_norm.weight": "model.per_layer_projection_norm.weight",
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
    """Whether the architecture reads each tensor of a layer is checked later, as for any checkpoint."""
    architecture, layer_count = header.architecture, config.count("num_hidden_layers")
    layers = _LAYERS | _OWN_NAMES.get(architecture, {})
    outer = _OUTER | (_PER_LAYER_INPUTS if config.get("hidden_size_per_layer_input") else {})
    found: dict[str, StoredTensor] = {}
    for stored_name, stored in _with_scales(header.tensors, layers).items():
        layer = re.match(r"blk\.([0-9]{1,9})\.", stored_name)
        index = int(layer[1]) if layer else 0
        # The layers after the model's own draft tokens for llama.cpp's speculation.
        if stored_name == FACTORS or layer_count <= index < header.metadata.count("*.block_count"):
            continue
        prefix, table = (f"model.layers.{index}.", layers) if layer else ("", outer)
        own_name = stored_name[layer.end() :] if layer else stored_name
        try:
            parts = _unfused(own_name, stored, architecture, config, index) if index < layer_count else {"": stored}
            for name, tensor in parts.items():
                stem, _, kind = name.partition(".")
                usual = prefix + table.get(name, f"{table.get(stem)}.{kind}")
                if (name not in table and stem not in table) or usual.replace("*", "0") in found:
                    raise ModelError(f"{stored_name} in {stored.path} has no place in this {architecture} model.")
                if "*" in usual:
                    _check(len(tensor.shape) > 1 and tensor.shape[0] == config.get("num_local_experts"))
                    found |= {usual.replace("*", str(each)): tensor.entry(each) for each in range(tensor.shape[0])}
                else:
                    found[usual] = _restored(usual, tensor, architecture, config)
        except _WrongShape:
            raise ModelError(
                f"{stored_name} in {stored.path} has shape {list(stored.shape)}, which does not fit the sizes in the "
                "file's metadata. Download it again."
            ) from None
    return found


class _WrongShape(Exception):
    pass


def _check(fits: bool) -> None:
    if not fits:
        raise _WrongShape


def _with_scales(tensors: dict[str, GgmlTensor], layers: dict[str, str]) -> dict[str, GgmlTensor]:
    """Attaches each NAME.scale to NAME.weight, which it multiplies. NAME.input_scale only quantizes activations."""
    joined = dict(tensors)
    for name, scale in tensors.items():
        stem, _, kind = name.rpartition(".")
        weight = tensors.get(f"{stem}.weight")
        is_own_parameter = name.split(".", 2)[-1] in layers  # as two of Gemma 4's are
        if kind not in ("scale", "input_scale") or not weight or is_own_parameter:
            continue
        del joined[name]
        if kind == "scale":
            if len(weight.shape) < 2 or scale.shape != (weight.shape[:-2] or (1,)):
                raise ModelError(f"{name} in {scale.path} must have one number for each matrix of {stem}.weight.")
            joined[f"{stem}.weight"] = replace(weight, scale=scale)
    return joined


def _rows(tensor: GgmlTensor, order: Tensor) -> GgmlTensor:
    """Selects rows of a matrix, or of each matrix in a stack, or elements of a vector."""
    if len(tensor.shape) == 1:
        order = order if tensor.column_order is None else tensor.column_order[order]
        return replace(tensor, shape=(len(order),), column_order=order)
    order = order if tensor.row_order is None else tensor.row_order[order]
    return replace(tensor, shape=(*tensor.shape[:-2], len(order), tensor.shape[-1]), row_order=order)


def _split(tensor: GgmlTensor, *last: int) -> list[GgmlTensor]:
    """Splits the rows into parts of the sizes in `last`, after a first part that takes the other rows."""
    _check(len(tensor.shape) < 3 and tensor.shape[0] > sum(last))
    return [_rows(tensor, rows) for rows in torch.arange(tensor.shape[0]).split([tensor.shape[0] - sum(last), *last])]


def _unfused(
    name: str, tensor: GgmlTensor, architecture: str, config: ModelConfig, layer: int
) -> dict[str, GgmlTensor]:
    """Splits the layers that the converter fused because they read the same input."""
    is_linear = "layer_types" in config.fields and config.get("layer_types")[layer] == "linear_attention"
    if name == "ffn_gate_up_exps.weight":
        _check(len(tensor.shape) == 3 and tensor.shape[1] % 2 == 0)
        gates, values = torch.arange(tensor.shape[1]).chunk(2)
        return {"ffn_gate_exps.weight": _rows(tensor, gates), "ffn_up_exps.weight": _rows(tensor, values)}
    if name in ("attn_qkv.weight", "attn_qkv.bias") and not is_linear:
        own = config.fields | config.section("per_layer_config").get(str(layer), {})
        size = own["num_key_value_heads"] * own["head_dim"]
        return {name.replace("qkv", each): part for each, part in zip("qkv", _split(tensor, size, size))}
    if name == "attn_qkv_gate.weight" and is_linear:
        qkv, gate = _split(tensor, config.count("linear_num_value_heads") * config.count("linear_value_head_dim"))
        return {"attn_qkv.weight": qkv, "attn_gate.weight": gate}
    if name in ("ssm_ba.weight", "ssm_beta_alpha.weight") and is_linear:
        _check(len(tensor.shape) == 2 and tensor.shape[0] == 2 * config.count("linear_num_value_heads"))
        groups = config.count("linear_num_key_heads") if architecture == "qwen3next" else 1
        b, a = torch.arange(tensor.shape[0]).view(groups, 2, -1).transpose(0, 1).flatten(1)
        return {"ssm_beta.weight": _rows(tensor, b), "ssm_alpha.weight": _rows(tensor, a)}
    return {name: tensor}


def _restored(name: str, tensor: GgmlTensor, architecture: str, config: ModelConfig) -> StoredTensor:
    if architecture in ("llama", "mistral3") and re.search(r"\.[qk]_proj\.", name):
        # The converter interleaves the two RoPE halves of each head.
        pairs = config.count("head_dim") // 2
        _check(pairs > 0 and len(tensor.shape) < 3 and tensor.shape[0] % (2 * pairs) == 0)
        return _rows(tensor, torch.arange(tensor.shape[0]).view(-1, pairs, 2).mT.flatten())
    if architecture in ("qwen35", "qwen35moe") and ".linear_attn." in name:
        tensor = _grouped_by_key_head(name, tensor, config)
    if name.endswith("A_log"):
        return Logarithms(tensor.file, torch.float32, tensor.shape, of=lambda: -tensor.read().float())
    if name.endswith("conv1d.weight"):
        return _computed(tensor, (tensor.shape[0], 1, *tensor.shape[1:]), torch.clone)
    if name.endswith("shared_expert_gate.weight"):
        _check(tensor.shape[:-1] in ((), (1,)))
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
    is_output = ".out_proj." in name
    _check(
        len(tensor.shape) < 3 and (tensor.shape[-1] == heads * size if is_output else tensor.shape[0] >= heads * size)
    )
    order = torch.arange(heads * size).view(-1, key_heads, size).transpose(0, 1).flatten()
    if is_output:
        return replace(tensor, column_order=order)
    before = tensor.shape[0] - len(order)  # the query and key rows come first
    return _rows(tensor, torch.cat([torch.arange(before), before + order]))
