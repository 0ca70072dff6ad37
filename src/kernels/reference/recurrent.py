"""The recurrent ops, in plain torch. Each returns its tokens' outputs, and the state after them."""

import torch
from torch import Tensor
from torch.nn import functional

from ..ops import UNIT_LENGTH_EPS, Compress, HashNgrams


def convolve(weight: Tensor, history: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    inputs = torch.cat([history, x])
    return (inputs.unfold(0, len(weight), 1) * weight.T).sum(-1), inputs[len(x) :]


def hash_ngrams(op: HashNgrams, constants: list[int], history: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    known = (history.long() - 1).tolist() + tokens.tolist()
    multipliers, tables = constants[: op.longest], constants[op.longest :]
    rows = []
    for end in range(op.longest, len(known) + 1):
        hashes, is_separated = [0], False
        for back, multiplier in enumerate(multipliers):
            token = known[end - 1 - back]
            is_separated |= back > 0 and token in (-1, op.separator)
            hashes.append(hashes[-1] ^ (op.separator if is_separated else token) * multiplier)
        rows.append([offset + hashes[n] % size for n, size, offset in zip(tables[::3], tables[1::3], tables[2::3])])
    return tokens.new_tensor(rows), history.new_tensor(known[1 - op.longest :]) + 1


def compress(
    op: Compress, biases: Tensor | None, state: Tensor, x: Tensor, scores: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    size = op.out.width
    empty = torch.stack([state.new_full((size,), -1e30), state.new_zeros(size), state.new_zeros(size)])
    groups, outputs = state.view(-1, 3, size), []
    if biases is not None:
        scores = scores + biases.view(op.stride, -1)[positions % op.stride]
    for values, own_scores, position in zip(x, scores, positions.tolist()):
        if position % op.stride == 0:
            groups = torch.stack([groups[-1] if position else empty, empty]) if op.overlaps else empty[None]
        peak, total, pooled = groups.unbind(1)
        values, own_scores = values.view(-1, size).flip(0), own_scores.view(-1, size).flip(0)
        new_peak = torch.maximum(peak, own_scores)
        decay, weight = (peak - new_peak).exp(), (own_scores - new_peak).exp()
        groups = torch.stack([new_peak, total * decay + weight, pooled * decay + weight * values], dim=1)
        outputs.append(groups[0, 2] / groups[0, 1])
    return torch.stack(outputs), groups.flatten(0, 1)


def delta_rule(
    floor: float, key_heads: int, rates: Tensor, biases: Tensor, state: Tensor, qkv: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor]:
    heads, key_size, value_size = state.shape
    pairs = qkv[:, : 2 * key_heads * key_size].unflatten(1, (2, key_heads, key_size))
    pairs = pairs * (pairs.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS).rsqrt()
    queries, keys = pairs.repeat_interleave(heads // key_heads, dim=2).unbind(1)
    values = qkv[:, 2 * key_heads * key_size :].unflatten(1, (heads, value_size))
    strengths = gates[:, :heads].sigmoid()
    biased, rates = (gates[:, heads:] + biases).unflatten(1, (heads, -1)), rates[:, None]
    decays = (floor * (rates * biased).sigmoid() if floor else -rates * functional.softplus(biased)).exp()
    outputs = []
    for query, key, value, strength, decay in zip(queries, keys, values, strengths, decays):
        state = state * decay[:, :, None]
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
