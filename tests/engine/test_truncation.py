"""`truncate` keeps the task and the latest turns, keeps calls with their results, and spares the prefix cache."""

import itertools
import random
import re
from datetime import datetime

import pytest

import headrace
from headrace import AsyncEngine, ContextTooLong, SamplingParams
from headrace.engine.prompts.encoding import PromptEncoder
from headrace.engine.prompts.truncation import truncate
from headrace.models.files import ModelFiles
from headrace.models.tokenizers.tokenizer import Tokenizer
from tests.checkpoints import VOCABULARY
from tests.engine.templates import TEMPLATES

TARGET = 1000


def size(messages):
    return sum(4 + len(message["content"]) for message in messages)


def shortened(messages, target=TARGET):
    return truncate(messages, size(messages), target, size) if size(messages) > target else messages


def run(seed, longest, requests):
    """Yields the messages of each request of an agent, whose user writes now and then. Every message is different."""
    draw, numbers = random.Random(seed), itertools.count()

    def say(role, **fields):
        return {"role": role, "content": f"#{next(numbers)}#".ljust(draw.randint(0, longest), "x"), **fields}

    messages = [say(role) for role in ["system", "developer"][: seed % 3]] + [say("user")]
    chattiness = draw.choice([0, 0.1, 1])
    for _ in range(requests):
        yield list(messages)
        if draw.random() < chattiness:
            messages += [say("assistant"), say("user")]
        else:
            ids = [f"call_{n}" for n in range(draw.randint(1, 2))]
            messages.append(say("assistant", tool_calls=[{"id": id, "function": {"name": "f"}} for id in ids]))
            messages += [
                say("tool", tool_call_id=id, caller=messages[-1]["content"]) for id in draw.sample(ids, len(ids))
            ]
        if draw.random() < 0.1:
            messages.append(say("system"))


@pytest.mark.parametrize("seed", range(24))
def test_what_is_kept_fits_and_has_the_task_the_latest_turns_and_whole_rounds(seed):
    cut = 0
    for messages in run(seed, [20, 60, 120][seed // 8], 70):
        kept = shortened(messages)
        where = [messages.index(message) for message in kept]
        assert size(kept) <= TARGET and where == sorted(set(where))
        task = seed % 3 + 1
        users = [at for at, message in enumerate(messages) if message["role"] == "user"]
        last = max(at for at, message in enumerate(messages) if message["role"] != "system")
        assert {*range(task), users[-1], *range(last, len(messages))} <= set(where)
        # After the task, and one message of the user's, nothing is missing.
        assert where[task + 1 :] == list(range(len(messages) - len(where[task + 1 :]), len(messages)))
        texts = {message["content"] for message in kept}
        assert all((each["content"] in texts) == (each["caller"] in texts) for each in messages if "caller" in each)
        if kept != messages:
            cut += 1
            assert size(kept) > TARGET // 4
    assert cut > 10


@pytest.mark.parametrize("seed", range(4))
def test_most_of_each_truncated_prompt_is_a_prefix_of_the_one_before(seed):
    targets = itertools.cycle([4000, 3990, 3950])  # as max_tokens varies
    prompts = [(shortened(messages, next(targets)), messages) for messages in run(seed, 40, 300)]
    pairs = [(first, second) for (first, whole), (second, _) in itertools.pairwise(prompts) if first != whole]
    shared = sum(size(second[: len(first)]) for first, second in pairs if second[: len(first)] == first)
    assert len(pairs) > 100 and shared > 0.85 * sum(size(second) for _, second in pairs)


def chat(*lengths):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": str(at) * length} for at, (role, length) in enumerate(zip(roles, lengths))]


def test_a_long_first_message_gives_way_once_its_turn_is_over():
    messages = chat(900, 50, 50, 50, 50)
    assert shortened(messages) == messages[2:]


def test_a_long_message_that_fits_is_not_dropped_for_rounding():
    messages = chat(10, 100, 10, 850, 50)
    assert shortened(messages) == [messages[0], *messages[2:]]


def test_the_work_is_linear():
    def work(count):
        measured, messages = [], chat(*[1] * count)
        truncate(messages, size(messages), 200, lambda kept: measured.append(len(kept)) or size(kept))
        return sum(measured)

    assert work(10_001) < 11 * work(1001)


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_template_takes_what_is_kept(tiny, name):
    tokenizer = Tokenizer(ModelFiles(str(tiny)), "llama", TEMPLATES[name], False)
    encoder = PromptEncoder(tokenizer, VOCABULARY, 600, None, "no images")
    for messages in [list(run(seed, 10, 40))[-1] for seed in range(6)]:
        encoded = encoder.encode(messages, SamplingParams(truncate=True, max_tokens=50), [], datetime.now(), True)
        whole = encoder.encode(messages, SamplingParams(), [], datetime.now(), False)
        assert len(encoded.ids) <= 550 and encoded.truncated == len(whole.ids) - len(encoded.ids) > 0
        shown = set(re.findall(r"#\d+#", tokenizer.decode(encoded.ids)))
        task = next(message for message in messages if message["role"] == "user")
        assert {"#0#", task["content"].rstrip("x"), messages[-1]["content"].rstrip("x")} <= shown


async def test_an_agents_long_run_mostly_hits_the_prefix_cache(tiny):
    async with AsyncEngine(tiny, max_context=1400, threads=1, chat_template=TEMPLATES["takes anything"]) as engine:
        replies = [await engine.generate(messages, truncate=True, max_tokens=1) for messages in run(1, 10, 45)]
    cut = [reply for reply in replies if reply.usage.truncated_tokens]
    cached, total = (sum(getattr(each.usage, name) for each in cut) for name in ("cached_tokens", "prompt_tokens"))
    assert len(cut) > 20 and cached > 0.65 * total


async def test_langchain_recognizes_an_overflow(tiny):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai.chat_models.base import _handle_openai_api_error, _handle_openai_bad_request
    from openai import BadRequestError

    async with AsyncEngine(tiny, max_context=64) as engine:
        with pytest.raises(ContextTooLong):
            await engine.generate(chat(99), truncate=True)
        with pytest.raises(BadRequestError) as caught:
            await headrace.openai_client(engine).chat.completions.create(model="m", messages=chat(99))
    for handle in (_handle_openai_bad_request, _handle_openai_api_error):
        with pytest.raises(ContextOverflowError):
            handle(caught.value)
