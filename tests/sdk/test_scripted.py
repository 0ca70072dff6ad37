"""The scripted engine, and `partials`, which is easiest to test on it."""

import asyncio
import itertools
import json

import pytest
from pydantic import BaseModel

import headrace
from headrace import ContextTooLong, Engine, EngineOverloaded, InvalidConfig, InvalidRequest, RequestFailed, ToolCall
from headrace.testing import scripted_engine
from tests.support import emptied, run_python, saying

CHAT = [{"role": "user", "content": "Hi"}]


class City(BaseModel):
    name: str
    people: int
    rivers: list[str]


PARIS = City(name="Paris 🗼", people=2102650, rivers=["Seine", "Bièvre"])


def weather(city: str) -> str:
    """Tells the weather."""
    return "Rain"


def test_it_imports_no_torch_and_needs_no_hub():
    script = """
        import asyncio, sys, headrace.testing
        async def main():
            async with headrace.testing.scripted_engine(["Hello"]) as engine:
                print((await engine.generate([{"role": "user", "content": "Hi"}])).text)
        asyncio.run(main())
        print({"torch", "transformers", "huggingface_hub"} & sys.modules.keys())
    """
    result = run_python(script)
    assert result.stdout == "Hello\nset()\n", result.stderr


async def test_it_gives_texts_calls_values_and_errors_in_order_and_records_the_requests():
    call = {"name": "weather", "arguments": {"city": "</tool_call>"}}
    script = [" a\n", "<think>Hm</think>Yes", call, ["So", ToolCall(id="", **call), call], PARIS, KeyError("k")]
    async with scripted_engine(script) as engine:
        assert isinstance(engine, headrace.AsyncEngine)
        assert (await engine.generate("Raw", temperature=0.5)).text == " a\n"
        thought = await engine.generate(CHAT)
        assert (thought.reasoning, thought.text, thought.finish_reason) == ("Hm", "Yes", "stop")
        called = await engine.generate(CHAT, tools=[weather], tool_choice="required")
        assert [(each.name, each.arguments) for each in called.tool_calls] == [tuple(call.values())]
        both = await engine.generate(CHAT, tools=[weather])
        assert (both.text, len(both.tool_calls), both.finish_reason) == ("So", 2, "tool_calls")
        assert (await engine.generate(CHAT, schema=City)).parsed == PARIS
        with pytest.raises(KeyError):
            await engine.generate(CHAT)
        with pytest.raises(RequestFailed, match="no reply left for request 7"):
            await engine.generate(CHAT)
    assert [each.prompt for each in engine.requests[:2]] == ["Raw", CHAT]
    assert engine.requests[0].params.temperature == 0.5


async def test_concurrent_requests_get_their_replies_in_the_order_of_the_calls_also_when_preempted():
    replies = [f"reply {number} " * 9 for number in range(60)]
    async with scripted_engine(replies, kv_cache_tokens=256) as engine:
        results = await engine.generate_many([f"prompt {number}" for number in range(60)], regex="(?s).*")
        assert [each.text for each in results] == replies and engine.stats().preemptions


async def test_limits_stops_and_checks_apply_as_on_a_model():
    async with scripted_engine(lambda request: request.metadata, max_context=900) as engine:

        def answer(reply, **options):
            return engine.generate(headrace.Request(CHAT, metadata=reply), **options)

        assert (await answer("one. two", stop=".")).text == "one"
        assert (await answer("123456", max_tokens=3)).text == "123"
        assert (await answer({"name": 1}, schema=City)).parse_error
        with pytest.raises(RequestFailed, match="does not offer"):
            await answer({"name": "other", "arguments": {}}, tools=[weather])
        with pytest.raises(RequestFailed, match="requires a tool call"):
            await answer("No", tools=[weather], tool_choice="required")
        with pytest.raises(EngineOverloaded):
            await engine.submit(headrace.Request(CHAT, metadata=EngineOverloaded("Full")))
        with pytest.raises(InvalidRequest, match="only generates"):
            await engine.classify(CHAT, ["a", "b"])
        with pytest.raises(InvalidConfig, match="no weights"):
            await engine.update_weights({})


@pytest.mark.parametrize(("text", "exact"), [("?" * 1000, True), ("?" * 10**6, False)])
async def test_a_prompt_that_is_too_long_says_what_did_not_fit_in_what(text, exact):
    async with scripted_engine(["a"], max_context=900) as engine:
        with pytest.raises(ContextTooLong) as caught:
            await engine.generate(text)
    assert (caught.value.prompt_tokens, caught.value.max_context) == (len(text), 900)
    assert ("far more than" not in str(caught.value)) == exact


async def test_drain_tells_whether_everything_finished():
    async with scripted_engine(["1234567890"], delay=0.03) as engine:
        stream = await engine.submit("a")
        assert await engine.drain(timeout=0.01) is False
        assert await engine.drain() is True and stream.completion.text == "1234567890"


async def test_it_is_cancelled_sleeps_and_runs_a_batch_file(tmp_path):
    (tmp_path / "in.txt").write_text("a\nb\n")
    async with scripted_engine(lambda request: request.prompt * 3, delay=0.01) as engine:
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(engine.generate("1" * 999), 0.05)
        await emptied(engine)
        await engine.sleep()
        await engine.wake()
        await engine.run_batch(tmp_path / "in.txt", tmp_path / "out.jsonl")
        assert engine.stats().cancelled == 1
    assert {json.loads(line)["text"] for line in (tmp_path / "out.jsonl").open()} == {"aaa", "bbb"}


def extends(value, earlier):
    if isinstance(value, dict | list):
        keys = earlier if isinstance(value, dict) else range(len(earlier))
        return all(extends(value[key], earlier[key]) for key in keys)
    return value.startswith(earlier) if isinstance(value, str) else value == earlier


async def test_partials_only_grow_and_end_in_the_whole_value():
    async with scripted_engine([f"<think>{{1</think>{PARIS.model_dump_json()}", 1234]) as engine:
        stream = engine.stream(CHAT, schema=City, max_reasoning_tokens=99)
        values = [value async for value in stream.partials()]
        assert [value async for value in engine.stream(CHAT, schema=int).partials()] == [1234]
    assert values[-1] == PARIS.model_dump() and stream.completion.parsed == PARIS
    assert {"name": "Paris"} in values
    assert all(value != earlier and extends(value, earlier) for earlier, value in itertools.pairwise(values))


@pytest.mark.parametrize(
    ("begun", "rest", "read_first"),
    [('{"a":', ' "Oslo", "n": 3}', 0), ('{"a": "Os', 'lo", "n": 3}', 2), ("Here: ", '{"a": "Oslo", "n": 3}', 0)]
    + [("", '{"a": "Oslo", "n": 3}', count) for count in (1, 5)],
)
async def test_partials_include_what_the_prompt_gave_and_what_was_read_before(begun, rest, read_first):
    chat = [*CHAT, {"role": "assistant", "content": begun}] if begun else CHAT
    async with scripted_engine([rest]) as engine:
        stream = engine.stream(chat, schema={"type": "object"}, continue_final_message=bool(begun))
        for _ in range(read_first):
            await anext(stream)
        values = [value async for value in stream.partials()]
    assert values[-1] == stream.completion.parsed == {"a": "Oslo", "n": 3}
    assert all(extends(values[-1], value) for value in values)


@pytest.mark.parametrize("cut", [{"stop": "5"}, {"max_tokens": 4}])
async def test_partials_leave_out_a_number_that_was_cut_off(cut):
    async with scripted_engine([123456789]) as engine:
        assert [value async for value in engine.stream(CHAT, schema=int, **cut).partials()] == []


async def test_scripted_reasoning_keeps_to_its_budget():
    async with scripted_engine(lambda request: "<think>123456</think>7") as engine:
        asked = [{}, {"max_reasoning_tokens": 2}, {"max_reasoning_tokens": 0}, {"schema": int, "max_tokens": 40}]
        replies = [await engine.generate(CHAT, **options) for options in asked]
    assert [(each.reasoning, each.text) for each in replies] == [("123456", "7"), ("12", "7"), (None, "7"), (None, "7")]


async def test_a_long_value_is_parsed_far_less_often_than_it_has_tokens():
    async with scripted_engine([["a?"] * 4000]) as engine:
        stream = engine.stream(CHAT, schema=list[str])
        lengths = [len(value) async for value in stream.partials()]
    assert lengths[-1] == 4000 and len(lengths) < len(stream.completion.token_ids) / 10


async def test_leaving_partials_cancels_the_request_and_they_need_a_schema():
    async with scripted_engine([["word"] * 999], delay=0.01) as engine:
        stream = engine.stream(CHAT, schema=list[str])
        async for _ in stream.partials():
            break
        await emptied(engine)
        assert engine.stats().cancelled == 1
        with pytest.raises(InvalidRequest, match="schema"):
            engine.stream(CHAT).partials()


def test_a_blocking_stream_has_partials_even_of_null(tiny):
    with Engine(tiny, speculation="off") as engine, saying(engine, engine.tokenize("null")):
        assert list(engine.stream(CHAT, schema=int | None, temperature=0).partials()) == [None]
