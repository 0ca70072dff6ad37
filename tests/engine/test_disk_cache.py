"""The prefix cache on disk. A hit is bit-identical to computing, and whatever goes wrong is only a miss."""

import asyncio
import errno
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest
from safetensors.torch import load_file

from headrace import AsyncEngine, InvalidConfig
from headrace.engine.devices.prefix_files import PrefixFiles
from tests.checkpoints import TRITON, random_prompts, variant
from tests.models.adapters import save_adapter
from tests.models.vision import parts, picture
from tests.support import bits, emptied, until

(PROMPT,) = random_prompts(1, 300, 300)
ASKED = {"max_tokens": 6, "ignore_eos": True, "logprobs": True, "seed": 1}


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


async def answer(model, folder, prompt=PROMPT, asked=(), **options):
    """Starts an engine, asks once and closes it."""
    async with AsyncEngine(model, disk_cache=folder, **{"device": "cpu"} | options) as engine:
        return await engine.generate(prompt, **ASKED | dict(asked))


@pytest.mark.parametrize("name", ["tiny", "windowed", "hybrid"])
@pytest.mark.parametrize("options", [{}, {"kv_dtype": "int8"}], ids=["float", "int8"])
async def test_a_restart_reads_the_prefix_and_gives_the_same_bits(name, options, request, tmp_path):
    model = request.getfixturevalue(name)
    first, second = [await answer(model, tmp_path, **options) for _ in range(2)]
    assert (first.usage.cached_tokens, second.usage.cached_tokens) == (0, 288) and bits([first]) == bits([second])
    assert {path.stat().st_mode & 0o777 for path in entries(tmp_path)} == {0o600}


@pytest.mark.parametrize("name", ["tiny", "windowed", "hybrid"])
async def test_a_shared_start_serves_other_questions_after_restarts(name, request, tmp_path):
    model = request.getfixturevalue(name)
    prompts = [PROMPT[:200] + [token] * 30 for token in (5, 6, 7)]
    results = [await answer(model, tmp_path, prompt) for prompt in prompts]
    assert results[2].usage.cached_tokens == 192 and bits(results[2:]) == bits([await answer(model, None, prompts[2])])


async def test_triton_reads_its_own_prefixes(tiny, tmp_path, dot_as_on_a_gpu):
    await answer(tiny, tmp_path, PROMPT[:40])
    first, second = [await answer(tiny, tmp_path, PROMPT[:40], {"max_tokens": 2}, **TRITON) for _ in range(2)]
    assert (first.usage.cached_tokens, second.usage.cached_tokens) == (0, 32) and bits([first]) == bits([second])


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
async def test_an_image_that_is_stored_is_not_encoded_again_and_another_misses(seeing, name, tmp_path):
    def chat(seed):
        return [{"role": "user", "content": parts(picture(90, 70, seed), "What is in it? " * 9)}]

    first = await answer(seeing(name), tmp_path, chat(0))
    async with AsyncEngine(seeing(name), disk_cache=tmp_path, device="cpu") as engine:
        assert bits([await engine.generate(chat(0), **ASKED)]) == bits([first])
        assert engine.stats().encoded_image_tokens == 0
        other = await engine.generate(chat(1), **ASKED)
    assert bits([other]) == bits([await answer(seeing(name), None, chat(1))]) != bits([first])


@pytest.mark.parametrize("name", ["tiny", "windowed", "hybrid"])
async def test_evicted_prefixes_come_back_under_load(name, request, tmp_path):
    model, prompts = request.getfixturevalue(name), random_prompts(12, 100, 300)
    async with AsyncEngine(model, device="cpu", disk_cache=tmp_path, kv_cache_tokens=512) as engine:
        first, second = [await engine.generate_many(prompts, **ASKED) for _ in range(2)]
    assert bits(first) == bits(second)
    assert sum(each.usage.cached_tokens for each in second) > 0.8 * sum(map(len, prompts))


async def test_other_weights_adapters_tenants_and_numerics_never_hit(tiny, tmp_path):
    def one_weight(weights):
        weights["model.layers.0.self_attn.k_proj.weight"][-1, -1] += 1

    folder, adapters = tmp_path / "cache", [{"a": save_adapter(tiny, tmp_path / f"{n}", seed=n)} for n in range(2)]
    cases = [
        {}, {"asked": {"tenant": "a"}}, {"asked": {"cache_salt": "a"}}, {"dtype": "float16"}, {"quantization": "int8"},
        {"backend": "reference"}, *({"adapters": each, "asked": {"adapter": "a"}} for each in adapters),
        {"model": variant(tiny, tmp_path / "weight", one_weight)},
        {"model": variant(tiny, tmp_path / "eps", rms_norm_eps=1e-2)},
    ]  # fmt: skip
    for expected in (0, 288):
        found = [await answer(folder=folder, **{"model": tiny} | case) for case in cases]
        assert [each.usage.cached_tokens for each in found] == [expected] * len(cases)
    moved = variant(tiny, tmp_path / "moved")
    assert (await answer(moved, folder, threads=1, max_running=3)).usage.cached_tokens == 288


async def test_an_update_changes_what_hits_and_sleep_does_not(tiny, tmp_path):
    name = "model.layers.0.input_layernorm.weight"
    async with AsyncEngine(tiny, device="cpu", disk_cache=tmp_path) as engine:
        before = await engine.generate(PROMPT, **ASKED)
        await engine.update_weights({name: 2 * load_file(tiny / "model.safetensors")[name]})
        after = await engine.generate(PROMPT, **ASKED)
        await engine.sleep()
        await engine.wake()
        woken = await engine.generate(PROMPT, **ASKED)
    restarted = await answer(tiny, tmp_path)
    assert [each.usage.cached_tokens for each in (after, woken, restarted)] == [0, 288, 288]
    assert bits([woken, restarted]) == bits([after, before]) != bits([before, after])


DAMAGE = {
    "a flipped bit": lambda data, other: data[:99] + bytes([data[99] ^ 1]) + data[100:],
    "cut short": lambda data, other: data[:-1],
    "longer": lambda data, other: data + b"\0",
    "empty": lambda data, other: b"",
    "another entry": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_entry_is_a_miss_and_is_written_again(hybrid, tmp_path, damage):
    expected = await answer(hybrid, tmp_path)
    contents = {path: path.read_bytes() for path in entries(tmp_path)}
    for path in random.Random(0).sample(list(contents), len(contents) // 2):
        other = next(data for each, data in contents.items() if each != path and len(data) == len(contents[path]))
        path.write_bytes(DAMAGE[damage](contents[path], other))
    results = [await answer(hybrid, tmp_path) for _ in range(2)]
    assert bits(results) == bits([expected] * 2)
    assert results[0].usage.cached_tokens < results[1].usage.cached_tokens == 288


async def test_a_full_disk_costs_only_speed(tiny, tmp_path, monkeypatch, caplog):
    real_open = os.open

    def on_a_full_disk(path, *arguments):
        os.close(real_open(path, *arguments))
        return real_open("/dev/full", os.O_WRONLY)

    with monkeypatch.context() as patch:
        patch.setattr(
            os, "open", lambda path, *more: (on_a_full_disk if ".part" in str(path) else real_open)(path, *more)
        )
        result = await answer(tiny, tmp_path)
    assert bits([result]) == bits([await answer(tiny, None)]) and not entries(tmp_path)
    assert caplog.text.count(os.strerror(errno.ENOSPC)) == 1


WRITER = """
import json, sys, headrace
with headrace.Engine(sys.argv[1], device="cpu", disk_cache=sys.argv[2]) as engine:
    for turn in range(int(sys.argv[4])):
        engine.generate_many(json.loads(sys.argv[3]), max_tokens=1, tenant=str(turn))
"""


def writer(model, folder, prompts, turns):
    return subprocess.Popen([sys.executable, "-c", WRITER, model, folder, json.dumps(prompts), str(turns)])


async def test_two_processes_share_a_folder_and_one_is_killed_while_it_writes(tiny, tmp_path):
    prompts = random_prompts(20, 300, 400)
    with writer(tiny, tmp_path, prompts, 10**6) as killed, writer(tiny, tmp_path, prompts[:10], 2) as other:
        try:
            assert other.wait(200) == 0
            await until(lambda: len(os.listdir(tmp_path / "headrace-prefixes")) > 1500)
        finally:
            killed.send_signal(signal.SIGKILL)
    for folder in (tmp_path, None):
        async with AsyncEngine(tiny, device="cpu", disk_cache=folder) as engine:
            results = [await engine.generate_many(prompts, tenant=str(turn), **ASKED) for turn in range(6)]
        if folder:
            stored = list(map(bits, results))
            assert all(each.usage.cached_tokens >= 288 for each in results[1])
    assert stored == list(map(bits, results))


async def test_the_limit_holds_and_drops_the_ends_of_the_prefixes_used_longest_ago(tiny, tmp_path):
    first, second, third = random_prompts(3, 300, 300)
    await answer(tiny, tmp_path, first)
    limit = int(2.7 * sum(path.stat().st_size for path in entries(tmp_path)))
    (tmp_path / "notes.txt").write_text("")
    for prompt in (second, first, third):
        await answer(tiny, tmp_path, prompt, disk_cache_limit=limit)
        assert sum(path.stat().st_size for path in entries(tmp_path)) <= limit
    cached = [(await answer(tiny, tmp_path, prompt)).usage.cached_tokens for prompt in (first, third, second)]
    assert cached[:2] == [288, 288] and 0 < cached[2] < 288 and (tmp_path / "notes.txt").exists()


async def test_a_prompt_larger_than_the_limit_keeps_its_start(tiny, tmp_path):
    (prompt,) = random_prompts(1, 330, 330)
    await answer(tiny, tmp_path / "whole", prompt)
    limit = 12 * max(path.stat().st_size for path in entries(tmp_path / "whole"))
    results = [await answer(tiny, tmp_path / "part", prompt, disk_cache_limit=limit) for _ in range(4)]
    assert [result.usage.cached_tokens for result in results] == [0, 176, 176, 176]


@pytest.mark.parametrize("option", ["disk_cache", "swap_dir"])
def test_an_empty_name_is_not_the_working_directory(tiny, option):
    with pytest.raises(InvalidConfig, match="name a folder"):
        AsyncEngine(tiny, **{option: ""})


async def test_a_request_that_waits_for_a_read_holds_up_no_other_and_may_be_cancelled(tiny, tmp_path, monkeypatch):
    expected, read, reading, go = await answer(tiny, tmp_path), PrefixFiles.read, threading.Event(), threading.Event()
    monkeypatch.setattr(PrefixFiles, "read", lambda *given: (reading.set(), go.wait(60), read(*given))[2])
    async with AsyncEngine(tiny, device="cpu", disk_cache=tmp_path) as engine:
        stream = await engine.submit(PROMPT, **ASKED)
        await until(reading.is_set)
        assert (await engine.generate(PROMPT[::-1], **ASKED)).token_ids and not stream.completion
        await stream.aclose()
        go.set()
        await emptied(engine)
        assert bits([await engine.generate(PROMPT, **ASKED)]) == bits([expected])


async def test_a_slow_disk_still_has_everything_at_close(tiny, tmp_path, monkeypatch):
    write = PrefixFiles.write
    monkeypatch.setattr("headrace.engine.runtime.disk_cache.DISK_CACHE_BUFFER", 2)
    monkeypatch.setattr("headrace.engine.runtime.disk_cache._BATCH_BYTES", 1)
    monkeypatch.setattr(PrefixFiles, "write", lambda *given: (time.sleep(0.05), write(*given)))
    assert [(await answer(tiny, tmp_path)).usage.cached_tokens for _ in range(2)] == [0, 288]


@pytest.mark.parametrize("on_disk", [False, True])
async def test_clear_cache_forgets_everything_while_requests_go_on(hybrid, tmp_path, on_disk):
    async with AsyncEngine(hybrid, device="cpu", disk_cache=tmp_path if on_disk else None) as engine:
        expected = await engine.generate(PROMPT, **ASKED | {"max_tokens": 200})
        await engine.clear_cache()
        assert not entries(tmp_path)
        running = asyncio.ensure_future(engine.generate(PROMPT, **ASKED | {"max_tokens": 200}))
        while not running.done():
            await engine.clear_cache()
        assert bits([await running]) == bits([expected]) and running.result().usage.cached_tokens == 0


async def test_what_cannot_have_a_disk_cache_is_refused(tiny, tmp_path):
    for options, cause in (({"prefix_cache": False}, "prefix_cache"), ({"tensor_parallel": 2}, "tensor_parallel")):
        with pytest.raises(InvalidConfig, match=cause):
            AsyncEngine(tiny, disk_cache=tmp_path, **options)
    with pytest.raises(InvalidConfig, match="can't be used as a folder"):
        await answer(tiny, tiny / "config.json")
