"""What several kernels do alike."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..ops import SWIGLU_SLOPE
from ..storage import BLOCK_TOKENS

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
BLOCK = tl.constexpr(BLOCK_TOKENS)
UNIT_BYTES = 16  # a place in memory is given as so many of these from a pointer, which keeps it aligned
_UNIT = tl.constexpr(UNIT_BYTES)
_SLOPE = tl.constexpr(SWIGLU_SLOPE)


@triton.jit
def follow(FOLLOWS: tl.constexpr) -> None:
    """With dependent launch, a kernel starts before the last has ended. It must call this before it reads anything."""
    if FOLLOWS:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def moved(pointer: tl.tensor, place: tl.tensor) -> tl.tensor:
    return pointer + place * (8 * _UNIT // pointer.dtype.element_ty.primitive_bitwidth)


@triton.jit
def own_rows(counts: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    return rows.to(tl.int64), rows < tl.load(counts)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # the interpreter can't multiply bfloat16
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def soft_cap(x: tl.tensor, cap: float) -> tl.tensor:
    return cap - 2 * cap / (tl.exp(tl.minimum(x * (2 / cap), 80.0, propagate_nan=tl.PropagateNan.ALL)) + 1)


@triton.jit
def gelu(y: tl.tensor) -> tl.tensor:
    """By a fit to the log of the normal tail, within 1e-7. `erf` takes more registers than a large tile leaves."""
    size = tl.minimum(tl.abs(y), 6.0)
    log = ((2.90409034e-5 * size - 7.32309656e-4) * size + 7.95374212e-3) * size - 0.0532050441
    log = ((log * size - 0.458934871) * size - 1.15114493) * size - 0.999999098
    return tl.where(y < 0, 0, y) - size * tl.exp2(log)


@triton.jit
def activate(y: tl.tensor, cap: float, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        y = y / (1 + tl.exp(tl.minimum(-y, 80.0)))
    elif ACTIVATION == "gelu_tanh":
        y = y / (1 + tl.exp(tl.minimum(-y * (1.59576912 + 0.0713548163 * y * y), 80.0)))
    elif ACTIVATION == "gelu":
        y = gelu(y)
    elif ACTIVATION == "sigmoid":
        y = 1 / (1 + tl.exp(tl.minimum(-y, 80.0, propagate_nan=tl.PropagateNan.ALL)))
    elif ACTIVATION == "soft_cap":
        y = soft_cap(y, cap)
    elif ACTIVATION == "relu2":
        y = tl.where(y < 0, 0, y * y)
    elif ACTIVATION == "clamped_swiglu":
        y = tl.where(y > cap, cap, y)
        y = y / (1 + tl.exp(tl.minimum(-_SLOPE * y, 80.0)))
    return y


@triton.jit
def gated_value(value: tl.tensor, cap: float, ACTIVATION: tl.constexpr) -> tl.tensor:
    """What an activated gate is multiplied by."""
    if ACTIVATION == "clamped_swiglu":
        value = tl.where(value > cap, cap, tl.where(value < -cap, -cap, value)) + 1
    return value
