"""The chat mix with eight adapters of rank 16 on every linear layer, against the base model."""

import itertools
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.interleaved import compare
from benchmarks.peers import SMALL
from headrace import Engine, Request, SamplingParams
from headrace.sdk.bench.workloads import mix
from tests.models.adapters import save_adapter

NAMES = [f"adapter {number}" for number in range(8)]
_seeds = itertools.count()


def chat_mix(engine: Engine, adapters: list[str | None]) -> None:
    turns = (turn for (turn,) in mix("chat", 49_152, seed=next(_seeds)))
    requests = [
        Request(turn.tokens, SamplingParams(max_tokens=turn.output, adapter=adapter))
        for turn, adapter in zip(turns, itertools.cycle(adapters))
    ]
    engine.generate_many(requests, ignore_eos=True, temperature=0)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        adapters = {name: save_adapter(SMALL, Path(folder, name), seed, r=16) for seed, name in enumerate(NAMES)}
        with Engine(SMALL, device="cpu", adapters=adapters, speculation="off", progress=False) as engine:
            tokens = sum(turn.output for (turn,) in mix("chat", 49_152))
            base = {"the base model": [partial(chat_mix, engine, [None])]}
            compare("Eight adapters", tokens, "tokens", partial(chat_mix, engine, [*NAMES]), base)


if __name__ == "__main__":
    main()
