"""Perplexity at each width, beside llama.cpp's, on the prose of Python's language reference."""

import argparse
import math
import re
import subprocess
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from benchmarks.peers import MODELS, Peers
from headrace import Engine, plan

CHUNK = 512
SETTINGS: list[dict[str, Any]] = [
    {"dtype": "float32"},
    {},
    {"quantization": "int8"},
    {"kv_dtype": "int8"},
    {"quantization": "int4"},
]


def prose() -> str:
    paragraphs = dict.fromkeys(" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n"))
    return "\n\n".join(each for each in paragraphs if len(each) > 200 and not re.search(r"::=|>>>|--|\|", each))


def ours(model: Path, chunks: int, **options: Any) -> float:
    with Engine(model, progress=False, **options) as engine:
        ids = engine.tokenize(prose())
        prompts = [ids[start : start + CHUNK] for start in range(0, CHUNK * chunks, CHUNK)]
        results = engine.generate_many(prompts, max_tokens=0, prompt_logprobs=True)
    # Like llama-perplexity, score the second half of each chunk.
    scored = [value for result in results for value in result.prompt_logprobs[CHUNK // 2 + 1 :]]
    return math.exp(-sum(scored) / len(scored))


def theirs(peers: Peers, model: Path, chunks: int) -> float:
    (file := peers.work / "prose.txt").write_text(prose())
    command = [peers.llama("llama-perplexity"), "-m", model, "-f", file, "--no-escape", "-c", str(CHUNK)]
    result = subprocess.run([*command, "--chunks", str(chunks)], capture_output=True, text=True)
    return float(re.findall(r"PPL = ([\d.]+)", result.stdout + result.stderr)[0])


def compare_widths(peers: Peers) -> None:
    figures = {f"headrace {options}": ours(peers.model(MODELS[0]), 24, **options) for options in SETTINGS}
    figures |= {f"llama.cpp {kind}": theirs(peers, peers.gguf(MODELS[0], kind), 24) for kind in ("f16", "q8_0", "q4_0")}
    exact = next(iter(figures.values()))
    for name, value in figures.items():
        print(f"{name}: {value:.3f} ({value / exact - 1:+.2%})")


def compare_files(peers: Peers) -> None:
    for kind in ("q8_0", "q4_k_m", "iq4_xs", "q3_k_m", "q2_k"):
        file = peers.gguf("smollm2-1.7b", kind)  # the smaller ones' widths don't divide into K-quant blocks
        found, expected, size = ours(file, 8), theirs(peers, file, 8), plan(file).weights_bytes / file.stat().st_size
        print(f"{kind}: {found:.3f}, llama.cpp {expected:.3f} ({found / expected - 1:+.2%}), {size:.2f} of the file")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gguf", action="store_true", help="give both engines the same GGUF files")
    (compare_files if parser.parse_args().gguf else compare_widths)(Peers())


if __name__ == "__main__":
    main()
