"""Ways to watch and disturb a running engine."""

import json
import os
import re
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import anyio
import pytest

LONG = {"max_tokens": 8000, "ignore_eos": True}


def bits(completions):
    return [(each.token_ids, each.logprobs, each.prompt_logprobs) for each in completions]


def loaded(engine):
    return engine.session._service.require()


def step_loop(engine):
    return loaded(engine).loop


async def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        await anyio.sleep(0.002)


async def emptied(engine):
    await until(lambda: (stats := engine.stats()).running + stats.waiting + stats.swapped + stats.kv_tokens_used == 0)


@contextmanager
def before_forward(engine, hook):
    """Calls hook(spans) on the engine's thread before each forward pass. It may raise."""
    backend = step_loop(engine).runner.backend
    forward = backend.forward
    backend.forward = lambda spans: (hook(spans), forward(spans))
    try:
        yield
    finally:
        vars(backend).pop("forward", None)


@contextmanager
def paused(engine):
    """Holds the next step. Gives an event that is set once a step is being held."""
    held, go = threading.Event(), threading.Event()
    with before_forward(engine, lambda spans: (held.set(), go.wait(60))):
        try:
            yield held
        finally:
            go.set()


def start_together(engine, count):
    """No step runs until `count` requests have arrived. A tiny model could otherwise finish each before the next."""
    loop = step_loop(engine)

    def wait():
        if len(loop.jobs) >= count:
            del loop.step
        time.sleep(0.001)

    loop.step = wait


def slowed(engine, seconds=0.002):
    """So that a long request can't finish before a test has acted."""
    return before_forward(engine, lambda spans: time.sleep(seconds))


@contextmanager
def saying(engine, tokens):
    """Makes the model all but certain of these tokens, for one request with speculation off. Masks still apply."""
    backend, left = step_loop(engine).runner.backend, list(tokens)
    sample = backend.sample

    def favour(draws):
        backend.flush()
        (job,) = step_loop(engine).jobs.values()
        if left and job.sequence.scheduled >= len(job.sequence.tokens):
            backend.logits[0, left[0]] += 1000
            if (wait := sample(draws))().tokens[0] == left[0]:
                del left[0]
            return wait
        return sample(draws)

    with mock.patch.object(backend, "sample", favour):
        yield


async def scripted(engine, reply, prompt, **options):
    """The completion when the model writes `reply`, and then its end token."""
    with saying(engine, await engine.tokenize(reply + "<|im_end|>")):
        return await engine.generate(prompt, **{"temperature": 0, **options})


def run_python(script, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)


def python_snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def save_eval_tasks(folder, rows, tasks):
    """Tasks for lm-eval, by name, that all read the same rows."""
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    for name, task in tasks.items():
        shared = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps(shared | task))
    return folder


def with_triton(version, environment):
    """For a process that compiles with the "newest" Triton, or with the "oldest", which scripts/setup installs."""
    environment = {name: value for name, value in environment.items() if name != "TRITON_INTERPRET"}
    if version == "newest":
        return environment
    if not (folder := Path(sys.prefix, "oldest-triton")).exists():
        pytest.skip("the oldest Triton is not installed")
    return environment | {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), environment.get("PYTHONPATH")]))}
