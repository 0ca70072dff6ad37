"""The ASGI app on real sockets, as the clients that people use see it."""

import asyncio
import contextlib
import json
import os
import resource
import signal
import socket
import subprocess
import sys
from typing import Literal

import fastapi
import httpx2
import numpy
import openai
import pydantic
import pytest
import uvicorn
from openai.types.responses import Response, ResponseStreamEvent

import headrace
from headrace import AsyncEngine, Engine, InvalidConfig
from headrace.sdk.cli import main
from tests.models.encoders import save_pooled
from tests.support import emptied, paused, saying, slowed, until

CHAT = [{"role": "user", "content": "Hello"}]
ENDLESS = {"messages": CHAT, "ignore_eos": True, "max_tokens": 8000}
FORECAST = {
    "type": "function",
    "name": "forecast",
    "parameters": {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]},
}


class Verdict(pydantic.BaseModel):
    mood: Literal["glad", "sad"]


@contextlib.asynccontextmanager
async def serving(app):
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None))
        task = asyncio.ensure_future(server.serve([listener]))
        await until(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await task


@pytest.fixture
async def url(engine):
    async with serving(headrace.asgi_app(engine)) as address:
        yield address


def http(url, **options):
    return httpx2.AsyncClient(base_url=url, trust_env=False, **options)


def client_of(url, key="unused"):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=http(url))


@pytest.fixture
async def client(url):
    async with client_of(url) as opened:
        yield opened


async def send_raw(url, body):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
    content = json.dumps(body).encode()
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nhost: a\r\nconnection: close\r\ncontent-length: {len(content)}\r\n\r\n"
    )
    writer.write(head.encode() + content)
    return reader, writer


async def test_a_mounted_app_shares_the_engine_with_its_host(engine):
    app = fastapi.FastAPI()
    app.mount("/llm", headrace.asgi_app(engine))
    app.mount("/v1", headrace.asgi_app(engine))

    @app.get("/own")
    async def own():
        return (await engine.generate(CHAT, temperature=0, max_tokens=9)).text

    async with serving(app) as url, http(url) as plain:
        expected = (await plain.get("/own")).json()
        for root in (f"{url}/llm", url):
            create = client_of(root).chat.completions.create
            whole = await create(model="any", messages=CHAT, temperature=0, max_tokens=9)
            chunks = await create(model="any", messages=CHAT, temperature=0, max_tokens=9, stream=True)
            assert whole.choices[0].message.content == expected
            assert "".join([chunk.choices[0].delta.content or "" async for chunk in chunks]) == expected


async def test_an_app_that_runs_by_itself_starts_and_closes_its_engine(tiny):
    engine = AsyncEngine(tiny, device="cpu")
    async with serving(headrace.asgi_app(engine)) as url:
        assert (await client_of(url).models.retrieve(engine.model)).id == engine.model
        assert engine.state == "running"
    assert engine.state == "closed"


async def test_the_key_guards_every_route_but_health(engine):
    async with serving(headrace.asgi_app(engine, api_key="sésame")) as url, http(url) as plain:
        for path in ("/v1/models", "/metrics", "/v1/chat/completions", "/nowhere", "/health/../v1/models"):
            for header in ({}, {"authorization": "Bearer sesame"}, {"authorization": "Basic sésame".encode()}):
                response = await plain.request("POST" if "chat" in path else "GET", path, headers=header)
                assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
        assert (await plain.get("/health")).status_code == 200
        metrics = await plain.get("/metrics", headers={"authorization": "Bearer sésame".encode()})
        assert "headrace_generated_tokens_total" in metrics.text
        await engine.drain()
        assert (await plain.get("/health")).status_code == 503
    with pytest.raises(InvalidConfig, match="not empty"):
        headrace.asgi_app(engine, api_key="")


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("chat/completions", b"{", "not valid JSON"),
        ("chat/completions", b"[" * 100_000, "not valid JSON"),
        ("chat/completions", b"[]", "a JSON object"),
        ("chat/completions", {"messages": CHAT, "chat_template": "{{ 1 }}"}, "unknown option 'chat_template'"),
        ("chat/completions", {"messages": [{"role": "user", "content": "\ud800"}]}, "surrogate"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ("chat/completions", {"messages": CHAT, "stream": True, "regex": "("}, "can't be enforced"),
        ("completions", {"prompt": ["a", "x" * 9000], "stream": True}, "max_context"),
        ("responses", {"input": "a", "previous_response_id": "resp_1"}, "keeps no state"),
        ("responses", {"input": "a", "tools": [{"type": "web_search"}], "stream": True}, "only tools here"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "only text"),
        ("embeddings", {"input": "a"}, "Use generate"),
        ("rerank", {"query": "a", "documents": []}, "list of 1 to"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_request_gets_openais_error_before_any_stream(engine, url, path, body, message):
    async with http(url) as plain:
        response = await plain.post(f"/v1/{path}", content=body if isinstance(body, bytes) else json.dumps(body))
    assert (response.status_code, response.headers["content-type"]) == (400, "application/json")
    assert message in response.json()["error"]["message"]
    await emptied(engine)


async def test_no_field_of_any_type_is_a_server_error(engine):
    fields = {
        "chat/completions": "messages n stream_options response_format tools tool_choice functions function_call "
        "reasoning_effort chat_template_kwargs logit_bias stop model best_of grammar bad_words allowed_token_ids",
        "completions": "prompt logprobs echo",
        "responses": "input instructions tools tool_choice text reasoning include truncation max_output_tokens",
    }
    odd = [7, -1.5, "x", [], [None], [[]], [{}], {}, {"type": {}}, [{"type": "reasoning", "content": [3]}]]
    transport = httpx2.ASGITransport(headrace.asgi_app(engine))
    async with http("http://app", transport=transport) as plain:
        for path, names in fields.items():
            usual = {
                "chat/completions": {"messages": CHAT, "max_tokens": 1},
                "completions": {"prompt": "a", "max_tokens": 1},
                "responses": {"input": "a", "max_output_tokens": 1},
            }[path]
            for name in names.split():
                for value in odd:
                    response = await plain.post(f"/v1/{path}", json=usual | {name: value})
                    assert response.status_code in (200, 400), (path, name, value)


async def test_a_body_past_the_limit_is_refused_whether_or_not_it_says_so(url):
    async def pieces():
        for _ in range(33):
            yield b" " * 2**20

    async with http(url) as plain:
        for content in (b" " * (2**25 + 1), pieces()):
            response = await plain.post("/v1/completions", content=content)
            assert response.status_code == 413 and "32 MiB" in response.json()["error"]["message"].replace(".0", "")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_frees_its_request(engine, url, stream):
    with slowed(engine):
        _, writer = await send_raw(url, ENDLESS | {"stream": stream, "n": 2})
        await until(lambda: engine.stats().running == 2)
        writer.close()
        await emptied(engine)
    assert engine.stats().cancelled == 2


async def test_a_client_that_does_not_read_holds_up_nobody(engine, url, client):
    _, writer = await send_raw(url, ENDLESS | {"stream": True, "top_logprobs": 20, "max_tokens": 5000})
    await until(lambda: engine.stats().finished == 1)
    assert (await client.chat.completions.create(model="any", messages=CHAT, max_tokens=3)).choices
    writer.close()


async def test_a_thousand_connections_at_once_all_get_their_answer(engine, url):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    with paused(engine):
        connections = [await send_raw(url, ENDLESS | {"max_tokens": 3, "stream": n % 2}) for n in range(1000)]
        await until(lambda: engine.stats().waiting + engine.stats().running >= 1000)
    for reader, writer in connections:
        assert b'"finish_reason": "length"' in await reader.read()
        writer.close()
    assert engine.stats().finished == 1000


async def test_responses_have_reasoning_text_and_calls_whole_or_streamed(tiny):
    said = (
        '<think>Cold?</think>Let me see.<tool_call>\n{"name": "forecast", "arguments": {"city": "Oslo"}}\n</tool_call>'
    )
    request = {"model": "any", "input": "Hello", "tools": [FORECAST], "temperature": 0}
    async with AsyncEngine(tiny, device="cpu", speculation="off") as engine:
        client, tokens = headrace.openai_client(engine), await engine.tokenize(said + "<|im_end|>")
        with saying(engine, tokens):
            whole = await client.responses.create(**request)
        with saying(engine, tokens):
            async with client.responses.stream(**request) as stream:
                events = [event async for event in stream]
                streamed = await stream.get_final_response()
        Response.model_validate(whole.to_dict())
        for event in events:
            pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict(warnings=False))
        for response in (whole, streamed):
            thought, _, call = response.output
            assert (thought.content[0].text, response.output_text) == ("Cold?", "Let me see.")
            assert (call.name, json.loads(call.arguments), response.status) == (
                "forecast",
                {"city": "Oslo"},
                "completed",
            )
        assert [event.sequence_number for event in events] == list(range(len(events)))

        result = {"type": "function_call_output", "call_id": whole.output[2].call_id, "output": "snow"}
        items = [*CHAT, *(item.to_dict() for item in whole.output), result]
        second = await client.responses.create(
            **request | {"input": items, "instructions": "Hi", "max_output_tokens": 0}
        )
        call = {"id": result["call_id"], "function": {"name": "forecast", "arguments": {"city": "Oslo"}}}
        turn = {"role": "assistant", "content": "Let me see.", "reasoning_content": "Cold?", "tool_calls": [call]}
        chat = [{"role": "system", "content": "Hi"}, *CHAT, turn, {"role": "tool", "content": "snow"}]
        assert second.usage.input_tokens == len(await engine.tokenize(chat, tools=[FORECAST]))
        assert (second.status, second.incomplete_details.reason) == ("incomplete", "max_output_tokens")


async def test_a_response_that_fails_midway_says_so_in_its_stream(engine, client):
    with slowed(engine, 0.05):
        options = {"extra_body": {"timeout": 0.3, "ignore_eos": True}}
        events = [event async for event in await client.responses.create(model="a", input="a", stream=True, **options)]
    assert events[-1].type == "response.failed" and "timeout" in events[-1].response.error.message


@pytest.mark.parametrize("streamed", [False, True])
async def test_the_agents_sdk_calls_a_tool_and_gets_typed_output(client, streamed):
    import agents

    asked = []

    @agents.function_tool
    def forecast(city: Literal["Oslo"]) -> str:
        asked.append(city)
        return "snow"

    agents.set_tracing_disabled(True)
    settings = agents.ModelSettings(tool_choice="required", temperature=0)
    model = agents.OpenAIResponsesModel("any", client)
    agent = agents.Agent(
        "a", model=model, tools=[forecast], model_settings=settings, tool_use_behavior="stop_on_first_tool"
    )
    judge = agents.Agent("b", model=model, output_type=Verdict, model_settings=agents.ModelSettings(max_tokens=64))
    history = "Hello"
    for each in (agent, judge):
        result = agents.Runner.run_streamed(each, history) if streamed else await agents.Runner.run(each, history)
        assert not streamed or [event async for event in result.stream_events()]
        history = result.to_input_list()
    assert asked == ["Oslo"] and isinstance(result.final_output, Verdict)


async def test_pydantic_ai_and_langchain_run_over_either_api(url, client):
    from langchain_openai import ChatOpenAI
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    for kind in (OpenAIChatModel, OpenAIResponsesModel):
        agent = Agent(kind("any", provider=OpenAIProvider(openai_client=client)), output_type=Verdict)
        assert isinstance((await agent.run("Hello", model_settings={"max_tokens": 200})).output, Verdict)
    for responses in (False, True):
        model = ChatOpenAI(
            base_url=f"{url}/v1", api_key="a", http_async_client=http(url), use_responses_api=responses, max_tokens=64
        )
        assert isinstance(await model.with_structured_output(Verdict).ainvoke("Hello"), Verdict)
        assert [chunk async for chunk in model.astream("Hello")]


async def test_embeddings_and_reranking_are_the_engines_own(tmp_path):
    texts = [f"dog {n}" for n in range(40)]
    async with (
        AsyncEngine(save_pooled("bert", tmp_path / "embed"), device="cpu") as embedder,
        serving(headrace.asgi_app(embedder)) as url,
    ):
        create, expected = client_of(url).embeddings.create, await embedder.embed(texts)
        for options in ({}, {"encoding_format": "float"}):
            response = await create(model="any", input=texts, **options)
            assert numpy.array_equal(numpy.float32([each.embedding for each in response.data]), expected)
        ids = await embedder.tokenize(texts[0])
        response = await create(model="any", input=ids, dimensions=8)
        assert (len(response.data[0].embedding), response.usage.prompt_tokens) == (8, len(ids))
    async with (
        AsyncEngine(save_pooled("bert", tmp_path / "rerank", reranks=True), device="cpu") as reranker,
        serving(headrace.asgi_app(reranker)) as url,
        http(url) as plain,
    ):
        response = await plain.post("/v1/rerank", json={"query": "a", "documents": texts, "top_n": 3})
        assert response.json()["results"] == [
            {"index": each.index, "relevance_score": each.score, "document": {"text": texts[each.index]}}
            for each in await reranker.rerank("a", texts, top_n=3)
        ]


def test_the_blocking_client_streams_times_out_and_frees_its_requests(tiny):
    with Engine(tiny, device="cpu") as engine:
        create = headrace.openai_client(engine, blocking=True).chat.completions.create
        request = {"model": "any", "messages": CHAT, "temperature": 0, "extra_body": {"ignore_eos": True}}
        expected = engine.generate(CHAT, temperature=0, max_tokens=9, ignore_eos=True).text
        assert create(**request, max_tokens=9).choices[0].message.content == expected
        chunks = create(**request, max_tokens=9, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
        with slowed(engine):
            with create(**request, stream=True) as stream:
                next(stream)
            with pytest.raises(openai.APITimeoutError):
                create(**request, timeout=0.05)
            engine.drain()
        assert engine.stats().cancelled == 2


async def test_serve_takes_a_key_and_drains_on_sigterm(tiny):
    command = [sys.executable, "-m", "headrace", "serve", tiny, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"HEADRACE_API_KEY": "k"}
    ) as server:
        try:
            url = server.stderr.readline().split()[-1].removesuffix("/v1")
            assert url.startswith("http://127.0.0.1:")
            with pytest.raises(openai.AuthenticationError):
                await client_of(url).models.list()
            request = {"model": "any", "messages": CHAT, "max_tokens": 3000, "extra_body": {"ignore_eos": True}}
            stream = await client_of(url, "k").chat.completions.create(**request, stream=True)
            server.send_signal(signal.SIGTERM)
            assert len([chunk async for chunk in stream]) == 3000
            assert server.wait(30) == 0
        finally:
            server.kill()


def test_serve_warns_of_a_wide_address_without_a_key(monkeypatch, capsys):
    class Wide(socket.socket):
        def getsockname(self):
            return "0.0.0.0", 8000

    monkeypatch.setattr("headrace.sdk.cli.serve._listen", lambda host, port: Wide())
    for flags, warns in (([], True), (["--api-key", "k"], False)):
        with pytest.raises(SystemExit):
            main(["serve", "./nowhere", "--host", "0.0.0.0", *flags])
        assert ("anyone who can reach" in capsys.readouterr().err) == warns
