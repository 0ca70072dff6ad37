"""What a multi-token prediction head costs and gains, at real dimensions with random weights.

A random head is never right. So the head runs as usual, and each of its drafts is then replaced by the model's real
next token at a stated rate.
"""

import argparse
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import random_model
from benchmarks.interleaved import seconds, spread
from benchmarks.peers import WORK
from headrace import Engine
from headrace.engine.speculation.payoff import DraftCount
from headrace.kernels.step import MAX_DRAFTS
from tests.checkpoints import random_prompts
from tests.support import step_loop

SAMPLING: dict[str, Any] = {"temperature": 1, "top_k": 50, "seed": 0, "ignore_eos": True}  # greedy output would loop
(PROMPT,) = random_prompts(1, 32, 32)


@contextmanager
def right_at(engine: Engine, rate: float, answer: list[int]) -> Iterator[None]:
    """Makes drafts right at this rate. The misses are spread evenly, so that a short run is typical."""
    runner, tokens, rng = step_loop(engine).runner, PROMPT + answer, random.Random(0)
    draft, owed = runner.draft, 0.0
    is_right = []
    for _ in tokens:
        owed += rate
        is_right.append(owed >= 1)
        owed -= is_right[-1]
    for start in range(0, len(tokens), 20):
        is_right[start : start + 20] = rng.sample(is_right[start : start + 20], len(is_right[start : start + 20]))

    def replaced(spans: list[Any], draws: Any) -> list[int]:
        draft(spans, draws)
        return [tokens[span.start + 2] ^ (not is_right[span.start + 2]) for span in spans]

    with mock.patch.object(runner, "draft", replaced):
        yield


def decode(engine: Engine, tokens: int) -> tuple[list[int], float, int]:
    """Returns the reply, and the seconds and steps that it took after its first token."""
    stream = engine.stream(PROMPT, max_tokens=tokens, **SAMPLING)
    ids = [next(stream).id]
    started, steps = time.perf_counter(), engine.stats().steps
    ids += [token.id for token in stream]
    return ids, time.perf_counter() - started, engine.stats().steps - steps


def one_stream(model: Path, rate: float, tokens: int, rounds: int, **options: Any) -> None:
    with Engine(model, **options) as engine:
        loop = step_loop(engine)

        def plain() -> tuple[list[int], float, int]:
            with mock.patch.object(loop, "drafter", None):
                return decode(engine, tokens)

        answer = plain()[0]
        costs: dict[int, list[float]] = {count: [] for count in range(1, MAX_DRAFTS + 1)}
        gains: dict[float, list[float]] = {rate: [], 0: []}
        for _ in range(rounds):
            _, usual, steps = plain()
            for count, ratios in costs.items():
                with right_at(engine, rate, answer), mock.patch.object(DraftCount, "choose", return_value=count):
                    _, took, own_steps = decode(engine, tokens)
                ratios.append(took / own_steps / (usual / steps))
            for own_rate, ratios in gains.items():
                loop.drafter.proposers[-1].count = DraftCount(least=0)
                usual = plain()[1]  # again, since the machine's speed drifts
                with right_at(engine, own_rate, answer):
                    ids, took, _ = decode(engine, tokens)
                assert ids == answer
                ratios.append(usual / took)
    print(f"{options}: {(tokens - 1) / usual:.1f} tokens a second without drafts")
    for count, ratios in costs.items():
        gain = sum(rate**drafts for drafts in range(count + 1)) / statistics.median(ratios)
        print(
            f"  a step with {count} drafts costs {spread(ratios)} plain ones. Computed gain at {rate:.0%}: {gain:.2f}"
        )
    for own_rate, ratios in gains.items():
        print(f'  speculation="auto" with {own_rate:.0%} right, measured: {spread(ratios)}', flush=True)


def under_load(model: Path, rounds: int, **options: Any) -> None:
    """Here no draft is right, so this is what having the head costs."""
    work = {"prefill": (random_prompts(1, 1024, 1024), 1), "32 at once": (random_prompts(32, 32, 64), 48)}
    with Engine(model, **options, speculation="off") as off, Engine(model, **options) as auto:
        for name, (prompts, tokens) in work.items():
            times = [
                seconds(partial(engine.generate_many, prompts, max_tokens=tokens, cache_salt=str(repeat), **SAMPLING))
                for repeat, engine in enumerate([off, auto] * (1 + rounds))
            ]
            print(f'{name}: "auto" over "off" {spread([a / b for a, b in zip(times[2::2], times[3::2])])}', flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="qwen3.5-4b", choices=["qwen3.5-0.8b", "qwen3.5-4b"])
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rate", type=float, default=0.8, help="the share of drafts that are right")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--load", action="store_true", help="measure the cost on prefill and on a large batch instead")
    arguments = parser.parse_args()
    model = random_model.make(arguments.model, WORK / f"{arguments.model}-mtp", mtp_num_hidden_layers=1)
    options = {"quantization": arguments.quantization, "threads": arguments.threads, "kv_cache_tokens": 65536}
    if arguments.load:
        under_load(model, arguments.rounds, **options)
    else:
        one_stream(model, arguments.rate, arguments.tokens, arguments.rounds, **options)


if __name__ == "__main__":
    main()
