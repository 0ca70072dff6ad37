import ast
import asyncio
import functools
import inspect
from pathlib import Path
from typing import Literal

import fastapi
import httpx
import httpx2
import openai
import pyarrow
import pytest
from prometheus_client import CollectorRegistry
from pydantic import BaseModel

import headrace
from headrace import AsyncEngine
from tests.support import emptied, paused, python_snippets, saying, slowed, until

CHAT = [{"role": "user", "content": "Hello"}]
ENDLESS = {"model": "any", "messages": CHAT, "extra_body": {"ignore_eos": True}}


class Verdict(BaseModel):
    mood: Literal["glad", "sad"]


@pytest.fixture
def client(engine):
    return headrace.openai_client(engine)


async def test_chat_completions_are_the_engines_answers(engine, client):
    request = {**ENDLESS, "n": 2, "seed": 1, "max_tokens": 12, "logprobs": True, "top_logprobs": 2}
    expected = await engine.sample(CHAT, 2, seed=1, max_tokens=12, logprobs=True, ignore_eos=True)
    response = await client.chat.completions.create(**request)
    type(response).model_validate(response.model_dump())
    assert [choice.message.content for choice in response.choices] == [each.text for each in expected]
    assert [entry.logprob for entry in response.choices[1].logprobs.content] == expected[1].logprobs
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (expected[0].usage.prompt_tokens, 24)

    async with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        chunks = [event.chunk async for event in stream if event.type == "chunk"]
    for index, each in enumerate(expected):
        assert (
            "".join(c.choices[0].delta.content or "" for c in chunks[:-1] if c.choices[0].index == index) == each.text
        )
    assert chunks[-1].usage.total_tokens == response.usage.total_tokens


async def test_text_completions_and_models(engine, client):
    response = await client.completions.create(
        model="any", prompt=["The dog", "A"], temperature=0, logprobs=1, echo=True
    )
    expected = await engine.generate("The dog", temperature=0, max_tokens=16, logprobs=True, prompt_logprobs=True)
    assert (len(response.choices), response.choices[0].text) == (2, "The dog" + expected.text)
    assert response.choices[0].logprobs.token_logprobs == expected.prompt_logprobs + expected.logprobs
    stream = await client.completions.create(model="any", prompt="The dog", temperature=0, stream=True)
    assert "".join([chunk.choices[0].text async for chunk in stream]) == expected.text
    assert [model.id async for model in client.models.list()] == [engine.model]


async def test_echoed_logprobs_line_up_with_their_tokens_when_the_prompt_is_not_scored(client):
    options = {"top_logprobs": 1, "ignore_eos": True}
    response = await client.completions.create(model="any", prompt=[5, 6], echo=True, max_tokens=1, extra_body=options)
    logprobs = response.choices[0].logprobs
    assert (len(logprobs.tokens), [top is None for top in logprobs.top_logprobs]) == (3, [True, True, False])


async def test_response_format_and_tools(client):
    parsed = await client.chat.completions.parse(model="any", messages=CHAT, response_format=Verdict)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    tools = [openai.pydantic_function_tool(Verdict)]
    async with client.chat.completions.stream(
        model="any", messages=CHAT, tools=tools, tool_choice="required"
    ) as stream:
        (choice,) = (await stream.get_final_completion()).choices
    assert choice.finish_reason == "tool_calls" and isinstance(
        choice.message.tool_calls[0].function.parsed_arguments, Verdict
    )


async def test_streaming_is_real_and_closing_cancels(engine, client):
    with slowed(engine):
        stream = await client.chat.completions.create(**ENDLESS, stream=True)
        await anext(stream)
        assert engine.stats().running == 1
        await stream.close()
        with pytest.raises(openai.APITimeoutError):
            await client.chat.completions.create(**ENDLESS, timeout=0.05)
        await emptied(engine)
    assert engine.stats().cancelled == 2


async def test_errors_have_openais_types(tiny):
    async with headrace.AsyncEngine(tiny, max_queued=1, when_full="reject", max_context=64) as engine:
        client = headrace.openai_client(engine)
        with pytest.raises(openai.BadRequestError) as refusal:
            await client.completions.create(model="any", prompt=[5] * 99, stream=True)
        assert refusal.value.code == "context_length_exceeded"
        with pytest.raises(openai.NotFoundError):
            await client.moderations.create(input="x")
        with pytest.raises(openai.BadRequestError, match="generate"):
            await client.embeddings.create(model="any", input="x")
        with paused(engine) as held:
            streams = [await engine.submit("x")]
            await until(held.is_set)
            streams.append(await engine.submit("x"))
            with pytest.raises(openai.RateLimitError):
                await client.chat.completions.create(**ENDLESS)
    with pytest.raises(openai.InternalServerError, match="closed"):
        await client.chat.completions.create(**ENDLESS)


async def test_a_pydantic_ai_agent_runs_with_a_tool_and_typed_output(client):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    asked = []

    def weather(city: Literal["Oslo", "Lima"]) -> str:
        """Tells the weather."""
        asked.append(city)
        return "rain"

    agent = Agent(
        OpenAIChatModel("any", provider=OpenAIProvider(openai_client=client)), tools=[weather], output_type=Verdict
    )
    # A random model picks the tool or the final answer by chance, so some of these runs use both.
    results = await asyncio.gather(
        *(agent.run("How is it?", model_settings={"seed": n, "temperature": 50}) for n in range(12))
    )
    assert asked and all(isinstance(result.output, Verdict) for result in results)


async def test_langchains_chat_model_runs(engine, client):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(
        model="any",
        api_key="unused",
        async_client=client.chat.completions,
        root_async_client=client,
        temperature=0,
        max_tokens=40,
    )
    expected = await engine.generate(CHAT, temperature=0, max_tokens=40)
    assert (await model.ainvoke("Hello")).content == expected.text
    assert "".join([chunk.content async for chunk in model.astream("Hello")]) == expected.text
    assert isinstance(await model.with_structured_output(Verdict).ainvoke("Hello"), Verdict)


async def test_the_docs_client_snippets_send_nothing_over_a_network(tiny, monkeypatch):
    attempts = []

    def refuse(_, request):
        attempts.append(str(request.url))
        raise AssertionError("a request was about to leave the process")

    for library in (httpx, httpx2):
        monkeypatch.setattr(library.HTTPTransport, "handle_request", refuse)
        monkeypatch.setattr(library.AsyncHTTPTransport, "handle_async_request", refuse)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")  # with a key, a library's own default client would try to send
    monkeypatch.setenv("OPENAI_BASE_URL", "http://openai.invalid/v1")
    import agents.tracing
    from agents.tracing.provider import DefaultTraceProvider

    monkeypatch.setattr("agents.tracing.setup.GLOBAL_TRACE_PROVIDER", DefaultTraceProvider())  # it exports nowhere
    async with AsyncEngine(tiny, max_context=64) as engine:
        given = {"headrace": headrace, "engine": engine, "chat": CHAT}
        for code in python_snippets(Path(__file__).parents[2] / "docs/integrations.md"):
            if "client" in code and "prometheus" not in code:
                program = compile(code, "integrations.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                if inspect.iscoroutine(running := eval(program, given)):
                    await running
        model, before = given["model"], engine.stats().finished
        for each in (model, model.bind(seed=1), model.model_copy(update={"use_responses_api": True})):
            each.invoke("Hi"), list(each.stream("Hi")), await each.ainvoke("Hi")
        await given["agent"].run("Hi", model_settings={"temperature": 0, "max_tokens": 9})
        short = agents.ModelSettings(extra_body={"regex": "a", "max_reasoning_tokens": 0})
        await agents.Runner.run(given["assistant"].clone(model_settings=short), "Hi")
        assert (attempts, engine.stats().finished - before) == ([], 11)
        assert isinstance(agents.trace("any"), agents.tracing.traces.NoOpTrace)


async def test_an_engine_has_one_series_however_many_collectors_are_asked_for(hybrid):
    registry = CollectorRegistry()
    async with AsyncEngine(hybrid) as engine:
        app = headrace.asgi_app(engine)
        for _ in range(2):
            registry.register(headrace.prometheus_collector(engine))
        series = [each.labels for family in registry.collect() for each in family.samples if "running" in each.name]
    assert app and series == [{"model": engine.model}]


async def test_prometheus_sees_counters_and_latencies(engine):
    registry = CollectorRegistry()
    registry.register(headrace.prometheus_collector(engine))
    await engine.generate_many(["a", "b"], max_tokens=5, ignore_eos=True)
    names = (
        "generated_tokens_total",
        "first_token_seconds_count",
        "between_tokens_seconds_count",
        "waiting",
        "kv_tokens_capacity",
    )
    values = [registry.get_sample_value(f"headrace_{name}", {"model": engine.model}) for name in names]
    assert values == [10, 2, 8, 0, engine.plan.kv_cache_tokens]


@pytest.mark.parametrize(
    "extra",
    [
        {"top_p": 0},
        {"modalities": ["text"]},
        {"prediction": {"type": "content", "content": "Hi"}},
        {"messages": [*CHAT, {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}, *CHAT]},
    ],
)
async def test_what_openais_api_takes_is_served(engine, extra):
    request = {"model": "any", "messages": CHAT, "max_tokens": 2, **extra}
    assert (await headrace.openai_client(engine).chat.completions.create(**request)).choices


async def test_functions_and_allowed_tools_choose_among_the_tools(engine):
    create = functools.partial(
        headrace.openai_client(engine).chat.completions.create, model="any", messages=CHAT, max_tokens=99
    )
    old = (await create(functions=[{"name": "a"}, {"name": "b"}], function_call={"name": "b"})).choices[0]
    assert (old.finish_reason, old.message.function_call.name) == ("function_call", "b")
    tools = [{"type": "function", "function": {"name": name}} for name in "abc"]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[2:]}}
    assert (await create(tools=tools, tool_choice=allowed)).choices[0].message.tool_calls[0].function.name == "c"


async def test_reasoning_effort_reaches_the_template(tiny):
    template = "{{ messages[0].content }}{{ 'x' * 9 if reasoning_effort == 'high' and enable_thinking }}"
    async with AsyncEngine(tiny, chat_template=template) as engine:
        create = functools.partial(
            headrace.openai_client(engine).chat.completions.create, model="any", messages=CHAT, max_tokens=1
        )
        low, high = [(await create(reasoning_effort=effort)).usage.prompt_tokens for effort in ("low", "high")]
    assert high == low + 9


async def test_bytes_and_offsets_follow_the_text_through_split_characters(tiny):
    text = "A 🦒 ate é."
    async with AsyncEngine(tiny, device="cpu", speculation="off") as engine:
        client = headrace.openai_client(engine)
        with saying(engine, await engine.tokenize(text + "<|im_end|>")):
            chat = (await client.chat.completions.create(model="any", messages=CHAT, logprobs=True)).choices[0]
        echo = (await client.completions.create(model="any", prompt=text, echo=True, logprobs=2, max_tokens=0)).choices[
            0
        ]
    assert bytes(byte for entry in chat.logprobs.content for byte in entry.bytes) == text.encode()
    assert (echo.logprobs.tokens[-1], echo.logprobs.text_offset[-1]) == (".", len(text) - 1)
    assert [len(top or ()) for top in echo.logprobs.top_logprobs] == [0] + [2] * (len(echo.logprobs.tokens) - 1)


async def test_an_endpoint_may_return_a_completion(engine):
    app = fastapi.FastAPI()

    @app.get("/plain")
    async def plain():
        return await engine.generate("The", max_tokens=2, seed=0)

    @app.get("/typed")
    async def typed() -> headrace.Completion:
        return await plain()

    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://app") as client:
        texts = [(await client.get(path)).json()["text"] for path in ("/plain", "/typed")]
    assert texts == [(await plain()).text] * 2 and app.openapi()


async def test_two_engines_share_a_prometheus_registry(hybrid):
    registry = CollectorRegistry()
    async with AsyncEngine(hybrid) as first, AsyncEngine(hybrid) as second:
        for engine in (first, second):
            registry.register(headrace.prometheus_collector(engine))
        await second.generate("The", max_tokens=1)
        labels = ({"model": first.model}, {"model": first.model, "engine": "2"})
        assert [registry.get_sample_value("headrace_finished_total", each) for each in labels] == [0, 1]


@pytest.mark.parametrize(
    "form", [lambda table: table, pyarrow.Table.to_pandas, lambda table: {"prompt": table["prompt"].to_numpy()}]
)
async def test_the_ray_class_takes_each_kind_of_batch(tiny, form):
    batch = form(pyarrow.table({"prompt": [CHAT, CHAT]}))
    result = await headrace.RayGenerator(tiny, {"max_tokens": 2, "ignore_eos": True})(batch)
    assert type(result) is type(batch)
    assert pyarrow.table(result).select(["completion_tokens", "error"]).to_pydict() == {
        "completion_tokens": [2, 2],
        "error": ["", ""],
    }
