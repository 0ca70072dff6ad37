"""Builds the CPU kernels, once for each instruction set. All else is in pyproject.toml."""

import copy
import os
import platform
import sys
from glob import glob

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCES = "src/kernels/native/csrc"
# Contraction is off so that the compiler never decides where a multiply and an add are fused.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-pthread"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
VNNI = [*AVX512, "-mavx512vnni"]
VARIANTS: dict[str, list[str]] = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    VARIANTS |= {
        "avx2": AVX2,
        "avx512": AVX512,
        "avx512_vnni": VNNI,
    }
    if sys.platform == "linux":
        VARIANTS["amx"] = [*VNNI, '-DHEADRACE_AMX="amx_instructions.h"']
elif platform.machine() == "aarch64":
    VARIANTS["portable_dotprod"] = ["-march=armv8.2-a+dotprod"]
# Users get a working package even without a compiler. With this set (to 1, or to more flags), any warning is fatal.
STRICT = os.environ.get("HEADRACE_STRICT_BUILD", "")
EXTRA = ["-Werror", *(flag for flag in STRICT.split() if flag != "1")] if STRICT else []


class BuildVariants(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()

    def build_extension(self, ext: Extension) -> None:
        # The variants share one source file, so each needs a folder of its own for the object file.
        builder = copy.copy(self)
        builder.build_temp = os.path.join(self.build_temp, ext.name)
        build_ext.build_extension(builder, ext)

    def get_export_symbols(self, ext: Extension) -> list[str]:
        return []  # plain C libraries for ctypes, with no module initializer

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    cmdclass={"build_ext": BuildVariants, "bdist_wheel": WheelForAnyPython},
    ext_modules=[
        Extension(
            f"headrace.kernels.native.lib{name}",
            [f"{SOURCES}/library.cpp"],
            depends=sorted(glob(f"{SOURCES}/*.h")),
            extra_compile_args=[*FLAGS, *flags, "-Wall", "-Wextra", *EXTRA],
            extra_link_args=["-pthread", *EXTRA],
            optional=not STRICT,
        )
        for name, flags in VARIANTS.items()
    ],
)
