"""Multiple choice through lm-eval, beside its own transformers back end."""

import itertools
import random
from functools import partial
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from benchmarks.embed import paragraphs
from benchmarks.interleaved import compare
from benchmarks.peers import SMALL
from headrace import lm_eval_model
from headrace.engine.devices.hardware import usable_cores

QUESTIONS = 32


def questions(number: int) -> list[Instance]:
    """In HellaSwag's shape: 40 words of prose, and four endings of 15. The number defeats the prefix cache."""
    rng = random.Random(0)
    texts = [words for text in paragraphs(1000) if len(words := text.split()) >= 55]
    pairs = (
        (" ".join([str(number), *words[:40]]), " " + " ".join(ending[40:55]))
        for words in texts[:QUESTIONS]
        for ending in (words, *rng.sample(texts, 3))
    )
    return [Instance("loglikelihood", {}, pair, index) for pair, index in zip(pairs, itertools.cycle(range(4)))]


def main() -> None:
    torch.set_num_threads(usable_cores())
    numbers = itertools.count(100)

    def run(model: Any) -> None:
        model.loglikelihood(questions(next(numbers)), disable_tqdm=True)

    own = lm_eval_model()(SMALL, device="cpu", progress=False)
    dtypes = ["float32", *(["bfloat16"] if torch.cpu.get_capabilities().get("avx512_bf16") else [])]
    peers = [HFLM(SMALL, device="cpu", dtype=dtype, batch_size=size) for dtype in dtypes for size in (8, 32)]
    compare(
        "Multiple choice", QUESTIONS, "questions", partial(run, own), {"hf": [partial(run, each) for each in peers]}
    )
    own.engine.close()


if __name__ == "__main__":
    main()
