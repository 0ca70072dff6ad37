"""Runs a dataset through a pool of engines with Ray Data. On a cluster, raise the pool's size and add num_gpus=1."""

import sys

import ray

from headrace import RayGenerator, SamplingParams

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"

ray.init(include_dashboard=False)
questions = ray.data.from_items([{"prompt": f"Question {n}: what is {n} + {n}?"} for n in range(20)])
answers = questions.map_batches(
    RayGenerator,
    fn_constructor_args=(MODEL, SamplingParams(max_tokens=16, temperature=0)),
    fn_constructor_kwargs={"chat": True},
    batch_size=8,
    batch_format="pyarrow",
    compute=ray.data.ActorPoolStrategy(size=1, max_concurrent_calls_per_actor=4),  # overlap keeps the engine busy
)
for row in answers.iter_rows():
    print(row["prompt"], repr(row["error"] or row["generated_text"]))
