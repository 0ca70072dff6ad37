"""Multi-token prediction heads and Gemma 4's assistant. A wrong head changes no output, so its logits are compared."""

import functools
import json
import random
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import headrace
from headrace import AsyncEngine, InsufficientMemory, InvalidConfig, ModelError
from headrace.engine.speculation.payoff import DraftCount
from headrace.engine.speculation.proposer import StepReport
from tests.checkpoints import BACKENDS, oracle, random_prompts, variant
from tests.engine.test_draft_model import run
from tests.models.adapters import save_adapter
from tests.models.draft_heads import ASSISTED, HEADS, assistant_oracle, head_oracle, save_assistant, save_with_head
from tests.models.families import save_family
from tests.support import bits, step_loop

# Among three tokens, even a random head is often right.
NARROW = {"logit_bias": dict.fromkeys((5, 6, 7), 30), "ignore_eos": True, "logprobs": True, "seed": 1}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a model's folder, and the options with which it always drafts."""

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        if name not in ASSISTED:
            return save_with_head(name, folder), {"speculation": "mtp"}
        target = save_family(ASSISTED[name], folder)
        return target, {"speculation": "mtp", "draft_model": save_assistant(target, folder / "assistant")}

    return save


def drafting(count):
    return mock.patch.object(DraftCount, "choose", return_value=count)


@contextmanager
def watching_drafts(engine):
    """Gives a list of each round of drafts for one request: the tokens known then, the drafts and their logits."""
    loop, rounds = step_loop(engine), {}
    draft = loop.runner.draft

    def watched(spans, draws):
        (token,), (sequence,) = draft(spans, draws), loop.jobs
        drafts, logits = rounds.setdefault(tuple(sequence.tokens), ([], []))
        drafts.append(token)
        logits.append(loop.runner.backend.logits[0].cpu().clone())
        return [token]

    with mock.patch.object(loop.runner, "draft", watched):
        yield rounds


def expected_logits(name, model, options, scratch):
    return assistant_oracle(model, options["draft_model"]) if name in ASSISTED else head_oracle(name, model, scratch)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", [*HEADS, *ASSISTED])
async def test_a_heads_logits_match_an_independent_implementation(saved, name, backend, tmp_path):
    """The prompt is past every window and budget. It is read in chunks, and drafts are both accepted and rejected."""
    (model, options), (length, count) = saved(name), (24, 6) if backend == "triton" else (132, 16)
    async with AsyncEngine(model, **BACKENDS[backend], **options, dtype="float32", max_step_tokens=16) as engine:
        with drafting(3), watching_drafts(engine) as rounds:
            await engine.generate(random_prompts(1, length, length)[0], **NARROW, max_tokens=count, temperature=2)
        stats = engine.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens or backend == "triton"  # whose run is short
    expected, compared = expected_logits(name, model, options, tmp_path), 0
    for tokens, (drafts, logits) in rounds.items():
        # A draft that would complete one of an indexer's groups attends to its tokens, and may then see more of them.
        group = {"qwen4": 4, "qwen4_moe": 4, "glm5_next": 3}.get(name)
        drafts = drafts[: group - (len(tokens) - 1) % group] if group else drafts
        torch.testing.assert_close(
            torch.stack(logits[: len(drafts)]), expected(list(tokens), drafts), atol=1e-3, rtol=0
        )
        compared += len(drafts)
    assert compared > len(rounds) > 0


async def test_within_the_budget_drafts_that_complete_a_group_are_exact_too(saved, tmp_path):
    model = variant(saved("qwen4")[0], tmp_path / "roomy", indexer_budget=64)
    async with AsyncEngine(model, speculation="mtp", device="cpu", dtype="float32") as engine:
        with drafting(4), watching_drafts(engine) as rounds:
            await engine.generate(random_prompts(1, 10, 10)[0], **NARROW, max_tokens=12, temperature=0)
    expected = head_oracle("qwen4", model, tmp_path)
    for tokens, (drafts, logits) in rounds.items():
        torch.testing.assert_close(torch.stack(logits), expected(list(tokens), drafts), atol=1e-3, rtol=0)
    assert len({len(tokens) % 4 for tokens in rounds}) > 1


@pytest.mark.parametrize("name", ["qwen3_5_text", "deepseek_v32"])
async def test_the_head_reads_a_cached_prefix_and_what_was_computed_without_drafts(saved, name, tmp_path):
    (model, options), (prompt,) = saved(name), random_prompts(1, 90, 90)
    async with AsyncEngine(model, **options, device="cpu", dtype="float32") as engine:
        with drafting(0):
            first = await engine.generate(prompt, **NARROW, max_tokens=20)
        with drafting(2), watching_drafts(engine) as rounds:
            second = await engine.generate(prompt + first.token_ids + prompt[:9], **NARROW, max_tokens=5)
    tokens, (drafts, logits) = next(iter(rounds.items()))
    assert second.usage.cached_tokens > 100
    expected = head_oracle(name, model, tmp_path)(list(tokens), drafts)
    torch.testing.assert_close(torch.stack(logits), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("temperature", "preemption"), [(0, "recompute"), (1.5, "swap")])
@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen4_moe", "deepseek_v32", "deepseek_v4", "glm5_next", "gemma4"])
async def test_output_is_the_same_under_preemption(saved, name, temperature, preemption):
    (model, drafts), prompts = saved(name), random_prompts(6, 4, 60)
    work = prompts, NARROW | {"max_tokens": 170, "temperature": temperature}
    options = {"kv_cache_tokens": 384, "max_step_tokens": 48, "preemption": preemption, "dtype": "bfloat16"}
    expected, _ = await run(model, *work, **options)
    with drafting(3):
        results, stats = await run(model, *work, **options | drafts)
    assert results == expected and 20 < stats.accepted_tokens < stats.drafted_tokens
    assert stats.preemptions and bool(stats.swap_outs) == (preemption == "swap")


@pytest.mark.usefixtures("dot_as_on_a_gpu")
@pytest.mark.parametrize("options", [BACKENDS["triton"], {"tensor_parallel": 2}, {"quantization": "int4"}], ids=str)
async def test_output_is_the_same_with_other_options_and_a_step_ahead(saved, options):
    (model, drafts), work = (
        saved("qwen3_5_text"),
        (random_prompts(2, 9, 20), NARROW | {"max_tokens": 12, "temperature": 2}),
    )
    expected, plain = await run(model, *work, **options)
    counts = iter([0, 0, 0])
    with (
        mock.patch("headrace.engine.devices.runner.runs_ahead", return_value=True),
        mock.patch("headrace.engine.devices.planner.runs_ahead", return_value=True),
        mock.patch.object(DraftCount, "choose", lambda *_: next(counts, 3)),
    ):
        results, stats = await run(model, *work, **options | drafts)
    assert results == expected and stats.steps < plain.steps


async def test_output_is_the_same_under_adapters_and_grammars(saved, tmp_path):
    model, drafts = saved("qwen3_5_text")
    options = {"device": "cpu", "adapters": {"tuned": save_adapter(model, tmp_path)}}
    sampling = {"max_tokens": 30, "seed": 0, "logprobs": True}
    requests = [
        headrace.Request(prompt, params=own)
        for prompt in ("The dog", "The fox")
        for own in (NARROW | {"adapter": "tuned"}, {"regex": "[a-d ]{20}"}, NARROW | {"repetition_penalty": 1.3})
    ]
    expected, _ = await run(model, requests, sampling, **options)
    results, stats = await run(model, requests, sampling, **options | drafts)
    assert results == expected and stats.accepted_tokens


@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4"])
async def test_it_drafts_after_sleep_and_an_update(saved, name):
    (model, options), asked = saved(name), NARROW | {"max_tokens": 30, "temperature": 2}
    async with AsyncEngine(model, device="cpu", **options) as engine:
        with drafting(2):
            expected, accepted = await engine.generate("The dog", **asked), engine.stats().accepted_tokens
            await engine.sleep()
            await engine.wake()
            await engine.update_weights(oracle(model).state_dict())
            assert bits([await engine.generate("The dog", **asked)]) == bits([expected])
        assert engine.stats().accepted_tokens == 2 * accepted > 0


async def test_a_head_that_fails_or_gives_nan_harms_no_request(saved, tmp_path, caplog):
    (model, options), work = saved("qwen3_5_text"), (random_prompts(2, 9, 40), NARROW | {"max_tokens": 20})
    expected, _ = await run(model, *work)
    spoiled = variant(model, tmp_path, lambda weights: weights["mtp.fc.weight"].fill_(torch.nan))
    assert (await run(spoiled, *work, **options))[0] == expected and caplog.text.count("NaN or infinite") == 1
    for method in ("draft", "follow"):
        with mock.patch(f"headrace.engine.devices.runner.Runner.{method}", side_effect=RuntimeError("lost")):
            assert (await run(model, *work, **options))[0] == expected
    assert caplog.text.count("The draft head failed") == 2


def test_auto_takes_a_head_only_if_it_is_whole_and_fits(saved, tmp_path):
    model, least = (
        saved("qwen3_5_text")[0],
        {"device": "cpu", "kv_cache_tokens": 512, "max_step_tokens": 1, "max_running": 1},
    )
    plain, auto = (headrace.plan(model, **least, speculation=each) for each in ("ngram", "auto"))
    assert auto.weights_bytes == headrace.plan(model, **least, speculation="mtp").weights_bytes > plain.weights_bytes
    assert "head drafts tokens" in str(auto.notes)
    tight = headrace.plan(model, **least, memory_limit=plain.total_bytes)
    assert tight.weights_bytes == plain.weights_bytes and "head is left out" in str(tight.notes)
    with pytest.raises(InsufficientMemory, match='speculation="auto"'):
        headrace.plan(model, **least, memory_limit=plain.total_bytes, speculation="mtp")
    broken = headrace.plan(variant(model, tmp_path, lambda weights: weights.pop("mtp.fc.weight")), **least)
    assert broken.weights_bytes == plain.weights_bytes and "lack mtp.fc.weight" in str(broken.notes)


def test_what_has_no_such_head_is_refused(saved, tiny, tmp_path):
    (gemma, assisted), qwen = saved("gemma4"), saved("qwen3_5_text")[0]
    with pytest.raises(headrace.InvalidConfig, match="is an assistant"):
        headrace.plan(assisted["draft_model"])
    with pytest.raises(ModelError, match="no multi-token prediction head"):
        headrace.plan(tiny, speculation="mtp")
    with pytest.raises(InvalidConfig, match="own head"):
        headrace.plan(qwen, speculation="mtp", draft_model=tiny)
    with pytest.raises(ModelError, match="assistant for Gemma 4"):
        headrace.plan(tiny, **assisted)
    with pytest.raises(InvalidConfig, match="tensor_parallel"):
        headrace.plan(gemma, **assisted, device="cpu", tensor_parallel=2)
    text = json.loads((assisted["draft_model"] / "config.json").read_text())["text_config"]
    for fields in ({"backbone_hidden_size": 96}, {"text_config": text | {"head_dim": 32}}):
        with pytest.raises(ModelError, match=r"backbone_hidden_size|shape"):
            headrace.plan(gemma, draft_model=variant(assisted["draft_model"], tmp_path, **fields))


@pytest.mark.parametrize("requests", [1, 40])
@pytest.mark.parametrize(("rate", "cost"), [(0, 0.3), (0.3, 0.5), (0.5, 0.2), (0.8, 0.2), (0.8, 1.0), (0.95, 0.05)])
def test_the_number_of_drafts_is_near_the_best_and_never_costs_three_percent(rate, cost, requests):
    """Each draft makes a step longer by `cost`, and is right at this `rate`. Times have 5% of noise."""
    rng, policy, tokens, seconds = random.Random(0), DraftCount(least=0), 0, 0.0
    for _ in range(1500):
        count, new = policy.choose(requests), requests
        for _ in range(requests if count else 0):
            accepted = next((index for index in range(count) if rng.random() >= rate), count)
            policy.judge(count, accepted)
            new += accepted
        took = (1 + cost * count) * rng.gauss(1, 0.05)
        policy.account(StepReport(requests, new, took, count, not count, False), requests if count else 0)
        tokens, seconds = tokens + new, seconds + took
    best = max(sum(rate**index for index in range(count + 1)) / (1 + cost * count) for count in range(5))
    assert tokens / requests / seconds > max(0.98, 0.94 * best)
