"""The recurrent ops, in plain torch. Each returns its tokens' outputs, and the state after them."""

import torch
from torch import Tensor
from torch.nn import functional

from ..ops import UNIT_LENGTH_EPS


def convolve(weight: Tensor, history: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    inputs = torch.cat([history, x])
    return (inputs.unfold(0, len(weight), 1) * weight.T).sum(-1), inputs[len(x) :]


def delta_rule(
    key_heads: int, rates: Tensor, biases: Tensor, state: Tensor, qkv: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor]:
    heads, key_size, value_size = state.shape
    pairs = qkv[:, : 2 * key_heads * key_size].unflatten(1, (2, key_heads, key_size))
    pairs = pairs * (pairs.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS).rsqrt()
    queries, keys = pairs.repeat_interleave(heads // key_heads, dim=2).unbind(1)
    values = qkv[:, 2 * key_heads * key_size :].unflatten(1, (heads, value_size))
    strengths = gates[:, :heads].sigmoid()
    decays = (-rates * functional.softplus(gates[:, heads:] + biases)).exp()
    outputs = []
    for query, key, value, strength, decay in zip(queries, keys, values, strengths, decays):
        state = state * decay[:, None, None]
        change = strength[:, None] * (value - torch.einsum("hk,hkv->hv", key, state))
        state = state + key[:, :, None] * change[:, None, :]
        outputs.append(torch.einsum("hk,hkv->hv", query, state).flatten())
    return torch.stack(outputs) * key_size**-0.5, state


def mamba2(
    skips: Tensor, key_heads: int, rates: Tensor, biases: Tensor, state: Tensor, qkv: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor]:
    heads, key_size, value_size = state.shape
    pairs = qkv[:, : 2 * key_heads * key_size].unflatten(1, (2, key_heads, key_size))
    queries, keys = pairs.repeat_interleave(heads // key_heads, dim=2).unbind(1)
    values = qkv[:, 2 * key_heads * key_size :].unflatten(1, (heads, value_size))
    outputs = []
    for query, key, value, step in zip(queries, keys, values, functional.softplus(gates[:, heads:] + biases)):
        state = state * (-rates * step).exp()[:, None, None] + key[:, :, None] * (step[:, None] * value)[:, None, :]
        outputs.append((torch.einsum("hk,hkv->hv", query, state) + skips[:, None] * value).flatten())
    return torch.stack(outputs), state
