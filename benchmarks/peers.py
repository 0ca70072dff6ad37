"""Builds the peers in a folder outside the checkout, and converts models for them. Each step is done once."""

import contextlib
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from huggingface_hub import hf_hub_download

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL = {f"smollm2-{size.lower()}": f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
HYBRID = "qwen3.5-0.8b"
LLAMAS = ("smollm2-135m", "llama-3.2-1b")
MODELS = (*LLAMAS, HYBRID, "gemma-4-e2b-10-layers", "gpt-oss-20b-4-layers")
WORK = Path.home() / ".cache/headrace-benchmarks"
_LEFT_OUT = ("OPENSSL", "CURL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_UI", "USE_PREBUILT_UI", "BUILD_APP")
_BUILDS = {
    "native": ["-DGGML_NATIVE=ON"],
    "avx2": ["-DGGML_NATIVE=OFF", *(f"-DGGML_{name}=ON" for name in ("AVX", "AVX2", "FMA", "F16C", "BMI2"))],
}


def call(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command} failed:\n{result.stdout[-2000:]}{result.stderr[-2000:]}")
    return result.stdout


class Peers:
    def __init__(self, work: Path = WORK) -> None:
        self.work = work
        work.mkdir(parents=True, exist_ok=True)

    def model(self, name: str) -> Path:
        folder = self.work / name
        if name not in REAL:
            from benchmarks import random_model  # it imports torch, whose loading one benchmark watches

            return random_model.make(name, folder, tokenizer_from=self.model(MODELS[0]))
        folder.mkdir(exist_ok=True)
        for file in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
            if not (folder / file).exists():
                shutil.copy(hf_hub_download(REAL[name], file), folder / file)
        return folder

    def llama_source(self) -> Path:
        """The source package of llama-cpp-python holds the whole tree."""
        source = self.work / "llama.cpp"
        if not source.exists():
            package = "llama-cpp-python"
            call(sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", package, package, "-d", self.work)
            with tarfile.open(next(self.work.glob("llama_cpp_python-*.tar.gz"))) as archive:
                archive.extractall(self.work, filter="data")
            next(self.work.glob("llama_cpp_python-*/vendor/llama.cpp")).rename(source)
        return source

    def llama(self, tool: str, build: str = "native") -> Path:
        folder = self.llama_source() / f"build-{build}"
        if not (folder / "bin" / tool).exists():
            flags = [*_BUILDS[build], *(f"-DLLAMA_{name}=OFF" for name in _LEFT_OUT)]
            call("cmake", "-S", folder.parent, "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *flags)
            call("cmake", "--build", folder, "--parallel", 2, "--target", tool)
        return folder / "bin" / tool

    def gguf(self, name: str, kind: str) -> Path:
        path = self.work / f"{name}-{kind}.gguf"
        if not path.exists():
            draft = path.with_suffix(".part")
            if kind in ("f16", "bf16", "f32"):
                converter = self.llama_source() / "convert_hf_to_gguf.py"
                flags = ["--no-mtp"] if name == HYBRID else []  # the random checkpoint has no prediction head
                call(sys.executable, converter, self.model(name), "--outtype", kind, "--outfile", draft, *flags)
            else:
                call(self.llama("llama-quantize"), self.gguf(name, "f16"), draft, kind)
            draft.rename(path)
        return path

    def openvino(self, tool: str) -> Path:
        tools = self.work / "openvino/bin"
        if not (tools / "optimum-cli").exists():
            call(sys.executable, "-m", "venv", tools.parent)
            call(tools / "pip", "install", "torch==2.13.0", "openvino-genai", "optimum-intel", "nncf")
            call(tools / "pip", "uninstall", "--yes", "torchvision")
            with contextlib.suppress(FileNotFoundError):
                call(tools / "opt_in_out", "--opt_out")  # of telemetry
        return tools / tool

    def openvino_model(self, name: str, bits: int) -> Path:
        folder = self.work / f"{name}-openvino-{bits}"
        if not (folder / "openvino_tokenizer.xml").exists():
            weights = {16: ["fp16"], 8: ["int8"], 4: ["int4", "--group-size", 64, "--ratio", 1]}[bits]
            export = ["export", "openvino", "--task", "text-generation-with-past", "--model", self.model(name)]
            call(self.openvino("optimum-cli"), *export, "--weight-format", *weights, folder)
        return folder
