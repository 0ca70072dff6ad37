"""Embeds and reranks real prose beside sentence-transformers and ONNX Runtime, in interleaved runs."""

import argparse
import random
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import numpy
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks.interleaved import compare
from benchmarks.peers import WORK
from headrace import Engine
from headrace.engine.devices.hardware import usable_cores

EMBEDDERS = {"sentence-transformers/all-MiniLM-L6-v2": 1000, "sentence-transformers/all-mpnet-base-v2": 200}
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
ONNX = {"sentence-transformers/all-MiniLM-L6-v2": "Xenova/all-MiniLM-L6-v2"}
QUERY = "How are names looked up in a nested function?"
BATCHES = (8, 32)  # each peer keeps its better result


def paragraphs(count: int) -> list[str]:
    """Of Python's language reference, from a line to a page long."""
    found = {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
    return random.Random(0).sample(sorted(text for text in found if len(text) > 30), count)


def onnx_runtime(name: str, peer: SentenceTransformer, texts: list[str], batch: int) -> Callable[[], Any]:
    """The float32 export, with the runtime's own fusions for BERT, and texts sorted by their tokens."""
    folder = WORK / "onnxruntime"
    if not folder.exists():
        packages = ["--no-deps", "--target", str(folder), "onnxruntime", "onnx", "flatbuffers", "ml_dtypes"]
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *packages], check=True)
    sys.path.append(str(folder))
    import onnxruntime
    from onnxruntime.transformers.optimizer import optimize_model

    if not (fused := folder / f"{name.rpartition('/')[2]}.onnx").exists():
        optimize_model(hf_hub_download(ONNX[name], "onnx/model.onnx"), "bert").save_model_to_file(str(fused))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(fused, options)

    def run() -> None:
        rows = sorted(peer.tokenizer(texts, truncation=True, max_length=peer.max_seq_length)["input_ids"], key=len)
        for first in range(0, len(rows), batch):
            some = rows[first : first + batch]
            ids = numpy.array([row + [0] * (len(some[-1]) - len(row)) for row in some])
            mask = (ids > 0).astype(numpy.int64)
            (hidden,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
            sums = (hidden * mask[..., None].astype(numpy.float32)).sum(1)
            sums /= numpy.linalg.norm(sums, axis=1, keepdims=True)

    return run


def contenders(name: str, texts: list[str]) -> dict[str, list[Callable[[], Any]]]:
    dtypes = ["float32", *(["bfloat16"] if torch.cpu.get_capabilities().get("avx512_bf16") else [])]
    kind = CrossEncoder if name == RERANKER else SentenceTransformer
    models = [kind(name, device="cpu", model_kwargs={"dtype": dtype}) for dtype in dtypes]

    def run(model: Any, batch: int) -> Callable[[], Any]:
        if name == RERANKER:
            return lambda: model.rank(QUERY, texts, batch_size=batch)
        return lambda: model.encode(texts, batch_size=batch)

    peers = {f"sentence-transformers, {dtype}": [run(m, n) for n in BATCHES] for dtype, m in zip(dtypes, models)}
    if name in ONNX:
        peers["ONNX Runtime"] = [onnx_runtime(name, models[0], texts, batch) for batch in BATCHES]
    return peers


def main() -> None:
    counts = EMBEDDERS | {RERANKER: 600}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=counts, default=list(counts))
    torch.set_num_threads(usable_cores())
    for name in parser.parse_args().models:
        texts = paragraphs(counts[name])
        with Engine(name, device="cpu", progress=False) as engine:
            ours = partial(engine.rerank, QUERY) if name == RERANKER else engine.embed
            compare(name, len(texts), "texts", partial(ours, texts, truncate=True), contenders(name, texts))


if __name__ == "__main__":
    main()
