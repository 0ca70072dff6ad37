"""Perplexity at each width, beside llama.cpp's, on the prose of Python's language reference."""

import math
import re
import subprocess
from pydoc_data.topics import topics
from typing import Any

from benchmarks.peers import MODELS, Peers
from headrace import Engine

CHUNK, CHUNKS = 512, 24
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


def main() -> None:
    peers, text, figures = Peers(), prose(), {}
    for options in SETTINGS:
        with Engine(peers.model(MODELS[0]), **options) as engine:
            ids = engine.tokenize(text)
            chunks = [ids[start : start + CHUNK] for start in range(0, CHUNK * CHUNKS, CHUNK)]
            results = engine.generate_many(chunks, max_tokens=0, prompt_logprobs=True)
        # Like llama-perplexity, score the second half of each chunk.
        scored = [value for result in results for value in result.prompt_logprobs[CHUNK // 2 + 1 :]]
        figures[f"headrace {options}"] = math.exp(-sum(scored) / len(scored))
    (file := peers.work / "prose.txt").write_text(text)
    for kind in ("f16", "q8_0", "q4_0"):
        command = [peers.llama("llama-perplexity"), "-m", peers.gguf(MODELS[0], kind), "-f", file, "--no-escape"]
        result = subprocess.run([*command, "-c", str(CHUNK), "--chunks", str(CHUNKS)], capture_output=True, text=True)
        figures[f"llama.cpp {kind}"] = float(re.findall(r"PPL = ([\d.]+)", result.stdout + result.stderr)[0])
    exact = next(iter(figures.values()))
    for name, value in figures.items():
        print(f"{name}: {value:.3f} ({value / exact - 1:+.2%})")


if __name__ == "__main__":
    main()
