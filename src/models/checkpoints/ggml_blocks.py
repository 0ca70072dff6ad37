"""This module splits the blocks of GGUF's quantized types into codes and scales, without changing any weight.

Each function takes blocks as uint8 [rows, blocks, bytes per block].
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.encoding import SPAN, Codebook, Encoding, Rows, levels
from .scheme import MXFP4, NVFP4

_ONE = torch.tensor([1.0], dtype=torch.float16).view(torch.uint8)


class BlockType(NamedTuple):
    encoding: Encoding
    split: Callable[[Tensor], Rows]


def dequantize(data: Tensor, kind: str) -> Tensor:
    import gguf

    return torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[kind]))


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[..., at : at + 2].clone(memory_format=torch.contiguous_format).view(torch.float16).flatten(1)


def _runs(packed: Tensor, run: int, bits: int) -> Tensor:
    """Unpacks codes. Each group of `run` bytes holds several runs of `run` codes, the first in the lowest bits."""
    runs = packed.clone(memory_format=torch.contiguous_format).unflatten(-1, (-1, run))
    words = runs.view(torch.int64) if run % 8 == 0 else runs  # eight bytes at a time is several times quicker
    mask = int.from_bytes(bytes([(1 << bits) - 1]) * words.itemsize, "little")
    return torch.stack([words >> shift & mask for shift in range(0, 8, bits)], dim=-2).view(torch.uint8).flatten(1)


def _centered(codes: Tensor, blocks: Tensor, zero: int) -> Rows:
    scales = _half(blocks, 0)
    return Rows(codes, scales, torch.full_like(scales, zero, dtype=torch.uint8))


def _five_bits(blocks: Tensor) -> Tensor:
    return _runs(blocks[..., -16:], 16, 4) | _runs(blocks[..., -20:-16], 1, 1) << 4


def _k_rows(blocks: Tensor, codes: Tensor) -> Rows:
    """Decodes a K-quant block's eight 6-bit scales and eight 6-bit offsets.

    The high bits of the last four of each are stored in the top bits of the first four's bytes.
    """
    first_scales, first_offsets, rest = blocks[..., 4:16].chunk(3, dim=-1)
    scales = torch.cat([first_scales & 63, rest & 15 | first_scales >> 6 << 4], dim=-1)
    offsets = torch.cat([first_offsets & 63, rest >> 4 | first_offsets >> 6 << 4], dim=-1)
    scales, offsets = (each.flatten(1).view(torch.int8) for each in (scales, offsets))
    return Rows(codes, scales, offsets, _half(blocks, 0), _half(blocks, 2))


def _q2_k(blocks: Tensor) -> Rows:
    codes = _runs(blocks[..., 16:80], 32, 2)
    return Rows(codes, blocks[..., :16].flatten(1), None, _half(blocks, 80), _half(blocks, 82))


def _around_32(scales: Tensor) -> Tensor:
    return scales.view(torch.int8) - 32


def _q3_k(blocks: Tensor) -> Rows:
    codes = _runs(blocks[..., 32:96], 32, 2) | _runs(blocks[..., :32], 32, 1) << 2
    scales = _runs(blocks[..., 96:104], 8, 4) | _runs(blocks[..., 104:108], 4, 2) << 4
    return Rows(codes, _around_32(scales), factors=_half(blocks, 108))


def _q6_k(blocks: Tensor) -> Rows:
    codes = _runs(blocks[..., :128], 64, 4) | _runs(blocks[..., 128:192], 32, 2) << 4
    return Rows(codes, blocks[..., 192:208].flatten(1).view(torch.int8), factors=_half(blocks, 208))


def _iq4_xs(blocks: Tensor) -> Rows:
    scales = _runs(blocks[..., 4:8], 1, 4) | _runs(blocks[..., 2:4], 1, 2) << 4
    return Rows(_runs(blocks[..., 8:], 16, 4), _around_32(scales), factors=_half(blocks, 0))


def _nvfp4(blocks: Tensor) -> Rows:
    scales = blocks[..., :4].flatten(1) & 127
    factors = torch.ones(len(blocks), -(-blocks.shape[1] * 64 // SPAN))
    return Rows(_runs(blocks[..., 4:], 8, 4), scales * (scales != 127), factors=factors)  # ggml reads NaN as 0


def _ternary(kind: str) -> BlockType:
    def split(blocks: Tensor) -> Rows:
        unscaled = torch.cat([blocks[..., :-2], _ONE.expand(*blocks.shape[:2], 2)], dim=2)
        codes, factors = dequantize(unscaled.flatten(1), kind) + 1, _half(blocks, blocks.shape[2] - 2)
        ones = torch.full((len(blocks), codes.shape[1] // _Q2_K.group), 0x11, dtype=torch.uint8)
        return Rows(codes.to(torch.uint8), ones, None, factors, factors)

    return BlockType(_Q2_K, split)


def _take_factors(blocks: Tensor) -> Tensor:
    """Returns the blocks' factors, and sets them to 1."""
    factors = _half(blocks, 0)
    blocks[..., :2] = _ONE
    return factors


def _take_iq1_m_factors(blocks: Tensor) -> Tensor:
    """This type's factor is spread over the top halves of four bytes."""
    tops = blocks[..., -7::2]
    factors = _half(tops[..., 0::2] >> 4 | tops[..., 1::2] & 0xF0, 0)
    tops.copy_(tops & 15 | _runs(_ONE[None], 1, 4) << 4)
    return factors


def _iq1_m_steps(blocks: Tensor) -> Tensor:
    words = blocks[..., -8::2].int() | blocks[..., -7::2].int() << 8
    return words[..., None] >> torch.arange(0, 12, 3) & 7


def _on_grid(
    kind: str, codebook: Codebook, group: int, steps: Callable[[Tensor], Tensor],
    take_factors: Callable[[Tensor], Tensor] = _take_factors,
) -> BlockType:  # fmt: skip
    """These types index a grid of points, which the gguf library looks up. We keep a 4-bit code for each coordinate.

    A group's scale is twice its step, plus one.
    """

    def split(blocks: Tensor) -> Rows:
        blocks = blocks.clone()
        factors, scales = take_factors(blocks), (2 * steps(blocks).flatten(1) + 1).to(torch.int8)
        found = dequantize(blocks.flatten(1), kind).unflatten(1, (-1, group)) / scales[..., None]
        ordered, codes = levels(codebook).sort(stable=True)
        return Rows(codes.to(torch.uint8)[torch.bucketize(found.flatten(1), ordered)], scales, factors=factors)

    return BlockType(Encoding(4, group, codebook, "int8", zero=0, has_factors=True), split)


_WITH_OFFSETS = Encoding(4, 32, zero=0, has_offsets=True)
_Q4_K = replace(_WITH_OFFSETS, scales="int8", has_factors=True)
_Q2_K = replace(_Q4_K, bits=2, group=16, scales="uint4")
KEPT = {
    "Q8_0": BlockType(
        Encoding(8, 32, is_symmetric=True), lambda blocks: _centered(blocks[..., 2:].flatten(1) ^ 128, blocks, 128)
    ),
    "Q4_0": BlockType(
        Encoding(4, 32, is_symmetric=True), lambda blocks: _centered(_runs(blocks[..., 2:], 16, 4), blocks, 8)
    ),
    "Q4_1": BlockType(
        _WITH_OFFSETS, lambda blocks: Rows(_runs(blocks[..., 4:], 16, 4), _half(blocks, 0), -_half(blocks, 2))
    ),
    "Q5_0": BlockType(Encoding(5, 32, zero=16), lambda blocks: Rows(_five_bits(blocks), _half(blocks, 0))),
    "Q5_1": BlockType(
        replace(_WITH_OFFSETS, bits=5), lambda blocks: Rows(_five_bits(blocks), _half(blocks, 0), -_half(blocks, 2))
    ),
    "Q2_K": BlockType(_Q2_K, _q2_k),
    "Q3_K": BlockType(Encoding(3, 16, scales="int8", zero=4, has_factors=True), _q3_k),
    "Q4_K": BlockType(_Q4_K, lambda blocks: _k_rows(blocks, _runs(blocks[..., 16:], 32, 4))),
    "Q5_K": BlockType(
        replace(_Q4_K, bits=5),
        lambda blocks: _k_rows(blocks, _runs(blocks[..., 48:], 32, 4) | _runs(blocks[..., 16:48], 32, 1) << 4),
    ),
    "Q6_K": BlockType(Encoding(6, 16, scales="int8", zero=32, has_factors=True), _q6_k),
    "MXFP4": BlockType(MXFP4, lambda blocks: Rows(_runs(blocks[..., 1:], 16, 4), blocks[..., 0])),
    "NVFP4": BlockType(NVFP4, _nvfp4),
    "IQ4_NL": BlockType(
        Encoding(4, 32, "iq4", zero=0), lambda blocks: Rows(_runs(blocks[..., 2:], 16, 4), _half(blocks, 0))
    ),
    "IQ4_XS": BlockType(Encoding(4, 32, "iq4", "int8", zero=0, has_factors=True), _iq4_xs),
    "IQ3_S": _on_grid("IQ3_S", "iq3_s", 32, lambda blocks: _runs(blocks[..., -4:], 1, 4)),
    "IQ3_XXS": _on_grid("IQ3_XXS", "iq3_xxs", 32, lambda blocks: blocks[..., 69::4] >> 4),
    "IQ2_S": _on_grid("IQ2_S", "iq2", 16, lambda blocks: _runs(blocks[..., -8:], 1, 4)),
    "IQ2_XS": _on_grid("IQ2_XS", "iq2", 16, lambda blocks: _runs(blocks[..., -8:], 1, 4)),
    "IQ2_XXS": _on_grid("IQ2_XXS", "iq2", 32, lambda blocks: blocks[..., 9::8] >> 4),
    "IQ1_M": _on_grid("IQ1_M", "iq1", 16, _iq1_m_steps, _take_iq1_m_factors),
    "IQ1_S": _on_grid("IQ1_S", "iq1", 32, lambda blocks: blocks[..., 35::2] >> 4 & 7),
    "TQ2_0": _ternary("TQ2_0"),
    "TQ1_0": _ternary("TQ1_0"),
}
