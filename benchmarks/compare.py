"""Runs headrace beside llama.cpp, OpenVINO GenAI and transformers, and writes the tables and a chart."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from benchmarks import contenders, report
from benchmarks.contenders import Timer
from benchmarks.peers import LLAMAS, MODELS, WORK, Peers
from headrace.engine.devices.hardware import usable_cores
from headrace.kernels.native.library import usable_variants
from headrace.sdk.bench.workloads import MIXES, mix

WORKLOADS = ("chat", "stream", "prefill", "agent", "arrival")
Entry = tuple[str, AbstractContextManager[Timer], tuple[str, ...]]


def entries(peers: Peers, model: str, bits: int) -> Iterator[Entry]:
    """Each engine's name, how to open it, and its workloads. A name given twice keeps its better results."""
    threads, folder, small = usable_cores(), peers.model(model), model == MODELS[0]
    options = {"device": "cpu", "quantization": {16: None, 8: "int8", 4: "int4"}[bits]}
    gguf = peers.gguf(model, {16: "f16", 8: "q8_0", 4: "q4_0"}[bits])
    server, bench, alone = peers.llama("llama-server"), peers.llama("llama-bench"), ("stream", "prefill")
    has_bf16 = "bf16" in Path("/proc/cpuinfo").read_text()

    yield "headrace", contenders.headrace(folder, **options), WORKLOADS
    yield "llama.cpp", contenders.llama(server, bench, gguf, threads), WORKLOADS
    if bits == 16 and (small or has_bf16):
        yield "llama.cpp", contenders.llama(server, bench, peers.gguf(model, "bf16"), threads), WORKLOADS[:3]
    if model in LLAMAS:
        exported = {"model": peers.openvino_model(model, bits), "threads": threads}
        yield "OpenVINO", contenders.driven(peers.openvino("python"), "openvino", **exported), WORKLOADS
    if small and bits == 16:
        settings = {"model": folder, "dtype": "bfloat16" if has_bf16 else "float32", "device": "cpu"}
        yield "transformers", contenders.driven(sys.executable, "transformers", **settings), ("chat",)
    if small and "avx2" in usable_variants()[:-1]:
        yield "headrace (AVX2)", contenders.headrace(folder, cpu_variant="avx2", **options), alone
        yield "llama.cpp (AVX2)", contenders.llama(None, peers.llama("llama-bench", "avx2"), gguf, threads), alone


def results(peers: Peers, model: str, bits: int, only: argparse.Namespace) -> Iterator[dict[str, Any]]:
    vocabulary, small = json.loads((peers.model(model) / "config.json").read_text())["vocab_size"], model == MODELS[0]
    for engine, opened, workloads in entries(peers, model, bits):
        workloads = tuple(name for name in workloads if name in only.workloads)
        if not workloads or (only.engines and engine not in only.engines):
            continue
        with opened as timer:
            timer("chat", contenders.warm_up(vocabulary))
            for name in workloads:
                requests = MIXES[name] if small else max(1, MIXES[name] // 4)
                for repeat in range(3 if small and requests == 1 else 1):
                    work = mix(name, vocabulary, requests, seed=10 * WORKLOADS.index(name) + repeat)
                    timing = timer(name, work)
                    tokens = sum(len(t.tokens) if name == "prefill" else t.output for turns in work for t in turns)
                    value = timing.slowest_gap_ms if name == "arrival" else tokens / timing.seconds
                    yield dict(model=model, bits=bits, engine=engine, workload=name, value=value, share=timing.share)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=WORK, help="where the peers and models are kept")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--bits", nargs="+", type=int, choices=(16, 8, 4), default=(16, 8, 4))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--engines", nargs="+")
    parser.add_argument("--docs", action="store_true", help="write the results into docs/performance.md")
    arguments = parser.parse_args()
    peers, rows = Peers(arguments.work), []
    cases = [(model, bits) for model in arguments.models for bits in arguments.bits]
    for case in cases:
        list(entries(peers, *case))  # builds and converts everything before any timing
    for case in cases:
        for row in results(peers, *case, arguments):
            print(json.dumps(row), file=sys.stderr, flush=True)
            rows.append(row)
    print(report.tables(rows))
    if arguments.docs:
        report.publish(rows)


if __name__ == "__main__":
    main()
