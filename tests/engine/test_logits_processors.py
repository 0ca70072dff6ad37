"""The user's functions on the logits: what they see, what they change, and whom they can't harm."""

import asyncio
import pickle
import threading
import time

import pytest
import torch

from headrace import AsyncEngine, InvalidRequest, RequestFailed, RequestTimeout
from tests.checkpoints import BACKENDS, logprobs, random_prompts
from tests.support import bits, emptied, start_together, step_loop, until

SAMPLING = {"max_tokens": 6, "ignore_eos": True, "logprobs": True, "seed": 3}
(PROMPT,) = random_prompts(1, 20, 20)


def unchanged(ids, logits):
    return logits


def no_repeats(ids, logits):
    logits[ids] = -torch.inf
    return logits


@pytest.mark.parametrize("backend", BACKENDS)
async def test_one_that_changes_nothing_changes_no_bit(tiny, backend):
    options = SAMPLING | {"max_tokens": 4, "top_logprobs": 2, "top_p": 0.9, "top_k": 50, "repetition_penalty": 1.5}
    async with AsyncEngine(tiny, **BACKENDS[backend], prefix_cache=False) as engine:
        plain = await engine.generate(PROMPT, **options)
        processed = await engine.generate(PROMPT, **options, logits_processors=[unchanged])
    assert bits([processed]) == bits([plain]) and processed.top_logprobs == plain.top_logprobs


async def test_they_see_the_reply_so_far_and_raw_logits_in_order_and_off_both_threads(tiny):
    seen = []

    def record(ids, logits):
        seen.append((ids, logits.clone(), threading.current_thread().name))
        return -logits

    async with AsyncEngine(tiny, device="cpu", dtype="float32") as engine:
        result = await engine.generate(PROMPT, **SAMPLING, temperature=0, logits_processors=[record, no_repeats])
        scored = await engine.generate(PROMPT + result.token_ids, max_tokens=0, prompt_logprobs=True)
    table = logprobs(tiny, PROMPT + result.token_ids)[len(PROMPT) - 1 :]
    assert len(seen) == 6 and result.logprobs == scored.prompt_logprobs[len(PROMPT) :]
    for count, (ids, logits, thread) in enumerate(seen):
        assert ids == result.token_ids[:count] and thread == "headrace-logits"
        assert (logits.log_softmax(0) - table[count]).abs().max() < 1e-3
        assert result.token_ids[count] == no_repeats(ids, -table[count]).argmax()


async def test_a_grammar_a_stop_and_a_stream_still_work(engine):
    (digit,) = await engine.tokenize("7")

    def favour(ids, logits):
        return logits.index_fill(0, torch.tensor(digit), 1e4)

    stream = engine.stream(PROMPT, regex="a[0-9]{3}b[0-9]+", stop="b77", logits_processors=favour)
    assert "".join([token.text async for token in stream]) == "a777"


@pytest.mark.parametrize(("model", "preemption"), [("tiny", "recompute"), ("hybrid", "swap"), ("windowed", "swap")])
async def test_load_changes_no_bit(request, model, preemption):
    def slow_at_times(ids, logits):
        time.sleep(0.01 * (len(ids) % 16 == 0))
        return no_repeats(ids, logits)

    model, prompts = request.getfixturevalue(model), random_prompts(8, 10, 170)
    options = SAMPLING | {"max_tokens": 60, "logits_processors": [slow_at_times]}
    async with AsyncEngine(model, device="cpu", max_running=1) as engine:
        alone = await engine.generate_many(prompts, **options)
    async with AsyncEngine(model, device="cpu", kv_cache_tokens=256, preemption=preemption) as engine:
        start_together(engine, len(prompts))
        crowded = await engine.generate_many(prompts, **options)
        await emptied(engine)
    assert bits(crowded) == bits(alone) and any(each.preemptions for each in crowded)
    assert all(len(set(each.token_ids)) == 60 for each in crowded)


async def test_one_that_is_stuck_holds_up_nobody_and_survives_sleep(engine):
    entered, release = threading.Event(), threading.Event()

    def stuck(ids, logits):
        if len(ids) == 2:
            entered.set()
            release.wait(60)
        return logits

    waiting = asyncio.create_task(engine.generate(PROMPT, **SAMPLING, logits_processors=[stuck]))
    await until(entered.is_set)
    with pytest.raises(RequestTimeout):
        await engine.generate(PROMPT, **SAMPLING, logits_processors=[stuck], timeout=0.2)
    other = await engine.generate(PROMPT, **SAMPLING, logits_processors=[unchanged])
    await engine.sleep()
    await engine.wake()
    await until(lambda: step_loop(engine)._awaits_worker or engine.stats().running)
    release.set()
    assert bits([await waiting]) == bits([other])
    await emptied(engine)


async def test_the_loop_rests_while_only_a_processor_has_work(engine):
    loop, release, turns = step_loop(engine), threading.Event(), []
    step = loop.step
    loop.step = lambda: (turns.append(1), step())
    threading.Timer(0.2, release.set).start()
    await engine.generate(PROMPT, max_tokens=1, logits_processors=[lambda ids, logits: release.wait(60) and logits])
    assert len(turns) < 10


@pytest.mark.parametrize(
    ("processor", "named"),
    [
        (lambda ids, logits: 1 / 0, "<lambda> failed on a list of 0 ids .*ZeroDivisionError"),
        (lambda ids, logits: exit(), "SystemExit"),
        (lambda ids, logits: None, "returned NoneType"),
        (lambda ids, logits: logits[None], r"returned torch.float32 of shape \[1, "),
        (lambda ids, logits: logits * torch.nan, "NaN or"),
        (lambda ids, logits: logits - torch.inf, "No token is allowed"),
    ],
)
async def test_one_that_fails_ends_only_its_own_request(engine, processor, named):
    start_together(engine, 2)
    other = asyncio.create_task(engine.generate(PROMPT, **SAMPLING))
    with pytest.raises(RequestFailed, match=named):
        await engine.generate(PROMPT, **SAMPLING, logits_processors=[processor])
    assert bits([await other]) == bits([await engine.generate(PROMPT, **SAMPLING)])


async def test_a_result_is_pickled_without_them_and_compared_with_its_states(engine):
    result = await engine.generate(PROMPT, **SAMPLING, hidden_states="all", logits_processors=lambda ids, each: each)
    copy = pickle.loads(pickle.dumps(result))
    assert len(result.params.logits_processors) == 1 and not copy.params.logits_processors
    copy.params = result.params
    assert copy == result
    copy.hidden_states[0, 0] += 1
    assert copy != result


async def test_what_is_no_function_is_refused(engine):
    with pytest.raises(InvalidRequest, match="logits_processors"):
        await engine.generate(PROMPT, logits_processors=["my.module.function"])
