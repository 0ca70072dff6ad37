"""How a stream's tokens reach its readers, and that no way of waiting loses a token or a cancellation."""

import asyncio
import contextvars
import time
from unittest import mock

import anyio
import pytest
import uvloop

from headrace import AsyncEngine, RequestFailed, Token
from headrace.engine.requests.signals import wake_waiters
from headrace.engine.requests.ticket import PlainToken
from tests.checkpoints import random_prompts
from tests.support import before_forward, loaded, saying, start_together, step_loop, until

ASK = [{"role": "user", "content": "Go."}]


class Source:
    """Stands in for the step loop, so that a test decides when each token comes."""

    def __init__(self, engine, waiters=set):
        self.stream = engine.stream("x")
        self.stream._submitted, self.ticket = True, self.stream._ticket
        self.stream._waiters = self.ticket.signal.waiters = waiters()

    def send(self, *ids):
        self.ticket.tokens.extend(PlainToken(token, "", "") for token in ids)
        wake_waiters([self.ticket.signal])

    async def read(self):
        return (await anext(self.stream)).id


async def settle():
    """Runs everything that is ready to run."""
    for _ in range(10):
        await asyncio.sleep(0)


@pytest.fixture(params=[asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def loop(request):
    loop = request.param()
    yield loop
    loop.close()


def test_a_reader_is_resumed_for_each_token_as_its_own_task_in_its_own_context(engine, loop):
    variable, sources, seen = contextvars.ContextVar("variable"), [Source(engine), Source(engine)], []

    async def read(index):
        variable.set(index)
        while True:
            seen.append((await sources[index].read(), variable.get(), tasks.index(asyncio.current_task())))

    tasks = [loop.create_task(read(index)) for index in range(2)]
    for token in range(4):
        loop.run_until_complete(settle())
        sources[token % 2].send(token)
    loop.run_until_complete(settle())
    assert seen == [(0, 0, 0), (1, 1, 1), (2, 0, 0), (3, 1, 1)]
    for task in tasks:
        task.cancel()
    loop.run_until_complete(settle())


@pytest.mark.parametrize("token_is_due", [False, True])
def test_cancelling_a_waiting_reader_raises_in_it_and_abandons_the_request(engine, loop, token_is_due):
    source, messages = Source(engine), []

    async def read():
        try:
            await source.read()
        except asyncio.CancelledError as error:
            messages.append(error.args)
            raise

    task = loop.create_task(read())
    loop.run_until_complete(settle())
    if token_is_due:
        source.send(1)
    assert task.cancel("enough")
    loop.run_until_complete(settle())
    assert (task.cancelled(), messages, source.ticket.abandoned) == (True, [("enough",)], True)


async def test_a_cancel_scope_ends_a_wait_for_a_token(engine):
    source, scope = Source(engine), anyio.CancelScope()

    async def read():
        with scope:
            await source.read()

    task = asyncio.create_task(read())
    await settle()
    scope.cancel()
    await settle()
    assert task.done() and scope.cancelled_caught and source.ticket.abandoned


async def test_a_token_that_comes_just_before_the_reader_waits_is_not_missed(engine):
    class Late(set):
        def add(self, waiter):
            source.send(7)
            super().add(waiter)

    source = Source(engine, Late)
    task = asyncio.create_task(source.read())
    await settle()
    assert task.done() and task.result() == 7


async def test_readers_that_share_a_stream_each_get_a_token_once(engine):
    source = Source(engine)
    tasks = [asyncio.create_task(source.read()) for _ in range(3)]
    for token in range(3):
        await settle()
        assert sum(task.done() for task in tasks) == token
        source.send(token)
    await settle()
    assert sorted(task.result() for task in tasks) == [0, 1, 2]


def test_a_stream_may_move_from_one_event_loop_to_another(engine):
    source = Source(engine)

    async def read(token):
        async with anyio.create_task_group() as group:
            group.start_soon(send_once_awaited, token)
            return await source.read()

    async def send_once_awaited(token):
        await anyio.wait_all_tasks_blocked()
        source.send(token)

    backends = ["asyncio", "asyncio", "trio", "asyncio"]
    assert [anyio.run(read, token, backend=name) for token, name in enumerate(backends)] == [0, 1, 2, 3]


def test_a_reader_that_is_interrupted_does_not_keep_the_others_waiting(engine, loop):
    sources = [Source(engine), Source(engine)]

    async def interrupted():
        await sources[0].read()
        raise KeyboardInterrupt

    first, second = loop.create_task(interrupted()), loop.create_task(sources[1].read())
    loop.run_until_complete(settle())
    for source in sources:
        source.ticket.tokens.append(PlainToken(5, "", ""))
    wake_waiters([source.ticket.signal for source in sources])
    with pytest.raises(KeyboardInterrupt):
        loop.run_forever()
    loop.run_until_complete(settle())
    assert isinstance(first.exception(), KeyboardInterrupt) and second.result() == 5


def parts(tokens):
    return [(token.id, token.text, token.reasoning, token.finish_reason) for token in tokens]


async def test_a_chat_streams_the_same_tokens_with_and_without_logprobs(tiny):
    """Log-probabilities take a request off the step loop's fast path."""
    async with AsyncEngine(tiny, device="cpu", speculation="off") as engine:
        reply, streams = await engine.tokenize("<think>\nthe fox é\n</think>\n\nThe dog 🐕 <think> runs<|im_end|>"), []
        for logprobs in (False, True):
            with saying(engine, reply):
                stream = engine.stream(ASK, temperature=0, logprobs=logprobs)
                streams.append([token async for token in stream])
            assert (stream.completion.reasoning, stream.completion.text) == ("the fox é", "The dog 🐕 <think> runs")
    assert parts(streams[0]) == parts(streams[1])
    assert {type(token) for token in streams[0]} == {Token}


async def test_preempted_streams_give_the_same_text_as_whole_replies_and_every_token_is_counted(tiny):
    prompts, options = random_prompts(6, 10, 20), {"max_tokens": 100, "ignore_eos": True, "seed": 0}

    async def read(prompt):
        return [token async for token in engine.stream(prompt, **options)]

    async with AsyncEngine(tiny, device="cpu", kv_cache_tokens=256, speculation="off") as engine:
        start_together(engine, len(prompts))
        streams = await asyncio.gather(*map(read, prompts))
        stats, latencies = engine.stats(), step_loop(engine).latencies
        assert stats.preemptions and stats.generated_tokens == 600
        assert (sum(latencies.first_token.counts), sum(latencies.between_tokens.counts)) == (6, 594)
        for prompt, tokens in zip(prompts, streams):
            whole = await engine.generate(prompt, **options)
            assert [token.id for token in tokens] == whole.token_ids
            assert "".join(token.text for token in tokens) == whole.text


async def test_a_reply_that_fails_keeps_its_whole_characters(tiny):
    async with AsyncEngine(tiny, device="cpu", speculation="off") as engine:
        prompt, reply = await engine.tokenize("The"), await engine.tokenize(" dog 🐕")

        def fail_within_the_last_character(spans):
            if spans[0].end >= len(prompt) + len(reply) - 1:
                raise RuntimeError("broken")

        with saying(engine, reply), before_forward(engine, fail_within_the_last_character):
            (result,) = [each async for each in engine.map([prompt], temperature=0)]
    assert isinstance(result.error, RequestFailed)
    assert (result.token_ids, result.text) == (reply[:-1], " dog ")


async def test_two_readers_that_begin_together_get_each_token_once(engine):
    async def read():
        ids = []
        while token := await anext(stream, None):
            ids.append(token.id)
        return ids

    stream = engine.stream("The", max_tokens=20, ignore_eos=True)
    first, second = await asyncio.gather(read(), read())
    assert sorted(first + second) == sorted(stream.completion.token_ids) and engine.stats().generated_tokens == 20


@pytest.mark.parametrize("kind", ["stream", "map"])
async def test_a_stream_that_is_closed_during_its_first_read_runs_nothing(engine, kind):
    stream = engine.stream("The", max_tokens=2) if kind == "stream" else engine.map(["The"], max_tokens=2)
    reading = asyncio.ensure_future(anext(stream, None))
    await asyncio.sleep(0)
    await stream.aclose()
    assert await reading is None and not engine.stats().steps


async def test_a_reader_that_is_slower_than_the_engine_lets_other_tasks_run(engine):
    stream = await engine.submit("The", max_tokens=20, ignore_eos=True)
    await until(lambda: stream.completion)
    turns = []
    async for _ in stream:
        asyncio.get_running_loop().call_soon(turns.append, None)
        time.sleep(0.002)
    assert len(turns) >= 19


@pytest.mark.parametrize("kind", ["stream", "map"])
async def test_a_read_after_a_cancelled_one_raises_and_does_not_end_as_if_whole(engine, kind):
    await engine.sleep()
    stream = engine.stream("The") if kind == "stream" else engine.map(["The"])
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(anext(stream), 0.01)
    with pytest.raises(RequestFailed, match="earlier read"):
        await anext(stream)


async def test_our_own_fault_on_a_worker_thread_is_not_the_callers_mistake(engine):
    with mock.patch.object(loaded(engine).preparer.encoder, "check_ids", side_effect=KeyError("ours")):
        for call in (engine.generate("The"), engine.detokenize([5])):
            with pytest.raises(RequestFailed) as raised:
                await call
            assert isinstance(raised.value.__cause__, KeyError)
