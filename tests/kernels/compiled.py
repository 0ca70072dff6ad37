"""Compiles a launch for a GPU that is not present, and inspects the compiler's output."""

import re
import subprocess
import tempfile
from functools import cached_property
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource

from tests.kernels.triton_ir import parse, shape_and_element

_TYPES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "u8",
}
_DOTS = ("tt.dot", "ttng.warp_group_dot", "ttng.tc_gen5_mma")
_ALIGNED = [["tt.divisibility", 16]]


def specialization(launch):
    """Returns the signature, constants, attributes and options that Triton would give a real launch."""
    signature, constants, attributes = {}, {}, {}
    for index, parameter in enumerate(launch.kernel.params):
        value = launch.arguments[parameter.name]
        is_specialized = isinstance(value, int) and not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (is_specialized and value == 1):
            constants[parameter.name] = value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name] = "*" + _TYPES[value.dtype]
            if value.storage_offset() * value.itemsize % 16 == 0:
                attributes[(index,)] = _ALIGNED
        else:
            signature[parameter.name] = "fp32" if isinstance(value, float) else "i32"
            if is_specialized and value % 16 == 0:
                attributes[(index,)] = _ALIGNED
    signature = {name: signature.get(name, "constexpr") for name in launch.kernel.arg_names}
    options = {name: value for name, value in launch.arguments.items() if name not in signature}
    return signature, constants, attributes, options


class Compiled:
    """`arch` is an NVIDIA compute capability, such as "90", or an AMD architecture, such as "gfx942"."""

    def __init__(self, launch, arch):
        signature, constants, attributes, options = specialization(launch)
        self.name, self.constants, self.is_nvidia = launch.kernel.__name__, constants | options, arch.isdigit()
        target = GPUTarget("cuda", int(arch), 32) if self.is_nvidia else GPUTarget("hip", arch, 64)
        self._kernel = triton.compile(ASTSource(launch.kernel, signature, constants, attributes), target, options)
        self.assembly = self._kernel.asm["ptx" if self.is_nvidia else "amdgcn"]
        self.shared_bytes = self._kernel.metadata.shared
        self.threads = self._kernel.metadata.num_warps * target.warp_size

    def __str__(self):
        return f"{self.name} { ({name: value for name, value in self.constants.items() if value}) }"

    @cached_property
    def _operations(self):
        """These come from the TritonGPU IR, which has layouts."""
        return list(parse(self._kernel.asm["ttgir"]).walk())

    @cached_property
    def _usage(self):
        if not self.is_nvidia:
            fields = r"\.vgpr_count:\s+(\d+)\s+\.vgpr_spill_count:\s+(\d+)"
            registers, spilled = map(int, re.search(fields, self.assembly).groups())
            return registers, 4 * spilled
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.cubin").write_bytes(self._kernel.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "kernel.cubin"]
            report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
        return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups()))

    @property
    def registers(self):
        return self._usage[0]

    @property
    def spilled_bytes(self):
        stack_bytes = self._usage[1]
        if not (self.is_nvidia and stack_bytes):
            return stack_bytes
        # A stack may also hold a library function's array, as that of `sin` does. Only the assembler can tell.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.ptx").write_text(self.assembly)
            target = re.search(r"\.target (\w+)", self.assembly)[1]
            ptxas = get_ptxas(self._kernel.metadata.target.arch).path
            command = [ptxas, "-v", "--fmad=false", f"--gpu-name={target}", "kernel.ptx"]
            report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", report)))

    @property
    def float_sums(self):
        """Lists the tile, layout and axis of each reduction or scan whose result depends on its order."""
        return [
            (each.name, each.number("axis"), re.search(r"\((tensor<.*>)\) ->", each.text)[1])
            for each in self._operations
            if each.name in ("tt.reduce", "tt.scan")
            and any(inner.name in ("arith.addf", "arith.mulf") for inner in each.walk())
        ]

    @property
    def has_float_atomics(self):
        return any(each.name == "tt.atomic_rmw" and "fadd" in each.text for each in self._operations)

    @property
    def dot_instruction(self):
        return next(
            (name for name in ("tcgen05.mma", "wgmma.mma", "mma.sync", "v_mfma") if name in self.assembly), None
        )

    @property
    def k_widths(self):
        """Lists how many neighbours along K a thread holds in each dot, which decides the terms of one instruction.

        An operand in shared or tensor memory is read in the natural order, which for 16 bits is that of a width of 2.
        """
        dots = (each for each in self._operations if each.name in _DOTS)
        return [int(width[1]) if (width := re.search(r"kWidth = (\d+)", each.text)) else 2 for each in dots]

    @property
    def dots_from_loads(self):
        """Lists the dots whose accumulator starts from a load, such as a bias that was meant to be added last."""
        operations = list(parse(self._kernel.asm["ttir"]).walk())
        made_by = {result: each for each in operations for result in each.results}

        def origin(value):
            while (maker := made_by.get(value)) and maker.name in ("tt.broadcast", "tt.expand_dims", "arith.extf"):
                value = maker.operands[0]
            return maker.name if maker else "argument"

        return [each for each in operations if each.name == "tt.dot" and origin(each.operands[2]) == "tt.load"]

    @property
    def pipeline_buffers(self):
        """Returns the most copies of a tile that are in flight from global to shared memory."""
        buffers = (each for each in self._operations if each.name == "ttg.local_alloc" and not each.operands)
        shapes = [shape_and_element(each.text)[0] for each in buffers]
        return max((shape[0] for shape in shapes if len(shape) == 3), default=0)

    @property
    def waits_before_memory(self):
        """No instruction may touch global memory before the wait for the previous kernel."""
        before, wait, _ = self.assembly.partition("griddepcontrol.wait")
        return bool(wait) and not re.search(r"\b(ld|st|atom|red)\.[\w.:]*global|cp\.async", before)

    @property
    def has_vector_stores(self):
        return "st.global.v4" in self.assembly
