"""Load never changes an answer, and work beyond capacity finishes."""

import asyncio

import pytest

from headrace import AsyncEngine, ContextTooLong, Request, SamplingParams
from tests.checkpoints import SMOL, TRITON, random_prompts
from tests.support import bits, emptied, slowed, start_together, step_loop, until

STYLES = [
    {"temperature": 0},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "prompt_logprobs": True},
    {"temperature": 1.2, "min_p": 0.05, "repetition_penalty": 1.3, "frequency_penalty": 0.2},
]


def requests(count, max_tokens, stem_length=21):
    stem = random_prompts(1, stem_length, stem_length, seed=1)[0]
    common = {"max_tokens": max_tokens, "ignore_eos": True, "logprobs": True}
    return [
        Request(prompt if index % 3 else stem + prompt, SamplingParams(seed=index, **common, **STYLES[index % 4]))
        for index, prompt in enumerate(random_prompts(count, 3, 30))
    ]


async def answers(model, batch, runs_ahead=False, **options):
    async with AsyncEngine(model, **options) as engine:
        step_loop(engine).runner.runs_ahead |= runs_ahead
        start_together(engine, len(batch))
        results = await asyncio.gather(*map(engine.generate, batch))
        return bits(results), engine.stats()


@pytest.mark.parametrize(
    ("model", "numerics"),
    [
        ("tiny", {}),
        ("tiny", {"dtype": "bfloat16"}),
        ("tiny", {"quantization": "int4", "kv_dtype": "int8"}),
        pytest.param(SMOL, {}, marks=pytest.mark.hub),
    ],
)
async def test_bits_are_the_same_under_any_load(tiny, tmp_path, model, numerics):
    model, batch = (tiny, requests(8, 70)) if model == "tiny" else (model, requests(6, 50))
    options = {"backend": "native", **numerics}
    alone, _ = await answers(model, batch, **options, max_running=1, prefix_cache=False, speculation="off")

    together, stats = await answers(model, batch, **options, threads=1)
    assert together == alone and stats.cached_tokens > 0
    chunked, stats = await answers(model, batch, **options, max_step_tokens=7, threads=3, speculation="ngram")
    assert chunked == alone and stats.drafted_tokens > 0
    swapped, stats = await answers(model, batch, **options, kv_cache_tokens=256, preemption="swap", swap_dir=tmp_path)
    assert swapped == alone and stats.swap_outs > 0 and stats.recomputed_tokens == 0
    recomputed, stats = await answers(model, batch, **options, kv_cache_tokens=256, preemption="recompute")
    assert recomputed == alone and stats.preemptions > 0 and stats.recomputed_tokens > 0 and stats.swap_outs == 0


@pytest.mark.parametrize("numerics", [{}, {"dtype": "bfloat16"}, {"quantization": "int4", "kv_dtype": "int8"}])
@pytest.mark.parametrize("kind", ["hybrid", "windowed"])
async def test_states_and_windows_keep_their_bits_under_any_load(request, kind, numerics):
    model = request.getfixturevalue(kind)
    batch = requests(10, 200, stem_length=170)
    two_words = {"logit_bias": {5: 20, 6: 19}, "max_tokens": 200, "logprobs": True}  # so that some drafts are right
    batch += [Request([7, 8], SamplingParams(seed=seed, **two_words)) for seed in range(2)]
    options = {"backend": "native", **numerics}
    alone, _ = await answers(model, batch, **options, max_running=1, prefix_cache=False, speculation="off")

    together, stats = await answers(model, batch, **options, threads=1)
    assert together == alone and stats.cached_tokens >= 160
    chunked, stats = await answers(model, batch, **options, max_step_tokens=23, threads=3, speculation="ngram")
    assert chunked == alone and stats.drafted_tokens > stats.accepted_tokens > 0
    tight = {"max_context": 416, "kv_cache_tokens": 3 * 416 if kind == "hybrid" else 416, "max_step_tokens": 64}
    for runs_ahead in (False, True):
        swapped, stats = await answers(model, batch, runs_ahead, **options, **tight, preemption="swap")
        assert swapped == alone and stats.swap_outs > 0
        recomputed, stats = await answers(model, batch, runs_ahead, **options, **tight, preemption="recompute")
        assert recomputed == alone and stats.recomputed_tokens > 0 and stats.swap_outs == 0


@pytest.mark.parametrize(("kind", "preemption"), [("tiny", "swap"), ("tiny", "recompute"), ("hybrid", "swap")])
async def test_triton_keeps_its_bits_while_running_a_step_ahead(request, kind, preemption, dot_as_on_a_gpu):
    model = request.getfixturevalue(kind)
    batch = requests(3, 6)
    together, _ = await answers(model, batch, **TRITON, speculation="ngram")
    async with AsyncEngine(
        model, **TRITON, max_running=2, max_step_tokens=24, preemption=preemption, speculation="off"
    ) as engine:
        step_loop(engine).runner.runs_ahead = True
        with slowed(engine, 0.02):
            early = [asyncio.create_task(engine.generate(request)) for request in batch[:2]]
            await until(lambda: engine.stats().generated_tokens > 2)
            assert bits(await asyncio.gather(*early, engine.generate(batch[2], priority=-1))) == together
        assert (engine.stats().preemptions, engine.stats().swap_outs) == (1, preemption == "swap")


@pytest.mark.parametrize("speculation", ["off", "ngram"])
async def test_running_a_step_ahead_changes_nothing(tiny, speculation):
    batch = requests(24, 60) + [
        Request("The", SamplingParams(seed=i, regex="[a-z ]{9,40}", stop="e")) for i in range(6)
    ]
    expected, _ = await answers(tiny, batch, backend="native")
    async with AsyncEngine(
        tiny, backend="native", kv_cache_tokens=320, max_step_tokens=20, speculation=speculation
    ) as engine:
        step_loop(engine).runner.runs_ahead = True
        start_together(engine, len(batch))
        assert bits(await asyncio.gather(*map(engine.generate, batch))) == expected
        assert engine.stats().preemptions > 0
        await emptied(engine)


async def test_200_requests_pass_through_a_512_token_cache(tiny):
    async with AsyncEngine(tiny, kv_cache_tokens=512) as engine:
        results = await asyncio.gather(*map(engine.generate, requests(200, 60)))
        stats = engine.stats()
    assert {len(result.token_ids) for result in results} == {60}
    assert (stats.finished, stats.running, stats.waiting, stats.swapped, stats.kv_tokens_used) == (200, 0, 0, 0, 0)
    assert stats.preemptions == sum(result.preemptions for result in results) > 0


@pytest.mark.parametrize("swap_space", [0, "96KiB", "1GiB"])
async def test_long_requests_finish_with_swap_off_tiny_or_ample(tiny, swap_space):
    async with AsyncEngine(tiny, kv_cache_tokens=512, swap_space=swap_space, preemption="swap") as engine:
        start_together(engine, 16)
        results = await engine.generate_many(random_prompts(16, 20, 100), ignore_eos=True)
        assert {len(each.prompt_token_ids + each.token_ids) for each in results} == {512}
        assert {each.stop_reason for each in results} == {"max_context"}
        stats = engine.stats()
        assert (stats.swap_outs > 0, stats.swap_outs < stats.preemptions) == (swap_space != 0, swap_space != "1GiB")


async def test_a_prompt_larger_than_the_cache_is_refused_alone(tiny):
    async with AsyncEngine(tiny, kv_cache_tokens=64) as engine:
        results = await engine.generate_many([[5] * 10, [5] * 64, [5] * 63], max_tokens=4, ignore_eos=True)
    assert [len(result.token_ids) for result in results] == [4, 0, 1]
    assert isinstance(results[1].error, ContextTooLong) and "64 tokens" in str(results[1].error)


async def test_a_stop_inside_accepted_drafts_ends_the_output(tiny):
    async with AsyncEngine(tiny, speculation="ngram") as engine:
        (letter,) = await engine.tokenize("x")
        forced = {"logit_bias": {letter: 100}, "max_tokens": 50}
        result = await engine.generate([letter] * 9, stop="x" * 10, **forced)
        assert (result.token_ids, result.text) == ([letter] * 10, "")
        assert engine.stats().drafted_tokens > engine.stats().accepted_tokens > 0
