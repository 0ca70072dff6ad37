"""Packs one matrix's LoRA update into the slices that csrc/low_rank.h describes."""

import ctypes

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..weights import Matrix, Update
from .panels import PANEL
from .records import Record

SLICE = 16


def pack_update(matrix: Matrix, update: Update, dtype: torch.dtype) -> tuple[Tensor, ...]:
    stored = torch.float32 if dtype == torch.float32 else torch.bfloat16
    ranks = len(update.down)
    down = pad(update.down, (0, 0, 0, -ranks % SLICE)).unflatten(0, (-1, SLICE)).transpose(1, 2)
    halves = update.up.chunk(2 if matrix.gated else 1)
    width = PANEL // len(halves)
    panels = torch.cat([pad(half, (0, 0, 0, -len(half) % width)).unflatten(0, (-1, width)) for half in halves], dim=1)
    up = panels.reshape(-1, SLICE, ranks).transpose(1, 2)  # [slices, ranks, SLICE]
    used = (up != 0).any(2).int()
    kept = (used.cumsum(1) > 0) & (used.flip(1).cumsum(1).flip(1) > 0)
    counts = kept.sum(1)
    slices = torch.stack([used.argmax(1), counts, SLICE * (counts.cumsum(0) - counts)], dim=1)
    return down.to(stored).contiguous(), up[kept].to(stored).contiguous(), slices.int()


def describe_update(library: ctypes.CDLL, down: Tensor, up: Tensor, slices: Tensor) -> Record:
    return Record(library, "Update", down=down, up=up, slices=slices, ranks=SLICE * len(down), item_bytes=up.itemsize)
