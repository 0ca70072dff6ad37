"""A model with states reuses prefixes from snapshots, and they are where the next request needs them."""

from itertools import takewhile

import pytest

from headrace import AsyncEngine
from tests.checkpoints import random_prompts
from tests.support import before_forward, bits, scripted, start_together, step_loop

# As Qwen3.5's: a reply begins inside <think>, and only the replies since the last user message keep their reasoning.
DROPS_OLD_REASONING = """\
{%- set last = namespace(user=0) -%}
{%- for m in messages if m.role == 'user' -%}{%- set last.user = messages.index(m) -%}{%- endfor -%}
{%- for m in messages -%}
{%- if m.role == 'assistant' and loop.index0 > last.user -%}
{{ '<|im_start|>assistant\n<think>\n' ~ m.reasoning_content | trim ~ '\n</think>\n\n' ~ m.content ~ '<|im_end|>\n' }}
{%- elif m.role == 'tool' -%}
{{ '<|im_start|>user\n<tool_response>\n' ~ m.content ~ '\n</tool_response><|im_end|>\n' }}
{%- else -%}
{{ '<|im_start|>' ~ m.role ~ '\n' ~ m.content ~ '<|im_end|>\n' }}
{%- endif -%}
{%- endfor -%}
{{ '<|im_start|>assistant\n<think>\n' }}"""
LOGPROBS = {"logprobs": True, "seed": 3, "ignore_eos": True}


@pytest.mark.parametrize("rounds", [4, 40])
async def test_an_agents_next_turn_recomputes_at_most_32_shared_tokens(hybrid, rounds):
    messages = [{"role": "system", "content": "the lazy dog " * 30}, {"role": "user", "content": "Find the river."}]
    earlier, shares = [], []
    async with AsyncEngine(hybrid, chat_template=DROPS_OLD_REASONING, speculation="off", device="cpu") as engine:
        for turn in range(rounds + 3):
            reasoning, content = f"north or south {turn}, then the other", f"call {turn} the quick brown fox"
            result = await scripted(engine, f"{reasoning}\n</think>\n\n{content} \n", messages)
            shares.append(len(list(takewhile(lambda pair: pair[0] == pair[1], zip(earlier, result.prompt_token_ids)))))
            assert result.usage.cached_tokens >= shares[-1] - 32
            earlier = result.prompt_token_ids + result.token_ids
            # The reply comes back without its trailing whitespace.
            messages.append({"role": "assistant", "reasoning_content": reasoning, "content": content})
            messages.append({"role": "user" if turn == rounds else "tool", "content": f"answer {turn}"})
    assert shares[rounds] > shares[rounds + 1] > 100  # the new question went back to the first round


async def test_a_turn_that_keeps_the_whole_reply_resumes_at_its_end_with_the_same_bits(hybrid):
    async with AsyncEngine(hybrid, speculation="off") as engine:
        first = await engine.generate(random_prompts(1, 75, 75)[0], max_tokens=50, **LOGPROBS)
        history = [*first.prompt_token_ids, *first.token_ids, 4, 5]
        resumed = await engine.generate(history, max_tokens=9, **LOGPROBS)
        fresh = await engine.generate(history, max_tokens=9, **LOGPROBS, cache_salt="other")
    assert (resumed.usage.cached_tokens, fresh.usage.cached_tokens) == (124, 0)
    assert bits([resumed]) == bits([fresh])


async def test_a_system_prompt_is_reused_once_two_prompts_have_parted_after_it(hybrid):
    (system,) = random_prompts(1, 1000, 1000)
    async with AsyncEngine(hybrid) as engine:
        results = [await engine.generate(system + own, max_tokens=2) for own in random_prompts(4, 60, 90, seed=1)]
    first, second, *later = (result.usage.cached_tokens for result in results)
    assert first == 0 and second >= 512 and later == [992, 992]


async def test_a_system_prompt_that_arrives_many_times_is_computed_once(hybrid):
    (system,) = random_prompts(1, 1000, 1000)
    async with AsyncEngine(hybrid, max_step_tokens=128) as engine:
        start_together(engine, 12)
        results = await engine.generate_many([system + own for own in random_prompts(12, 60, 90, seed=1)], max_tokens=1)
    assert sorted(result.usage.cached_tokens for result in results) == [0] + [992] * 11


async def test_samples_and_scores_share_their_prompt(hybrid):
    prompt, other = random_prompts(2, 200, 200)
    async with AsyncEngine(hybrid) as engine:
        await engine.sample(prompt, 8, max_tokens=1)
        assert engine.stats().computed_tokens <= 200 + 7 * 24
        before = engine.stats().computed_tokens
        await engine.score(other, random_prompts(8, 30, 30, seed=1))
        assert engine.stats().computed_tokens - before <= 200 + 8 * (30 + 16)


async def test_a_failed_step_leaves_the_state_whole(hybrid):
    (prompt,) = random_prompts(1, 40, 40)
    async with AsyncEngine(hybrid, speculation="off", device="cpu") as engine:
        expected = await engine.generate(prompt, max_tokens=30, **LOGPROBS, cache_salt="other")
        backend, faults = step_loop(engine).runner.backend, [RuntimeError("once")]

        def spoil(spans):
            if faults and spans[0].start == 50:
                backend.cache[spans[0].tables[-1].tolist()] = 255  # what it was writing
                raise faults.pop()

        with before_forward(engine, spoil):
            assert bits([await engine.generate(prompt, max_tokens=30, **LOGPROBS)]) == bits([expected])
    assert not faults


async def test_a_window_gives_back_its_blocks_and_a_prefix_hit_needs_all_of_it(windowed):
    (prompt,) = random_prompts(1, 2000, 2000)
    async with AsyncEngine(windowed, kv_cache_tokens=2048, max_step_tokens=64) as engine:
        first = await engine.generate(prompt, max_tokens=4, **LOGPROBS)
        again = await engine.generate(prompt, max_tokens=4, **LOGPROBS)
        early = await engine.generate(prompt[:900], max_tokens=4, **LOGPROBS)
        fresh = await engine.generate(prompt[:900], max_tokens=4, **LOGPROBS, cache_salt="other")
    assert (again.usage.cached_tokens, early.usage.cached_tokens) == (1999, 0)
    assert bits([again, early]) == bits([first, fresh])
