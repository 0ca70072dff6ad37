"""Times quantized files of a 1B model. A GGUF file runs beside llama.cpp and ik_llama.cpp, each on the same file."""

import argparse
import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import contenders, random_model, report
from benchmarks.compare import USUAL, Entry, Load, results
from benchmarks.peers import MODELS, WORK, Peers
from headrace import plan
from headrace.engine.devices.hardware import usable_cores

MODEL = "llama-3.2-1b"
GGUF_TYPES = ("Q8_0", "Q4_K_M", "IQ4_XS", "Q3_K_M", "Q2_K")
SHORTER = 4  # this gives 512 tokens of prefill, and 64 of one stream


def model_path(peers: Peers, kind: str) -> Path:
    if kind in GGUF_TYPES:
        return peers.gguf(MODEL, kind.lower())
    stored = {"quantization_config": random_model.QUANTIZATIONS[kind]}
    return random_model.make(MODEL, peers.work / f"{MODEL}-{kind.lower()}", peers.model(MODELS[0]), **stored)


def entries(peers: Peers, path: Path, ik: Path | None) -> Iterator[Entry]:
    yield Entry("headrace", partial(contenders.headrace, path, device="cpu"), USUAL)
    if path.suffix != ".gguf":
        return
    llama = partial(contenders.llama, model=path, threads=usable_cores())
    yield Entry("llama.cpp", partial(llama, peers.llama("llama-server"), peers.llama("llama-bench")), USUAL)
    for repacks in (True, False) if ik else ():
        # Its server fails on a reply that is not UTF-8, as a random model's may be, so it is held to one token.
        own = {"repacks": repacks, "logit_bias": [[1000, 1000]]}
        yield Entry("ik_llama.cpp", partial(llama, ik / "llama-server", ik / "llama-bench", **own), USUAL)


def main() -> None:
    kinds = (*GGUF_TYPES, *random_model.QUANTIZATIONS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=WORK, help="where the peers and models are kept")
    parser.add_argument("--types", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--ik", type=Path, help="the folder with ik_llama.cpp's llama-bench and llama-server")
    arguments = parser.parse_args()
    peers, rows = Peers(arguments.work), []
    paths = {kind: model_path(peers, kind) for kind in arguments.types}
    fields = {kind: list(entries(peers, path, arguments.ik)) for kind, path in paths.items()}  # built before any timing
    vocabulary = json.loads((peers.model(MODEL) / "config.json").read_text())["vocab_size"]
    for kind, field in fields.items():
        for row in results(Load(vocabulary, 4, SHORTER), field):
            rows.append({"model": MODEL, "bits": kind, "shorten": SHORTER, **row})
            print(json.dumps(rows[-1]), file=sys.stderr, flush=True)
    print(report.tables(rows, "Type"))
    for kind, path in paths.items():
        if path.is_file():
            print(f"{kind} takes {plan(path).weights_bytes / path.stat().st_size:.2f} times its file's size")


if __name__ == "__main__":
    main()
