"""Tile sizes, as a function of the device and the shapes. Nothing is tuned at run time."""

from dataclasses import dataclass
from typing import Any

import torch
import triton

from .matmul import INTERPRETED


@dataclass(frozen=True)
class Target:
    shared_bytes: int = 64 * 1024  # for one program
    warp_groups: bool = False  # its tensor cores take 64 rows at once, as sm_90's do
    nvidia: bool = False

    def registers(self, count: int) -> dict[str, int]:
        """Left to itself, ptxas would spill a few registers to fit one more program on a multiprocessor."""
        return {"maxnreg": count} if self.nvidia else {}

    @classmethod
    def of(cls, device: torch.device) -> "Target":
        if device.type != "cuda" or torch.version.hip:
            return cls()
        properties: Any = torch.cuda.get_device_properties(device)
        return cls(properties.shared_memory_per_block_optin, properties.major in (9, 10), nvidia=True)


def power_of_two(size: int, least: int = 16) -> int:
    return int(triton.next_power_of_2(max(least, size)))


def rows_at_once(on_device: int = 1) -> int:
    """The interpreter takes as long for a large tile as for a small one."""
    return 64 if INTERPRETED else on_device


def matmul_tiles(
    target: Target, rows: int, outputs: int, depth: int, item: int, gated: bool, bits: int
) -> dict[str, int]:
    if INTERPRETED:
        tile_k = min(power_of_two(depth), 256)
        return {"TILE_M": 64, "TILE_N": min(power_of_two(outputs), 2**20 // tile_k), "TILE_K": tile_k}
    halves = 2 if gated else 1
    tile_m = min(power_of_two(rows), 32 if item == 4 else 128)
    if item == 4:
        tile_n = 32
        tile_k = 32
        warps = 4
    elif tile_m == 128:
        tile_n = 128
        tile_k = 32 if bits else 64
        warps = 8
    else:
        # Few rows are bound by memory: narrow tiles spread the weights over more of the device.
        tile_n = 64 if target.warp_groups or bits else 32
        tile_k = 64 if gated and (bits or tile_m == 64) else 128
        warps = 4
    stage_bytes = (halves * tile_n + tile_m) * tile_k * item
    stages = max(1, min(4, (target.shared_bytes - 2048) // stage_bytes))
    return {"TILE_M": tile_m, "TILE_N": tile_n, "TILE_K": tile_k, "num_warps": warps, "num_stages": stages}


def largest_group(head_size: int) -> int:
    """The query heads whose sums one program can keep in registers."""
    return 16 if head_size > 256 else 128


def attention_tiles(head_size: int, group: int, item: int) -> dict[str, int]:
    """The same for every step, since a row's sums follow the tile's layout."""
    tile_d = power_of_two(head_size)
    if INTERPRETED:
        return {"TILE_M": power_of_two(group, 128), "TILE_N": 128, "TILE_D": tile_d}
    if item == 4:
        return {"TILE_M": power_of_two(group), "TILE_N": 16, "TILE_D": tile_d, "num_warps": 8, "num_stages": 1}
    tile_m, tile_n, warps = {512: (16, 32, 8), 256: (16, 32, 8), 128: (32, 64, 4)}.get(min(tile_d, 512), (64, 32, 4))
    return {
        "TILE_M": power_of_two(group, tile_m),
        "TILE_N": tile_n,
        "TILE_D": tile_d,
        "num_warps": warps,
        "num_stages": 3 if tile_d <= 256 else 1,
    }


def scan_tiles(key_size: int, value_size: int) -> dict[str, int]:
    """Tokens follow one another, so a long span is quickest spread thin: four rows of a state to one warp."""
    return {"TILE_V": power_of_two(value_size) if INTERPRETED else 4, "TILE_K": power_of_two(key_size), "num_warps": 1}


def sampling_tiles(target: Target, vocabulary: int) -> dict[str, int]:
    tile = min(power_of_two(vocabulary), 4096 * rows_at_once())
    return {"TILE": tile, "num_warps": 16, "num_stages": 1, **target.registers(128)}
