"""A GPU's arithmetic, in numpy. A bfloat16 is held in a float32, and a pointer in an int64.

It gives what a card guarantees, and no more. A dot product's order follows only from its depth, but a sum's order
changes with the tile's shape and the number of warps, as it does with a real layout.
"""

import functools
import re

import numpy as np

HELD = {
    "i1": np.bool_, "i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64,
    "f16": np.float16, "bf16": np.float32, "f32": np.float32, "f64": np.float64,
}  # fmt: skip
STORED = HELD | {"bf16": np.int16}
_INSTRUCTION_DEPTH = 16


def held_type(element):
    return np.int64 if element.startswith("*") else HELD[element]


def to_stored(values, element):
    return (values.view(np.int32) >> 16).astype(np.int16) if element == "bf16" else values


def from_stored(values, element):
    return (values.astype(np.int32) << 16).view(np.float32) if element == "bf16" else values


def convert(values, element):
    values = values.astype(held_type(element))
    if element != "bf16":
        return values
    bits = values.view(np.int32)
    rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000).view(np.float32)
    return np.where(values == values, rounded, np.float32("nan"))


def bitcast(values, source, element):
    if element.startswith("*"):
        return values
    return from_stored(to_stored(values, source).view(STORED[element]), element)


def constant(text, element):
    if text in ("true", "false"):
        return np.bool_(text == "true")
    if text.startswith("0x"):
        return from_stored(
            np.array(int(text, 16), np.uint64).astype(f"u{itemsize(element)}").view(STORED[element]), element
        )
    return convert(np.float64(text) if "f" in element else np.int64(text), element)


def itemsize(element):
    return np.dtype(STORED[element]).itemsize


def unsigned(values):
    return values if values.dtype == np.bool_ else values.view(f"u{values.dtype.itemsize}")


def wide(values):
    return values.astype(np.float64)


def quotient(left, right):
    return (left - np.fmod(left, right)) // right


def dot(left, right, total, depth=_INSTRUCTION_DEPTH):
    """Each instruction adds its products exactly, and rounds once."""
    depth = min(depth, len(right))
    left = wide(left).reshape(len(left), -1, depth).transpose(1, 0, 2)
    for products in left @ wide(right).reshape(-1, depth, right.shape[1]):
        total = (total + products).astype(np.float32)
    return total


@functools.cache
def _layout_order(shape, axis, warps):
    return np.random.default_rng([*shape, axis, warps]).permutation(shape[axis])


def reduce(combine, tiles, axis, warps):
    order = _layout_order(tiles[0].shape, axis, warps)
    tiles = [np.moveaxis(tile, axis, 0)[order] for tile in tiles]
    while half := len(tiles[0]) // 2:
        tiles = combine(*(tile[:half] for tile in tiles), *(tile[half:] for tile in tiles))
    return [tile[0] for tile in tiles]


def assembly(code, operands, element):
    """Runs PTX whose registers each hold two 16-bit elements."""
    registers = {
        f"${number}": np.ascontiguousarray(to_stored(tile, kind)).view(np.uint32)
        for number, (tile, kind) in enumerate(operands, 1)
    }

    def floats(bits, kind):
        return wide(from_stored(bits.view(STORED[kind]), kind))

    for name, arguments in re.findall(r"(?:^|;) *([a-z][\w.]+) ([^;]*)", code.strip("{} ")):
        result, *sources = arguments.split(", ")
        a, b, *rest = (registers[each] if each in registers else np.uint32(int(each, 0)) for each in sources)
        match name.split("."):
            case ["shr", "b32"]:
                registers[result] = a >> b
            case ["lop3", "b32"]:
                c, table = rest
                terms = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8)]
                registers[result] = functools.reduce(np.bitwise_or, (terms[i] for i in range(8) if table >> i & 1))
            case ["sub" | "mul" as operation, "rn", pair]:
                kind = pair.removesuffix("x2")
                exact = (np.subtract if operation == "sub" else np.multiply)(floats(a, kind), floats(b, kind))
                registers[result] = to_stored(convert(exact, kind), kind).view(np.uint32)
            case _:
                raise NotImplementedError(name)
    return from_stored(registers["$0"].view(STORED[element]), element)
