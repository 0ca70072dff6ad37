"""This module quantizes float weights to int8 or int4 during loading, a few rows at a time."""

import torch
from torch import Tensor

from ...kernels.encoding import Encoding, Rows
from ...kernels.weights import pad_columns
from ...sizes import round_up
from ..portable_tensors import row_sums

ENCODINGS = {8: Encoding(8, 64), 4: Encoding(4, 32)}
_SMALLEST_SCALE = 2.0**-24  # the smallest positive float16


def quantize(weights: Tensor, bits: int) -> Rows:
    """Gives each group its own scale and zero point, chosen to span its range."""
    group, top = ENCODINGS[bits].group, 2**bits - 1
    grouped = pad_columns(weights.float(), round_up(weights.shape[1], group)).reshape(len(weights), -1, group)
    low, high = grouped.amin(-1, keepdim=True).clamp_max(0), grouped.amax(-1, keepdim=True).clamp_min(0)
    scales = ((high - low) / top).half().float().clamp_min(_SMALLEST_SCALE)
    zeros = (-low / scales).round().clamp(0, top)
    levels = (grouped / scales).round_().clamp_(-zeros, top - zeros)
    if bits == 4:
        # With so few levels it pays to refit the scale by least squares, favouring the large weights, which matter
        # most.
        weighted = levels * grouped.square()
        fitted = row_sums(weighted * grouped) / row_sums(weighted * levels)
        scales = torch.where(fitted > _SMALLEST_SCALE, fitted, scales).half().float()
        levels = (grouped / scales).round_().clamp_(-zeros, top - zeros)
    return Rows(levels.add_(zeros).to(torch.uint8).flatten(1), scales[..., 0].half(), zeros[..., 0].to(torch.uint8))
