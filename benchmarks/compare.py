"""Runs headrace beside llama.cpp, OpenVINO GenAI and transformers, in turns, and writes the tables and a chart."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import contenders, report
from benchmarks.contenders import Timer
from benchmarks.interleaved import REPEATS
from benchmarks.peers import LLAMAS, MODELS, WORK, Peers
from headrace.engine.devices.hardware import usable_cores
from headrace.sdk.bench.workloads import MIXES, Conversation, Turn, mix

USUAL, ALONE = ("chat", "stream", "prefill"), ("stream", "prefill")
WORKLOADS = (*USUAL, "agent", "arrival", "long")
CONTENDING = 0.8  # of the best peer's speed in the first round. Slower ones run no more.


class Entry(NamedTuple):
    engine: str  # one that is given twice keeps its better results
    open: Callable[[], AbstractContextManager[Timer]]
    workloads: tuple[str, ...]


def entries(peers: Peers, model: str, bits: int, avx2: bool) -> Iterator[Entry]:
    threads, folder, is_first = usable_cores(), peers.model(model), (model, bits) == (MODELS[0], 16)
    workloads = WORKLOADS if is_first else USUAL
    ours = partial(contenders.headrace, folder, device="cpu", quantization={16: None, 8: "int8", 4: "int4"}[bits])
    gguf = peers.gguf(model, {16: "f16", 8: "q8_0", 4: "q4_0"}[bits])
    if avx2:
        yield Entry("headrace", partial(ours, cpu_variant="avx2"), ALONE)
        yield Entry(
            "llama.cpp", partial(contenders.llama, None, peers.llama("llama-bench", "avx2"), gguf, threads), ALONE
        )
        return
    llama = partial(contenders.llama, peers.llama("llama-server"), peers.llama("llama-bench"), threads=threads)
    has_bf16 = "bf16" in Path("/proc/cpuinfo").read_text()
    yield Entry("headrace", ours, workloads)
    if model in LLAMAS:
        exported = {"model": peers.openvino_model(model, bits), "threads": threads}
        yield Entry("OpenVINO", partial(contenders.driven, peers.openvino("python"), "openvino", **exported), workloads)
    yield Entry("llama.cpp", partial(llama, gguf), workloads)
    if bits == 16 and has_bf16:
        yield Entry("llama.cpp", partial(llama, peers.gguf(model, "bf16")), USUAL)
    if is_first:
        settings = {"model": folder, "dtype": "bfloat16" if has_bf16 else "float32", "device": "cpu"}
        yield Entry("transformers", partial(contenders.driven, sys.executable, "transformers", **settings), ("chat",))


class Load(NamedTuple):
    vocabulary: int
    fewer: int  # divides the number of requests
    shorter: int  # divides their lengths

    def conversations(self, name: str, turn: int) -> list[Conversation]:
        requests, seed = max(1, MIXES[name] // self.fewer), 10 * WORKLOADS.index(name) + turn
        return [list(map(self._shortened, turns)) for turns in mix(name, self.vocabulary, requests, seed)]

    def _shortened(self, turn: Turn) -> Turn:
        return Turn(turn.tokens[: len(turn.tokens) // self.shorter], max(1, turn.output // self.shorter))


def time_entry(entry: Entry, load: Load, turn: int) -> Iterator[dict[str, Any]]:
    with entry.open() as timer:
        timer("warm-up", contenders.warm_up(load.vocabulary))
        for name in entry.workloads:
            work = load.conversations(name, turn)
            timing = timer(name, work)
            tokens = sum(len(t.tokens) if name == "prefill" else t.output for turns in work for t in turns)
            value = timing.slowest_gap_ms if name == "arrival" else tokens / timing.seconds
            yield dict(engine=entry.engine, workload=name, turn=turn, value=value, share=timing.share)


def results(load: Load, field: list[Entry]) -> Iterator[dict[str, Any]]:
    """The first of the field is ours."""
    for turn in range(REPEATS):
        speeds: list[dict[str, float]] = [{} for _ in field]
        for entry, own in zip(field, speeds):
            for row in time_entry(entry, load, turn) if entry.workloads else ():
                own[row["workload"]] = report.speed(row)
                yield row
        for place in range(1, len(field)) if turn == 0 else ():
            best = {name: max(each.get(name, 0) for each in speeds[1:]) for name in speeds[place]}
            contending = tuple(name for name in best if speeds[place][name] >= CONTENDING * best[name])
            field[place] = field[place]._replace(workloads=contending)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=WORK, help="where the peers, models and results are kept")
    parser.add_argument("--models", nargs="*", choices=MODELS, default=MODELS)
    parser.add_argument("--bits", nargs="+", type=int, choices=(16, 8, 4), default=(16, 8, 4))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--engines", nargs="+", help="the peers to run")
    parser.add_argument("--shorten", type=int, default=1, help="divide every length by this, on a slow machine")
    parser.add_argument("--avx2", action="store_true", help="hold headrace and llama.cpp to AVX2")
    parser.add_argument("--docs", action="store_true", help="write every case's latest results into the docs")
    arguments = parser.parse_args()
    peers, rows = Peers(arguments.work), []
    kept = arguments.work / ("results-avx2" if arguments.avx2 else "results")
    kept.mkdir(exist_ok=True)
    cases = [(model, bits) for model in arguments.models for bits in arguments.bits if bits == 16 or model in LLAMAS]
    fields = [list(entries(peers, *case, arguments.avx2)) for case in cases]  # all is built before any timing
    for (model, bits), field in zip(cases, fields):
        vocabulary, own = json.loads((peers.model(model) / "config.json").read_text())["vocab_size"], []
        chosen = [
            entry._replace(workloads=tuple(name for name in entry.workloads if name in arguments.workloads))
            for entry in field
            if not arguments.engines or entry.engine in ("headrace", *arguments.engines)
        ]
        for row in results(Load(vocabulary, 1 if model == MODELS[0] else 4, arguments.shorten), chosen):
            own.append({"model": model, "bits": bits, "shorten": arguments.shorten, **row})
            print(json.dumps(own[-1]), file=sys.stderr, flush=True)
        for name in {row["workload"] for row in own}:
            file = kept / f"{MODELS.index(model)}-{16 // bits}-{name}.json"
            file.write_text(json.dumps([row for row in own if row["workload"] == name]))
        rows += own
    print(report.tables(rows))
    if arguments.docs:
        report.publish(report.kept_results(kept))


if __name__ == "__main__":
    main()
