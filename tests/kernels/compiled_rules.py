"""The rules that compiled kernels must obey. Each function yields the problems that it finds."""

_TILED = ("matmul", "attention")  # These kernels' tiles change with the step's size.

_MAX_PROGRAMS = (2**31 - 1, 65535, 65535)


def of_grid(grid):
    if any(count > most for count, most in zip(grid, _MAX_PROGRAMS)):
        yield f"has a grid of {grid}"


def of_one(kernel, target, is_16_bit):
    if kernel.shared_bytes > target.shared_bytes:
        yield f"needs {kernel.shared_bytes} bytes of shared memory"
    # Without tensor cores, a thread holds whole heads of a query and a key, and those past 128 don't fit.
    if kernel.spilled_bytes and (target.has_tensor_cores or kernel.constants.get("TILE_D", 0) <= 128):
        yield f"spills {kernel.spilled_bytes} bytes"
    if kernel.has_float_atomics:
        yield "adds floats atomically, in any order"
    if kernel.dots_from_loads:
        yield "begins a dot's sum with a value from memory"
    if kernel.name in _TILED and kernel.float_sums:
        yield "adds floats in an order that follows its tile"
    if kernel.constants.get("PDL") and not kernel.waits_before_memory:
        yield "uses memory before the kernel that it follows has ended"
    if kernel.name in _TILED and is_16_bit and target.has_tensor_cores:
        yield from _of_tiles(kernel, target)
    if kernel.name == "scan" and kernel.is_nvidia and not kernel.has_vector_stores:
        yield "moves its state one float at a time"


def _of_tiles(kernel, target):
    sizes = kernel.constants
    if not kernel.dot_instruction:
        yield "uses no tensor cores"
    if not kernel.is_nvidia:
        return
    if kernel.name == "matmul":
        # `mma.sync` has its last stage in registers.
        least = sizes["num_stages"] - (kernel.dot_instruction == "mma.sync")
        fills_pipeline = sizes["K"] // sizes["SPLIT_K"] > sizes["TILE_K"] * sizes["num_stages"]
        if "levels" not in sizes:  # it is not None, so half of the stages go to the codebook's lookups
            least = sizes["num_stages"] // 2
    else:
        # Half of the stages go to the block table lookups.
        least, fills_pipeline = sizes["num_stages"] // 2, True
    if fills_pipeline and kernel.pipeline_buffers < least:
        yield f"loads {kernel.pipeline_buffers} tiles ahead, where {least} were intended"
    if kernel.name == "attention" and sizes["TILE_M"] == 16 and sizes["TILE_D"] <= 128:
        most = 208 if sizes["TILE_D"] * sizes["TILE_N"] > 64 * 64 else 168
        if kernel.registers > most:
            yield f"takes {kernel.registers} registers to decode, where {most} were intended"


def of_variants(kernels, is_16_bit):
    """The kernels compute one op in steps of different sizes, and must be bit-identical."""
    if any(each.float_sums != kernels[0].float_sums for each in kernels):
        yield "adds floats in different orders in different steps"
    if is_16_bit and len(widths := {frozenset(each.k_widths) for each in kernels}) > 1:
        yield f"groups the terms of its dots differently in different steps, by {widths}"
    if kernels[0].name == "matmul" and len(used := {each.dot_instruction for each in kernels}) > 1:
        yield f"uses {used}, where every tile must use one instruction"
