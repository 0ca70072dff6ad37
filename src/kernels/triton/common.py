"""Constants and device functions that several kernels share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..ops import SWIGLU_SLOPE
from ..storage import BLOCK_TOKENS

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
BLOCK = tl.constexpr(BLOCK_TOKENS)
# Kernels reach other allocations by an offset from a pointer. Offsets count these units, which preserves alignment.
UNIT_BYTES = 16
_UNIT = tl.constexpr(UNIT_BYTES)
_SLOPE = tl.constexpr(SWIGLU_SLOPE)


@triton.jit
def await_previous_kernel(PDL: tl.constexpr) -> None:
    """With programmatic dependent launch, a kernel starts before the previous one ends, and must call this first."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def at_offset(pointer: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return pointer + offset * (8 * _UNIT // pointer.dtype.element_ty.primitive_bitwidth)


@triton.jit
def program_rows(count: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns this program's rows, and which of them the step has."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    return rows.to(tl.int64), rows < tl.load(count)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # the interpreter can't multiply bfloat16
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, accumulator, input_precision="ieee")


@triton.jit
def soft_cap(x: tl.tensor, cap: float) -> tl.tensor:
    return cap - 2 * cap / (tl.exp(tl.minimum(x * (2 / cap), 80.0, propagate_nan=tl.PropagateNan.ALL)) + 1)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 20, x, tl.log(1 + tl.exp(x)))


@triton.jit
def token_ids(ids: tl.tensor, last_sampled: tl.tensor) -> tl.tensor:
    """An id of -1 - r stands for `last_sampled[r]`."""
    return tl.maximum(tl.where(ids < 0, tl.load(last_sampled - 1 - ids, mask=ids < 0, other=0), ids), 0)


@triton.jit
def gelu(y: tl.tensor) -> tl.tensor:
    """Fits the log of the normal tail to within 1e-7, because `erf` needs more registers than a large tile leaves."""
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
    elif ACTIVATION == "clamped_silu":
        y = tl.where(y > cap, cap, y)
        y = y / (1 + tl.exp(tl.minimum(-y, 80.0)))
    return y


@triton.jit
def gated_value(value: tl.tensor, cap: float, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Returns the factor that multiplies the activated gate."""
    if ACTIVATION == "clamped_swiglu":
        value = tl.where(value > cap, cap, tl.where(value < -cap, -cap, value)) + 1
    elif ACTIVATION == "clamped_silu":
        value = tl.where(value > cap, cap, tl.where(value < -cap, -cap, value))
    return value
