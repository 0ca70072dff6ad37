"""No caller's grammar, validator, size or leaving can end the process, hang a task or stall another."""

import asyncio
import contextlib
import itertools
import random
import threading

import numpy
import pandas
import pyarrow
import pydantic
import pytest

from headrace import AsyncEngine, EngineClosed, InvalidRequest
from headrace.engine.jobs import grammar
from tests.checkpoints import TEXT, random_prompts
from tests.support import paused, slowed, step_loop, until


def chain(length, last):
    links = {f"d{i}": {"properties": {"x": {"$ref": f"#/$defs/d{i + 1}"}}} for i in range(length)}
    return {"$defs": links | {f"d{length}": last}, "$ref": "#/$defs/d0"}


def optional_fields(count):
    return {"type": "object", "properties": {f"p{n}": {"type": "integer"} for n in range(count)}}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"schema": chain(5000, {"type": "null"})}, "references that nest"),
        ({"schema": chain(5000, {"$ref": "#/$defs/d0"})}, "references that nest"),
        ({"schema": optional_fields(8000)}, "8,000 optional properties"),
        ({"schema": {"anyOf": [optional_fields(1000)] * 9}}, "pairs of optional properties"),
        ({"schema": {"type": "integer", "multipleOf": 1000003}}, "multipleOf"),
        ({"schema": {"type": "string", "pattern": "a?" * 9000}}, "optional parts"),
        ({"regex": "a?" * 30000}, "optional parts"),
        ({"regex": "(a|)" * 9000}, "optional parts"),
    ],
)
async def test_a_grammar_past_a_limit_is_refused_at_submission_by_name(engine, options, named):
    with pytest.raises(InvalidRequest, match=f"{named}.*the limit is"):
        await engine.submit("x", **options)


@pytest.mark.parametrize(
    "schema", [chain(650, {"type": "null"}), chain(650, {"$ref": "#/$defs/d0"}), optional_fields(1000)]
)
async def test_one_within_the_limits_is_served(engine, schema):
    assert (await engine.generate("x", schema=schema, max_tokens=3)).token_ids


async def test_a_slow_grammar_holds_up_neither_another_nor_closing(tiny, monkeypatch):
    compile, entered, release = grammar.Grammar.__init__, threading.Event(), threading.Event()

    def slowly(self, grammars, lark):
        if "slow" in lark:
            entered.set()
            release.wait(60)
        compile(self, grammars, lark)

    monkeypatch.setattr(grammar.Grammar, "__init__", slowly)
    async with AsyncEngine(tiny) as engine:
        slow = asyncio.create_task(engine.generate("x", regex="slow"))
        await until(entered.is_set)
        assert (await engine.generate("x", regex="quick")).parsed == "quick"
    assert not release.is_set() and isinstance((await asyncio.gather(slow, return_exceptions=True))[0], EngineClosed)
    release.set()


async def test_a_validator_runs_on_a_thread_of_its_own_and_may_wait_or_exit(engine):
    threads, release = [], threading.Event()

    class Slow(pydantic.BaseModel):
        @pydantic.model_validator(mode="after")
        def wait(self):
            threads.append(threading.current_thread().name)
            release.wait(60)
            raise SystemExit("gone")

    waiting = [asyncio.create_task(engine.generate("x", schema=Slow)) for _ in range(3)]
    await until(lambda: len(threads) == 3)
    assert (await engine.generate("x", choices=["a"])).parsed == "a"
    release.set()
    assert all("gone" in result.parse_error for result in await asyncio.gather(*waiting))
    assert set(threads) == {"headrace-validate"}


async def test_a_short_request_is_answered_while_a_very_long_prompt_is_read(tiny):
    (long,) = random_prompts(1, 8000, 8000)
    async with AsyncEngine(tiny, max_step_tokens=64) as engine:
        steps = []
        with paused(engine) as held:
            streams = [await engine.submit(long, max_tokens=1)]
            await until(held.is_set)
            streams.append(await engine.submit([5] * 40, max_tokens=8, ignore_eos=True))
            backend = step_loop(engine).runner.backend
            sample = backend.sample
            backend.sample = lambda draws: (steps.append(engine.stats().generated_tokens), sample(draws))[1]
        await until(lambda: all(stream.completion for stream in streams))
    assert steps.index(1) <= 3 and steps.index(8) <= 10
    assert len(steps) <= 8000 / 64 + 3  # and no step's budget went unused


async def test_drain_finishes_a_collection_whole_and_reads_an_iterator_no_further(engine):
    numbers, queue = itertools.count(), asyncio.Queue()

    async def from_queue():
        while True:
            yield await queue.get()

    queue.put_nowait([5])
    sources = ([[5]] * 300, ([5] for _ in numbers), from_queue())
    listed, endless, waiting = (engine.map(source, max_tokens=2, window=4) for source in sources)
    for stream in (listed, endless, waiting):
        await anext(stream)
    await engine.drain()  # nobody takes their results meanwhile
    assert [result.error async for result in listed] == [None] * 299
    taken = 1
    with pytest.raises(EngineClosed, match="draining"):
        async for _ in endless:
            taken += 1
    assert taken == next(numbers)
    with pytest.raises(EngineClosed, match="draining"):
        await anext(waiting)


@pytest.mark.parametrize("seed", range(40))
async def test_closing_draining_cancelling_and_leaving_in_any_order_hang_nothing(tiny, tmp_path, seed):
    rng, engine = random.Random(seed), AsyncEngine(tiny, max_running=3, max_queued=4, kv_cache_tokens=256)
    options = {"max_tokens": 30, "ignore_eos": True}
    (tmp_path / "in.txt").write_text("The dog\n" * 30)

    async def pause():
        await asyncio.sleep(rng.choice([0, 0.001, 0.02]) * rng.random())

    async def produce():
        for _ in range(30):
            await pause()
            yield "The"

    async def read(stream):
        stream = await stream if asyncio.iscoroutine(stream) else stream
        async with stream if rng.random() < 0.5 else contextlib.aclosing(stream):
            await pause()
            for _ in range(rng.choice([0, 1, 99])):
                await anext(stream, None)

    calls = [
        lambda: engine.generate("The", **options),
        lambda: engine.generate("The", schema=pydantic.create_model("Flag", on=(bool, ...))),
        lambda: read(engine.stream("The", **options)),
        lambda: read(engine.submit("The", **options)),
        lambda: read(engine.map(["The"] * 30, window=3, ordered=rng.random() < 0.5, **options)),
        lambda: read(engine.map(produce(), **options)),
        lambda: engine.generate_many(iter(["The"] * 9), **options),
        lambda: engine.sample("The", 5, **options),
        lambda: engine.score("The", [" dog", " fox"]),
        lambda: engine.tokenize("The"),
        lambda: engine.run_batch(tmp_path / "in.txt", tmp_path / f"{rng.random()}.jsonl", **options),
    ]
    await engine.start()
    with slowed(engine, 0.0005):
        tasks = [asyncio.create_task(call()) for call in rng.choices(calls, k=12)]
        for act in rng.choices(["cancel", "cancel", "call", "drain"], k=4) + rng.choice([["aclose"], ["drain"]]):
            await pause()
            if act == "cancel":
                rng.choice(tasks[:12]).cancel()
            else:
                tasks.append(asyncio.create_task(rng.choice(calls)() if act == "call" else getattr(engine, act)()))
        done, hanging = await asyncio.wait(tasks, timeout=60)
    await engine.aclose()
    assert not hanging
    errors = [task.exception() for task in done if not task.cancelled()]
    assert [error for error in errors if error and not isinstance(error, EngineClosed)] == []
    assert engine.state == "closed"


async def test_options_are_copied_at_the_call(engine):
    schema, calls = {"enum": [0]}, []
    for number in range(20):
        schema["enum"][0] = number
        calls.append(asyncio.create_task(engine.generate("x", schema=schema)))
        await asyncio.sleep(0)
    assert [result.parsed for result in await asyncio.gather(*calls)] == list(range(20))


async def test_values_of_numpy_pandas_and_arrow_are_served_and_a_whole_table_is_refused(engine):
    said = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    chat = [{"role": "user", "content": "Go."}, said, {"role": "tool", "content": "Done."}]
    table = pyarrow.table({"chat": [chat], "text": ["The dog"]})
    assert (
        await engine.tokenize(table["chat"][0])
        == await engine.tokenize(table.to_pandas().chat[0])
        == await engine.tokenize(chat)
    )
    for column in (table["text"], pandas.Series(["The dog"]), numpy.array(["The dog"])):
        assert (await engine.generate_many(column, max_tokens=0))[0].prompt_token_ids == await engine.tokenize(
            "The dog"
        )
    for whole in (table, table.to_pandas()):
        with pytest.raises(InvalidRequest, match="column"):
            await engine.generate_many(whole)


async def test_a_huge_text_is_truncated_in_pieces_to_the_same_tokens(engine):
    text = f"{TEXT} " * 7000
    ids = await engine.tokenize(text)
    result = await engine.generate(text, truncate=True, max_tokens=8092, logit_bias={2: 100})
    assert (result.prompt_token_ids, result.usage.truncated_tokens) == (ids[-100:], len(ids) - 100)


async def test_scores_truncate_their_prompt_and_never_a_continuation(tiny):
    async with AsyncEngine(tiny, max_context=64) as engine:
        scores = await engine.score([7] * 500, [[5] * 3, [5] * 40], truncate=True)
    assert [score.tokens for score in scores] == [3, 40]
