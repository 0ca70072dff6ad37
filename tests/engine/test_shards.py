import asyncio
import subprocess
import sys

import psutil
import pytest

from headrace import AsyncEngine, EngineClosed
from tests.checkpoints import random_prompts, save_random
from tests.models.quantized import save_quantized
from tests.support import LONG, bits, until

OPTIONS = {"max_tokens": 50, "ignore_eos": True, "temperature": 0, "logprobs": True}
PROMPTS = random_prompts(6, 10, 40)


def workers():
    return [child for child in psutil.Process().children() if "shards" in " ".join(child.cmdline())]


async def assert_matches_one_device(model, results, **options):
    async with AsyncEngine(model, device="cpu", **options) as single:
        for ours, expected in zip(results, await single.generate_many(PROMPTS, **OPTIONS)):
            assert ours.token_ids == expected.token_ids
            assert ours.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


async def test_four_ranks_share_two_cache_heads_and_keep_their_bits_under_load(tiny):
    async with AsyncEngine(tiny, device="cpu", tensor_parallel=4, kv_cache_tokens=192, preemption="swap") as engine:
        alone = [await engine.generate(prompt, **OPTIONS, cache_salt="alone") for prompt in PROMPTS]
        assert bits(await engine.generate_many(PROMPTS, **OPTIONS)) == bits(alone)
        assert engine.stats().swap_outs > 0 and len(workers()) == 3
        connections = [each for process in workers() for each in process.net_connections()]
        assert {each.laddr.ip for each in connections} == {"127.0.0.1"}
    assert workers() == []
    await assert_matches_one_device(tiny, alone)


@pytest.mark.parametrize("kind", ["experts", "act-order", "uneven heads with biases"])
async def test_two_ranks_match_one_device(tiny, tmp_path, kind):
    if kind == "experts":
        model = save_random("mixtral", tmp_path, num_local_experts=4)
    elif kind == "act-order":
        model, _ = save_quantized(tiny, tmp_path, "gptq", 4, 32, act_order=True)
    else:
        model = save_random(
            "llama",
            tmp_path,
            hidden_size=96,
            num_attention_heads=6,
            num_key_value_heads=3,
            attention_bias=True,
            mlp_bias=True,
        )
    async with AsyncEngine(model, device="cpu", tensor_parallel=2, dtype="float32") as engine:
        results = await engine.generate_many(PROMPTS, **OPTIONS)
    await assert_matches_one_device(model, results, dtype="float32")


async def test_a_killed_worker_is_an_error_for_every_caller(tiny):
    async with AsyncEngine(tiny, device="cpu", tensor_parallel=2, max_running=2) as engine:
        calls = asyncio.gather(*(engine.generate(prompt, **LONG) for prompt in PROMPTS), return_exceptions=True)
        await until(lambda: engine.stats().generated_tokens > 4)
        workers()[0].kill()
        errors = await asyncio.wait_for(calls, 20)
        assert all(isinstance(error, EngineClosed) and "rank 1" in str(error) for error in errors)
        assert engine.state == "failed"


async def test_workers_need_no_main_guard_and_die_with_their_parent(tiny, tmp_path):
    script = tmp_path / "app.py"
    script.write_text(
        f"import headrace\ne = headrace.Engine({str(tiny)!r}, device='cpu', tensor_parallel=2)\n"
        "e.start()\ninput('up\\n')"
    )
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as app:
        assert app.stdout.readline() == b"up\n"
        (worker,) = psutil.Process(app.pid).children()
        app.kill()

    def gone():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await until(gone)
