"""Tile sizes, as a function of the device and the shapes. The rules are fitted to timings on an H200."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
import triton

from ...sizes import ceil_div
from ..driver import is_nvidia
from ..stacks import SLAB, Stack
from ..weights import Matrix
from .common import INTERPRETED

Tile: TypeAlias = dict[str, int]
_MEASURED_CARDS = ("H100", "H200")
_BUSY_SHARE = 0.72  # With programs for less than this share of the multiprocessors, a smaller tile is faster.
_SPLIT_K_PROGRAMS = 768  # enough to keep a one-row matmul memory-bound
MAX_PARALLEL_K_ROWS = 128
_MOST_REGISTERS = 255
_REGISTERS_FOR_THREE_PROGRAMS = 168  # of four warps each, on one multiprocessor
# Each is TILE_M, TILE_N, TILE_K, warps and stages. The largest comes first.
_FLOAT_TILES = [
    (256, 128, 64, 8, 4), (128, 128, 64, 8, 4), (64, 128, 64, 4, 5),
    (64, 64, 128, 4, 4), (32, 64, 128, 4, 5), (16, 64, 128, 4, 6),
]  # fmt: skip
_PACKED_TILES = [
    (128, 128, SLAB, 8, 3), (64, 128, SLAB, 8, 3), (64, 64, SLAB, 4, 4), (32, 64, SLAB, 4, 4), (16, 64, SLAB, 4, 3)
]  # fmt: skip

INDEX_PROGRAMS = 256


@dataclass(frozen=True)
class Target:
    name: str = ""
    shared_bytes: int = 64 * 1024  # for one program
    capability: int = 0  # 90 for sm_90, and 0 if the GPU is not NVIDIA's
    multiprocessors: int = 132
    # The self-test may turn these off.
    has_dependent_launch: bool = False
    has_paired_arithmetic: bool = False  # subtraction and multiplication of two bfloat16 at once

    @property
    def is_measured(self) -> bool:
        return any(card in self.name for card in _MEASURED_CARDS)

    @property
    def has_tensor_cores(self) -> bool:
        """Triton does not use the tensor cores of GPUs before sm_80, such as the T4."""
        return not 0 < self.capability < 80

    @property
    def has_warp_groups(self) -> bool:
        """With warp groups, a dot of 64 rows or more is `wgmma`, which reads its operands from shared memory."""
        return self.capability == 90

    @property
    def has_tensor_memory(self) -> bool:
        """With tensor memory, a dot of 64 rows or more is `tcgen05.mma`."""
        return 100 <= self.capability < 120

    def registers(self, count: int = _MOST_REGISTERS) -> dict[str, int]:
        """Left to itself, ptxas would spill a few registers to fit one more program on a multiprocessor."""
        return {"maxnreg": count} if self.capability else {}

    @classmethod
    def nvidia(cls, name: str, shared_bytes: int, capability: int, multiprocessors: int) -> "Target":
        is_recent = capability >= 90
        return cls(
            name, shared_bytes, capability, multiprocessors,
            has_dependent_launch=is_recent, has_paired_arithmetic=is_recent,
        )  # fmt: skip

    @classmethod
    def of(cls, device: torch.device) -> "Target":
        if device.type == "cpu":
            return cls()
        card: Any = torch.get_device_module(device).get_device_properties(device)
        if not is_nvidia(device):
            return cls(card.name)
        capability = 10 * card.major + card.minor
        return cls.nvidia(card.name, card.shared_memory_per_block_optin, capability, card.multi_processor_count)


def power_of_two(size: int, least: int = 16) -> int:
    return int(triton.next_power_of_2(max(least, size)))


def rows_per_program(on_device: int = 1) -> int:
    """The interpreter takes as long for a large tile as for a small one."""
    return 64 if INTERPRETED else on_device


def split_k(stack: Stack) -> int:
    """Returns the number of ranges that K is cut into.

    A quantized matmul needs many programs to use the memory bandwidth. Experts and heads have enough without split-K.
    """
    if not stack.like.encoding or len(stack.matrices) > 1:
        return 1
    slabs = stack.depth // SLAB
    most = min(8, slabs // 2, _SPLIT_K_PROGRAMS * 64 // stack.like.rows)
    return max(count for count in range(1, max(most, 1) + 1) if slabs % count == 0)


def max_split_k_sums(matrix: Matrix) -> int:
    """Returns an upper bound on the partial sums that one row of a split-K matmul writes."""
    return min(8 * matrix.rows, _SPLIT_K_PROGRAMS * 64) if matrix.encoding else 0


def has_parallel_k(stack: Stack, rows: int) -> bool:
    """In a small batch, each range of K gets its own program."""
    return split_k(stack) > 1 and rows <= MAX_PARALLEL_K_ROWS


def is_plain_int4(matrix: Matrix, itemsize: int) -> bool:
    """4-bit integers with zero points can be dequantized two at a time, into a 16-bit dtype."""
    encoding = matrix.encoding
    return bool(encoding and encoding.bits == 4 and encoding.zero is None and itemsize == 2)


def matmul_tiles(target: Target, stack: Stack, rows: int, itemsize: int) -> list[Tile]:
    """Returns the candidate tiles, which should all be bit-identical. The one that is likely fastest comes first."""
    modes = {
        "PARALLEL_K": has_parallel_k(stack, rows),
        "ASSEMBLY": target.has_paired_arithmetic and is_plain_int4(stack.like, itemsize),
    }
    return [tile | modes for tile in _matmul_sizes(target, stack, rows, itemsize)]


def plain_matmul_tile(target: Target, stack: Stack, itemsize: int) -> Tile:
    """Returns the tile that the candidates are checked against, and that is used if they all fail."""
    return _matmul_sizes(target, stack, 1, itemsize)[-1] | {"PARALLEL_K": False, "ASSEMBLY": False}


def _matmul_sizes(target: Target, stack: Stack, rows: int, itemsize: int) -> list[Tile]:
    like = stack.like
    if INTERPRETED:
        tile_k = min(power_of_two(stack.depth), 256)
        tile_n = min(power_of_two(like.outputs), 2**20 // tile_k)
        return [{"TILE_M": tile_m, "TILE_N": tile_n, "TILE_K": tile_k} for tile_m in (64, 32)]
    if itemsize == 4 or not target.has_tensor_cores:
        sizes = {
            "TILE_M": min(power_of_two(rows), 16 if like.encoding and like.gated else 32),
            "TILE_N": 32,
            "TILE_K": 32,
        }
        return [sizes | {"num_warps": 8 if like.encoding else 4, "num_stages": 1}]
    halves, parallel_k = 2 if like.gated else 1, has_parallel_k(stack, rows)
    sums = halves * (1 if parallel_k else min(2, split_k(stack)))
    copies = split_k(stack) if parallel_k else len(stack.matrices)
    weight_bits = like.encoding.bits if like.encoding else 16
    # Without warp groups the operands take registers too, the more so if they are dequantized or their rows gathered.
    is_crowded = (like.encoding or len(stack.matrices) > 1) and not target.has_warp_groups
    sums_a_thread = 64 if is_crowded else 128
    sums_a_thread //= 2 if like.encoding and like.encoding.group < 32 and not target.has_warp_groups else 1
    reserved = 8192 if like.encoding or not target.capability else 2048  # for scales, and for changes of layout
    # `mma.sync` takes its operands in registers, so its last stage needs no shared memory.
    stages_in_registers = int(bool(target.capability) and not (target.has_warp_groups or target.has_tensor_memory))
    tiles = []
    for tile_m, tile_n, tile_k, warps, stages in _PACKED_TILES if like.encoding else _FLOAT_TILES:
        if is_crowded and like.gated and not like.encoding:
            tile_k = min(tile_k, 64)
        stage_bytes = (halves * tile_n * weight_bits // 8 + tile_m * itemsize) * tile_k
        fitting = (target.shared_bytes - reserved) // stage_bytes
        if fitting < 2 and not like.encoding:
            tile_k, fitting = tile_k // 2, (target.shared_bytes - reserved) // (stage_bytes // 2)
        in_registers = sums * tile_m * tile_n <= sums_a_thread * 32 * warps
        in_registers &= tile_m < 256 or target.has_warp_groups
        wide = tile_n > 64
        if in_registers and tile_m <= power_of_two(rows) and (not wide or (rows > 64 and fitting > 1)):
            stages = max(1, min(stages, fitting + stages_in_registers, 4 if like.gated else 8))
            tiles.append(
                {"TILE_M": tile_m, "TILE_N": tile_n, "TILE_K": tile_k, "num_warps": warps, "num_stages": stages}
            )

    def is_busy(tile: Tile) -> bool:
        programs = copies * ceil_div(rows, tile["TILE_M"]) * ceil_div(like.outputs, tile["TILE_N"])
        return programs >= _BUSY_SHARE * target.multiprocessors

    best = next((at for at, tile in enumerate(tiles) if is_busy(tile)), len(tiles) - 1)
    return [tiles[at] for at in dict.fromkeys([best, max(best - 1, 0), best + 1, len(tiles) - 1]) if at < len(tiles)]


def largest_group(head_size: int) -> int:
    """Returns the most query heads whose accumulators one program can keep in registers."""
    return 16 if head_size > 256 else 128


class AttentionTiles(NamedTuple):
    """The decode (short) and prefill (tall) tiles hold the same number of keys, which fixes the summation order."""

    short: Tile
    tall: Tile


def attention_tiles(
    target: Target, head_size: int, group: int, itemsize: int, int8_cache: bool, has_biases: bool
) -> AttentionTiles:
    """Returns the largest tiles that spill no registers. Block table lookups use stages, so five prefetch two tiles."""
    tile_d = power_of_two(head_size)

    def tile(rows: int, keys: int, warps: int, stages: int, registers: int = _MOST_REGISTERS) -> Tile:
        sizes = {"TILE_M": power_of_two(group, rows), "TILE_N": keys, "TILE_D": tile_d}
        return (
            sizes if INTERPRETED else sizes | {"num_warps": warps, "num_stages": stages, **target.registers(registers)}
        )

    if INTERPRETED:
        return AttentionTiles(tile(16, 128, 1, 1), tile(128, 128, 1, 1))
    if itemsize == 4 or not target.has_tensor_cores or tile_d > 256:
        only = tile(16, 16, 8 if target.capability else 4, 1)  # four of AMD's wavefronts have as many threads
        return AttentionTiles(only, only)
    if tile_d == 256:
        return AttentionTiles(tile(16, 32, 8, 3), tile(32 if target.capability else 16, 32, 8, 3))
    if int8_cache:  # with 64 rows, sm_90 would group the terms of a dot differently than with 16
        return AttentionTiles(tile(16, 32, 4, 2), tile(32, 32, 4, 2))
    if not target.capability:
        return AttentionTiles(tile(16, 64, 4, 1), tile(32, 64, 4, 2))
    keys = 64 if tile_d <= 64 or target.has_warp_groups else 32
    if group > 16:
        short = tile(16, keys, 4, 5)
    else:
        short = tile(16, keys, 4, 5, _REGISTERS_FOR_THREE_PROGRAMS if keys * tile_d <= 64 * 64 else 208)
    if has_biases:  # a tile of biases is loaded with each tile of keys, and a taller one has no room for it
        return AttentionTiles(short, tile(32, keys, 4, 5))
    if target.has_warp_groups:
        return AttentionTiles(short, tile(64, keys, 4, 5 if group < 16 else 3))
    return AttentionTiles(short, tile(32, keys, 4, 5) if target.has_tensor_memory else tile(128, keys, 8, 5))


def index_list_size(budget: int) -> int:
    """Returns the room in an indexer's list. It takes as many new entries as it keeps, or more, between two cuts."""
    return power_of_two(2 * budget, 64 if INTERPRETED else 1024)


def index_parts(tokens: int) -> int:
    """Returns the number of programs that score each token's entries, so that a small step still fills the GPU."""
    return max(1, min(16, 8 // tokens if INTERPRETED else INDEX_PROGRAMS // tokens))


def scan_tiles(key_size: int, value_size: int) -> Tile:
    """A scan is sequential over tokens, so a long span is fastest with many programs: one warp per four state rows."""
    return {"TILE_V": power_of_two(value_size) if INTERPRETED else 4, "TILE_K": power_of_two(key_size), "num_warps": 1}


def sampling_runs(vocabulary: int) -> Tile:
    """Runs are long enough that the maxima of all of a row's runs fit in one program's registers."""
    run = power_of_two(ceil_div(vocabulary, 8192), 32)
    runs = power_of_two(ceil_div(vocabulary, run), 128)
    return {"VOCAB": vocabulary, "RUN": run, "RUNS": runs, "TILE_RUNS": max(64, runs // 2) if INTERPRETED else 64}


def warps_for_row(width: int) -> int:
    return min(16, max(1, power_of_two(width) // 512))
