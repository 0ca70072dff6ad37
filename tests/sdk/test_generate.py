import asyncio
import math

import numpy as np
import pytest
import torch

from headrace import AsyncEngine, ContextTooLong, InvalidRequest, Request, SamplingParams
from tests import checkpoints
from tests.checkpoints import TEXT, error_against, random_prompts
from tests.support import LONG, emptied, paused, slowed, step_loop, until

FIXED = {"max_tokens": 30, "ignore_eos": True}
DEEP: list = []
DEEP.append({"role": "user", "content": DEEP})


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("x", {"logit_bias": {333: 1}}, "333, outside the vocabulary"),
        ("x", {"logit_bias": {-1: 1}}, "outside the vocabulary"),
        ("x", {"logit_bias": {1: math.nan}}, "logit_bias"),
        ("x", {"stop_token_ids": [10**30]}, "stop_token_ids"),
        ("x", {"temperature": math.nan}, "temperature"),
        ("x", {"top_p": 0}, "top_p"),
        ("x", {"max_token": 5}, "did you mean max_tokens"),
        ("x", {"stop": ""}, "stop"),
        ("x", {"stop": ["y"] * 257}, "256"),
        ("x", {"min_tokens": 9, "max_tokens": 3}, "exceeds"),
        ("x", {"regex": "a", "choices": ["a"]}, "only one"),
        ("x", {"tools": [len]}, "tool"),
        ("", {}, "empty"),
        ([], {}, "empty"),
        (None, {}, "NoneType"),
        (b"x", {}, "bytes"),
        ("\ud800", {}, "surrogate"),
        (["a", "b"], {}, "generate_many"),
        ([5, 333], {}, "333"),
        ([5, 1.5], {}, "whole token ids"),
        ([True], {}, "whole token ids"),
        ({"role": "user", "content": "x"}, {}, "in a list"),
        ([{"content": "x"}], {}, "role"),
        ([{"role": "usr", "content": "x"}], {}, "usr"),
        ([{"role": "user"}], {}, "no content"),
        ([{"role": "user", "content": [{"type": "image", "image": b""}]}], {}, "no vision encoder"),
        ([{"role": "user", "content": 7}], {}, "must be text"),
        (DEEP, {}, "nested"),
    ],
)
async def test_bad_input_is_a_typed_error_for_that_request_alone(engine, prompt, options, message):
    bad, good = await asyncio.gather(
        engine.generate(prompt, **options), engine.generate("x", **FIXED), return_exceptions=True
    )
    assert isinstance(bad, InvalidRequest) and message in str(bad)
    assert len(good.token_ids) == 30


@pytest.mark.parametrize("size", [10**6, 10**8])
async def test_a_huge_prompt_is_refused_without_being_tokenized_whole(engine, monkeypatch, size):
    tokenizer, seen = (await engine.session.model_info()).tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text: seen.append(len(text)) or encode(text))
    for prompt in ("ab " * (size // 3), [{"role": "user", "content": "ab " * (size // 3)}]):
        with pytest.raises(ContextTooLong, match="characters"):
            await engine.generate(prompt)
    assert sum(seen) < 200_000


async def test_keywords_override_params_and_the_seed_used_repeats_the_answer(engine):
    request = Request(
        np.array([5, 6]), SamplingParams(max_tokens=3, ignore_eos=True), id="a", metadata=(kept := object())
    )
    first = await engine.generate(request, SamplingParams(max_tokens=9, top_k=50), max_tokens=20)
    assert (first.id, first.metadata, first.usage.completion_tokens, first.stop_reason) == ("a", kept, 20, "max_tokens")
    assert 0 <= first.timings.queued <= first.timings.first_token <= first.timings.total
    assert (await engine.generate([5, 6], first.params)).token_ids == first.token_ids
    assert (await engine.generate(request, max_tokens=20)).token_ids != first.token_ids


async def test_penalties_match_a_brute_force_model(engine, tiny):
    prompt, options = [5, 6, 7], {"repetition_penalty": 1.2, "presence_penalty": -0.5, "frequency_penalty": 0.3}
    result = await engine.generate(prompt, temperature=0, **options, **FIXED)
    with torch.no_grad():
        table = checkpoints.oracle(tiny)(torch.tensor([prompt + result.token_ids])).logits[0, 2:]
    for step, token in enumerate(result.token_ids):
        logits, output = table[step], result.token_ids[:step]
        for seen in {*prompt, *output}:
            logits[seen] = logits[seen] / 1.2 if logits[seen] > 0 else logits[seen] * 1.2
            logits[seen] -= -0.5 * (seen in output) + 0.3 * output.count(seen)
        assert token == logits.argmax()


async def test_seeds_draw_from_the_models_distribution(engine, tiny):
    results = await engine.sample([5, 6], 4000, max_tokens=1, seed=0)
    counts = torch.bincount(torch.tensor([result.token_ids[0] for result in results]), minlength=333)
    expected = 4000 * checkpoints.logprobs(tiny, [5, 6])[-1].exp()
    common = expected > 5
    assert ((counts - expected) ** 2 / expected)[common].mean() < 1.4  # chi-squared for each degree of freedom


async def test_min_tokens_holds_off_the_end(engine):
    result = await engine.generate("x", logit_bias={2: 100}, min_tokens=5)
    assert (len(result.token_ids), result.token_ids[-1], result.finish_reason) == (6, 2, "stop")


async def test_a_prompt_is_scored_the_same_cached_or_not(engine, tiny):
    (prompt,) = random_prompts(1, 700, 700)
    first, second = [await engine.generate(prompt, max_tokens=0, prompt_logprobs=True) for _ in range(2)]
    assert first.prompt_logprobs == second.prompt_logprobs and len(first.prompt_logprobs) == 700
    assert (first.prompt_logprobs[0], first.token_ids, first.finish_reason) == (None, [], "length")
    assert error_against(tiny, first) < 1e-3


async def test_top_logprobs_are_the_models_own(engine, tiny):
    result = await engine.generate([5, 6], max_tokens=1, top_logprobs=4, temperature=0.3, logit_bias={7: 9})
    top = checkpoints.logprobs(tiny, [5, 6])[-1].topk(4)
    assert result.top_logprobs == [pytest.approx(dict(zip(top.indices.tolist(), top.values.tolist())), abs=1e-4)]


async def test_scores_match_transformers_and_share_the_prompt(engine, tiny):
    prompt = await engine.tokenize(TEXT)
    greedy = (await engine.generate(prompt, temperature=0, max_tokens=3, cache_salt="apart")).token_ids
    before = engine.stats().computed_tokens
    endings = [await engine.tokenize(" the dog"), greedy, [9]]
    for score, ending in zip(await engine.score(TEXT, [" the dog", greedy, [9]]), endings):
        expected = (
            checkpoints.picked(checkpoints.logprobs(tiny, prompt + ending), prompt + ending)[-len(ending) :]
            .sum()
            .item()
        )
        assert (score.logprob, score.tokens, score.is_greedy) == (
            pytest.approx(expected, abs=1e-3),
            len(ending),
            ending is greedy,
        )
    assert engine.stats().computed_tokens - before == len(prompt) + 2 + sum(len(each) - 1 for each in endings)
    with pytest.raises(InvalidRequest, match="empty"):
        await engine.score(TEXT, ["a", ""])


async def test_samples_differ_and_share_the_prompt(engine):
    results = await engine.sample(TEXT, 5, seed=3, **FIXED)
    assert len({tuple(result.token_ids) for result in results}) == 5
    assert [result.usage.cached_tokens for result in results] == [0] + [results[0].usage.prompt_tokens - 1] * 4
    assert [each.token_ids for each in await engine.generate_many([TEXT] * 5, seed=3, **FIXED)] == [
        each.token_ids for each in results
    ]


async def test_truncation_drops_the_start_of_text_or_the_oldest_turns(tiny):
    system = [{"role": "system", "content": "the north"}]
    turns = [{"role": role, "content": f"the dog {n}"} for n in range(9) for role in ("user", "assistant")][:-1]
    async with AsyncEngine(tiny, max_context=100) as engine:
        text = await engine.generate(TEXT * 9, truncate=True, **FIXED)
        whole = await engine.tokenize(TEXT * 9)
        assert (text.prompt_token_ids, text.usage.truncated_tokens, len(text.token_ids)) == (
            whole[-70:],
            len(whole) - 70,
            30,
        )
        chat = await engine.generate(system + turns, truncate=True, max_tokens=5)
        kept = [await engine.tokenize(system + turns[:1] + turns[start:]) for start in range(2, len(turns), 2)]
        assert chat.prompt_token_ids in [ids for ids in kept if len(ids) <= 95]
        with pytest.raises(ContextTooLong):
            await engine.generate([{"role": "user", "content": TEXT * 9}], truncate=True)


async def test_streamed_tokens_join_to_the_completion_around_stop_strings(engine):
    whole = await engine.generate(TEXT, seed=2, max_tokens=80, ignore_eos=True)
    assert whole.text == await engine.detokenize(whole.token_ids, skip_special_tokens=True)
    for stop in (whole.text[40:47], whole.text[-2:] + "never"):
        stream = engine.stream(TEXT, whole.params, stop=stop, logprobs=True)
        tokens = [token async for token in stream]
        assert "".join(token.text for token in tokens) == stream.completion.text == whole.text.split(stop)[0]
        assert [(token.id, token.logprob) for token in tokens] == list(
            zip(stream.completion.token_ids, stream.completion.logprobs)
        )
        assert [token.finish_reason for token in tokens] == [None] * (len(tokens) - 1) + [
            "stop" if stop in whole.text else "length"
        ]


@pytest.mark.parametrize("way", ["break", "raise", "cancel", "drop", "aclose", "with"])
async def test_however_a_stream_is_left_its_request_is_freed(engine, way):
    async def read(stream):
        async for _ in stream:
            if way == "break":
                break
            if way == "raise":
                raise KeyError

    with slowed(engine):
        stream = await engine.submit("x", **LONG)
        await anext(stream)
        if way == "drop":
            del stream
        elif way == "aclose":
            await stream.aclose()
        elif way == "with":
            async with stream:
                pass
        else:
            await asyncio.gather(asyncio.wait_for(read(stream), 0.2), return_exceptions=True)
        await emptied(engine)
    assert (engine.stats().cancelled, engine.stats().finished) == (1, 0)


async def test_cancellation_frees_blocks_by_the_next_step(engine):
    with paused(engine) as held:
        task = asyncio.create_task(engine.generate("x", **LONG))
        await until(held.is_set)
        task.cancel()
        await asyncio.wait([task])
    await emptied(engine)
    assert step_loop(engine).scheduler.steps == 1


async def test_submit_refuses_at_once_and_an_unread_stream_runs_on(engine):
    with pytest.raises(ContextTooLong):
        await engine.submit([5] * 9000)
    stream = await engine.submit("x", **FIXED)
    await until(lambda: stream.completion)
    assert len([token async for token in stream]) == 30
