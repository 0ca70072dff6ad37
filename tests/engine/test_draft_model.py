"""A draft model saves steps, and changes no bit."""

import shutil
from unittest import mock

import pytest

import headrace
from headrace import AsyncEngine, InsufficientMemory, InvalidConfig, ModelError
from headrace.engine.speculation.drafter import Drafter
from headrace.engine.speculation.model import ModelProposer
from tests.checkpoints import BACKENDS, random_prompts, save_random, variant
from tests.support import bits, start_together, step_loop

SAMPLING = {"max_tokens": 60, "ignore_eos": True, "logprobs": True, "seed": 1}
PROMPTS = random_prompts(5, 10, 150)


def roughened(model, folder):
    """Right often enough that some drafts are taken whole, some in part, and some not at all."""
    return variant(model, folder, lambda weights: weights["model.layers.1.mlp.down_proj.weight"].mul_(0.6))


async def run(model, prompts=PROMPTS, sampling=SAMPLING, **options):
    async with AsyncEngine(model, **{"device": "cpu", "speculation": "off"} | options) as engine:
        start_together(engine, len(prompts))
        return bits(await engine.generate_many(prompts, **sampling)), engine.stats()


@pytest.mark.parametrize(("temperature", "preemption"), [(0, "recompute"), (0.3, "swap")])
@pytest.mark.parametrize("kind", ["tiny", "hybrid", "windowed"])
async def test_output_is_the_same_under_preemption(request, tmp_path, kind, temperature, preemption):
    # Short prompts are all admitted together, and then outgrow the KV cache in the middle of drafting.
    prompts, tokens = (random_prompts(6, 4, 12), 128) if kind == "tiny" else (PROMPTS, 320)
    model, work = request.getfixturevalue(kind), (prompts, SAMPLING | {"temperature": temperature})
    options = {"kv_cache_tokens": tokens, "max_step_tokens": 48, "preemption": preemption}
    expected, _ = await run(model, *work, **options)
    options |= {"draft_model": roughened(model, tmp_path), "speculation": "ngram"}
    results, stats = await run(model, *work, **options)
    assert results == expected and 20 < stats.accepted_tokens < stats.drafted_tokens
    assert stats.preemptions and bool(stats.swap_outs) == (preemption == "swap")


@pytest.mark.usefixtures("dot_as_on_a_gpu")
@pytest.mark.parametrize("options", [BACKENDS["triton"], {"tensor_parallel": 2}, {"quantization": "int4"}], ids=str)
async def test_a_model_that_drafts_for_itself_saves_steps(tiny, options):
    work = [PROMPTS[0][:12]], SAMPLING | {"max_tokens": 8, "temperature": 0}
    expected, plain = await run(tiny, *work, **options)
    with mock.patch("headrace.engine.devices.runner.runs_ahead", return_value=True):
        results, stats = await run(tiny, *work, draft_model=tiny, speculation="ngram", **options)
    assert results == expected and stats.steps <= plain.steps - 3


async def test_it_reads_each_token_about_once_and_sleeps_with_the_engine(tiny):
    async with AsyncEngine(tiny, device="cpu", draft_model=tiny, speculation="ngram") as engine:
        runner, (prompt,) = step_loop(engine).drafter.proposers[-1].model.runner, random_prompts(1, 700, 700)
        with mock.patch.object(runner, "launch", wraps=runner.launch) as launch:
            expected = await engine.generate(prompt, **SAMPLING, temperature=0)
        assert 700 < sum(len(span.tokens) for call in launch.call_args_list for span in call.args[0].spans) < 800
        accepted = engine.stats().accepted_tokens
        await engine.sleep()
        assert runner.blocks_held == 0
        await engine.wake()
        assert bits([await engine.generate(prompt, **SAMPLING, temperature=0)]) == bits([expected])
        assert engine.stats().accepted_tokens == 2 * accepted > 0


async def test_one_that_fails_or_knows_other_tokens_harms_no_request(tiny, tmp_path, caplog):
    expected, _ = await run(tiny)
    for size in (320, 640):
        draft = save_random("llama", tmp_path / str(size), vocab_size=size, max_position_embeddings=100)
        assert (await run(tiny, draft_model=draft, speculation="ngram"))[0] == expected
    with mock.patch("headrace.engine.devices.draft_model.DraftModel._step", side_effect=RuntimeError("lost")):
        assert (await run(tiny, draft_model=tiny, speculation="ngram"))[0] == expected
    assert caplog.text.count("The draft model failed") == 1


def test_a_kind_of_draft_that_always_loses_costs_under_three_percent():
    model = mock.Mock(has_failed=False, **{"guess.return_value": {}})
    drafter = Drafter([ModelProposer(is_cautious=True, model=model)])
    job = mock.Mock(sequence=mock.Mock(tokens=[1, 2], prompt_length=1, limit=10**6))
    step = mock.Mock(tokens=1, batch=[mock.Mock(sequence=job.sequence, span=mock.Mock(start=5), drafts=[])])
    for _ in range(2000):
        guesses = drafter.begin([job.sequence], {job.sequence: job}, is_idle=True)
        drafter.account(step, 1, seconds=2 if guesses else 1)  # a guess costs a step
    assert 10 < model.guess.call_count < 60


def test_it_is_in_the_plan(tiny):
    plain = headrace.plan(tiny, device="cpu", kv_cache_tokens=512)
    drafted = headrace.plan(tiny, device="cpu", kv_cache_tokens=512, draft_model=tiny)
    assert drafted.total_bytes - plain.total_bytes == drafted.draft_bytes > plain.weights_bytes
    least = {"device": "cpu", "kv_cache_tokens": 512, "max_step_tokens": 1, "max_running": 1}
    with pytest.raises(InsufficientMemory, match="no draft_model"):
        headrace.plan(tiny, memory_limit=headrace.plan(tiny, **least).total_bytes, draft_model=tiny, **least)


async def test_what_cannot_draft_or_be_drafted_for_is_refused(tiny, tmp_path):
    other = shutil.copytree(tiny, tmp_path / "other")
    (other / "tokenizer.json").write_text((tiny / "tokenizer.json").read_text().replace("<think>", "<ponder>"))
    with pytest.raises(ModelError, match=r"tokenizer.*<ponder>"):
        await AsyncEngine(tiny, draft_model=other).start()
    mamba = save_random("mamba", tmp_path / "mamba")
    with pytest.raises(ModelError, match="our own kernels"):
        await AsyncEngine(tiny, draft_model=mamba).start()
    with pytest.raises(InvalidConfig, match="can't check drafts"):
        await AsyncEngine(mamba, draft_model=tiny).start()
