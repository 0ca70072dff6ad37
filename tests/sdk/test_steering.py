"""`grammar`, `allowed_token_ids`, `bad_words`, `skip_special_tokens`, `classify` and `ToolCall.invoke`."""

import asyncio
import datetime
import functools
import math
import re
import threading

import pytest
import torch
from pydantic import BaseModel

from headrace import AsyncEngine, InvalidRequest, ToolCall
from tests.checkpoints import logprobs, oracle, picked
from tests.support import scripted

CHAT = [{"role": "user", "content": "Hello"}]
SUMS = {
    "lark": 'start: term ("+" term){1,3}\nterm: /[0-9]/ | "(" /[a-c]/ ")"',
    "gbnf": 'root ::= term ("+" term){1,3}\nterm ::= [0-9] | "(" [a-c] ")"  # a comment',
}


@pytest.mark.parametrize("prompt", ["The", CHAT], ids=["text", "chat"])
@pytest.mark.parametrize("dialect", SUMS)
async def test_the_output_follows_a_grammar(engine, dialect, prompt):
    results = await engine.sample(prompt, 8, grammar=SUMS[dialect], seed=0, max_tokens=40)
    assert all(re.fullmatch(r"(\d|\([a-c]\))(\+(\d|\([a-c]\))){1,3}", each.parsed) for each in results)
    assert len({each.text for each in results}) > 4


def chain(length, name):
    return (
        f"start: {name}0\n" + "".join(f'{name}{n}: {name}{n + 1} "b"\n' for n in range(length)) + f'{name}{length}: "a"'
    )


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ("anything", "neither Lark"),
        ("root ::= missing", "missing"),
        ("start: missing", "can't be enforced"),
        (chain(5000, "r"), "limit is 1,024"),
        ("root ::= " + "(" * 1000 + '"a"' + ")" * 1000, "neither Lark"),
        ('start: %json {"multipleOf": 123457, "type": "integer"}', "multipleOf"),
    ],
    ids=range(6),
)
async def test_a_bad_grammar_is_refused(engine, grammar, message):
    with pytest.raises(InvalidRequest, match=message):
        await engine.generate("The", grammar=grammar)


@pytest.mark.parametrize("name", ["r", "R"])
async def test_the_deepest_grammar_that_is_allowed_runs(engine, name):
    assert (await engine.generate("The", grammar=chain(1020, name), max_tokens=1)).text == "a"


async def test_allowed_tokens_and_bad_words_act_as_in_transformers(engine, tiny):
    prompt = await engine.tokenize("The dog")
    allowed = await engine.tokenize("abcd")
    options = {"temperature": 0, "max_tokens": 24, "ignore_eos": True, "allowed_token_ids": allowed}
    free = (await engine.generate(prompt, **options)).text
    words = [free[:2], free[5:8]]
    result = await engine.generate(prompt, bad_words=words, **options)
    expected = oracle(tiny).generate(
        torch.tensor([prompt]),
        max_new_tokens=24,
        do_sample=False,
        bad_words_ids=[await engine.tokenize(word) for word in words],
        prefix_allowed_tokens_fn=lambda *_: allowed,
    )
    assert result.token_ids == expected[0, len(prompt) :].tolist()
    assert not any(word in result.text for word in words)


async def test_a_bad_word_is_forbidden_with_or_without_its_space(engine):
    allowed = [*await engine.tokenize(" the"), *await engine.tokenize("the"), *await engine.tokenize("x")]
    options = {"allowed_token_ids": allowed, "max_tokens": 60, "temperature": 5, "seed": 0}
    assert " the" in (await engine.generate("A", **options)).text
    assert "the" not in (await engine.generate("A", bad_words="the", **options)).text
    result = await engine.generate("A", regex="[xyz]{3}", **options)
    assert result.parsed == "xxx"
    with pytest.raises(InvalidRequest, match="allowed_token_ids has the token id 999"):
        await engine.generate("A", allowed_token_ids=[999])


@pytest.mark.parametrize("prompt", ["The", CHAT], ids=["text", "chat"])
async def test_special_tokens_can_be_kept_in_the_text(tiny, prompt):
    async with AsyncEngine(tiny, device="cpu", speculation="off") as engine:
        for skip, text in ((True, "ab"), (False, "a<|im_start|>b")):
            for stop in ((), "zz"):  # with one, the text is made token by token
                assert (
                    await scripted(engine, "a<|im_start|>b", prompt, skip_special_tokens=skip, stop=stop)
                ).text == text


async def test_classify_weighs_whole_labels(engine, tiny):
    prompt, labels = "The dog " * 20 + "is", [" the fox", " the", " lazy dog"]
    result = await engine.classify(prompt, iter(labels))
    known, sums = len(await engine.tokenize(prompt)), []
    for label in labels:
        ids = await engine.tokenize(prompt + label)
        sums.append(picked(logprobs(tiny, ids), ids)[known - 1 :].sum())
    assert result == pytest.approx(dict(zip(labels, torch.stack(sums).softmax(0).tolist())), rel=1e-3)
    assert list(result.values()) == sorted(result.values(), reverse=True)
    assert engine.stats().computed_tokens < 1.5 * known
    for wrong in ("ab", [], ["a", "a"], ["a", ""], [1]):
        with pytest.raises(InvalidRequest, match="label"):
            await engine.classify(prompt, wrong)


async def test_classify_counts_a_reply_toward_the_longest_label_that_it_begins_with(engine, tiny):
    prompt = await engine.tokenize("The dog")
    chain, shares = [], []
    for _ in range(3):  # each label extends the last by the likeliest letter
        table = logprobs(tiny, prompt + chain)[-1].exp()
        chain.append(max(await engine.tokenize("qxzjkw"), key=table.__getitem__))
        shares.append(float(table[chain[-1]]) * (shares[-1] if shares else 1))
    labels = [await engine.detokenize(chain[:length]) for length in (1, 2, 3)]
    own = [shares[0] - shares[1], shares[1] - shares[2], shares[2]]
    expected = {label: weight / shares[0] for label, weight in zip(labels, own)}
    assert await engine.classify(prompt, labels[::-1]) == pytest.approx(expected, rel=1e-3)
    # " the" is one token, so its probability is no part of that of " t".
    first, second = (each.logprob for each in await engine.score(prompt, [" t", " the"]))
    result = await engine.classify(prompt, [" t", " the"])
    assert result[" t"] / result[" the"] == pytest.approx(math.exp(first - second))


class Trip(BaseModel):
    day: datetime.date


def book(user: str, trip: Trip, seats: int = 1) -> dict:
    return {"user": user, "day": trip.day, "seats": seats, "aside": threading.current_thread().name != "MainThread"}


async def greet(name: str) -> str:
    await asyncio.sleep(0)
    return f"Hej, {name}"


TOOLS = [functools.partial(book, user="Åsa"), greet, {"name": "elsewhere"}]


async def test_invoke_validates_calls_and_answers():
    booking = ToolCall(id="1", name="book", arguments={"trip": {"day": "2027-01-02"}})
    content = '{"user":"Åsa","day":"2027-01-02","seats":1,"aside":true}'
    assert await booking.invoke(TOOLS) == {"role": "tool", "tool_call_id": "1", "content": content}
    greeting = ToolCall(id="2", name="greet", arguments={"name": "Bo"})
    assert (await greeting.invoke({"greet": lambda name: greet(name)}))["content"] == "Hej, Bo"
    assert greeting.invoke_blocking(TOOLS) == await greeting.invoke(TOOLS)


def span(start: int, end: int = 9, /, step: int = 1) -> list[int]:
    return [start, end, step]


@pytest.mark.parametrize(
    ("tool", "arguments", "content"),
    [(span, {"step": 2, "start": "3"}, "[3,9,2]"), (functools.partial(span, 4), {"end": 5}, "[4,5,1]")],
)
async def test_positional_only_parameters_are_offered_and_filled_by_name(engine, tool, arguments, content):
    assert (await ToolCall(id="1", name="span", arguments=arguments).invoke([tool]))["content"] == content
    prompt = await engine.detokenize(await engine.tokenize([{"role": "user", "content": "Go."}], tools=[tool]))
    assert '"end": {"default": 9, "type": "integer"}' in prompt and ('"start"' in prompt) == (tool is span)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("elsewhere", {}, "no function named 'elsewhere' among the tools: book, greet"),
        ("book", {"trip": {"day": "soon"}}, "trip.day: Input should be a valid date"),
        ("book", {"trip": {"day": "2027-01-02"}, "user": "another"}, "takes no 'user'"),
        ("greet", {"name": "Bo", "loudly": True}, "loudly: Unexpected"),
    ],
)
async def test_a_wrong_call_is_not_made(name, arguments, message):
    with pytest.raises(InvalidRequest, match=message):
        await ToolCall(id="1", name=name, arguments=arguments).invoke(TOOLS)
