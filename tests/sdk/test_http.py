"""These tests call the ASGI app as clients do, most of them over real sockets."""

import asyncio
import contextlib
import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
from typing import Literal
from unittest import mock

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
from headrace.sdk.protocols.openai import completions_input
from headrace.sdk.protocols.openai.completions_output import ChatCompletionWriter
from headrace.sdk.protocols.openai.responses_output import ResponseWriter
from tests.models.encoders import save_pooled
from tests.support import before_forward, emptied, paused, saying, slowed, until

CHAT = [{"role": "user", "content": "Hello"}]
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:,"}}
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


def in_process(engine):
    return http("http://app", transport=httpx2.ASGITransport(headrace.asgi_app(engine)))


def events_of(response):
    data = re.findall("^data: (.*)", response.text, re.MULTILINE)
    return [each if each == "[DONE]" else json.loads(each) for each in data]


def logged_causes(caplog):
    errors = [record.exc_info[1] for record in caplog.records if record.name == "headrace" and record.exc_info]
    return [repr(error.__cause__) for error in errors]


async def send_raw(url, body):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
    content = json.dumps(body).encode()
    headers = f"host: localhost\r\nconnection: close\r\ncontent-length: {len(content)}"
    writer.write(f"POST /v1/chat/completions HTTP/1.1\r\n{headers}\r\n\r\n".encode() + content)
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
                assert response.headers["www-authenticate"] == "Bearer"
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
        ("chat/completions", {"messages": [{"role": "user", "content": [IMAGE_PART]}]}, "only text"),
        ("chat/completions", {"messages": CHAT, "stream": True, "regex": "("}, "can't be enforced"),
        ("completions", {"prompt": ["a", "x" * 9000], "stream": True}, "max_context"),
        ("completions", {"prompt": ["a", "b"], "n": 2049, "max_tokens": 0}, "at most 4,096"),
        ("chat/completions", {}, "missing required field `messages`"),
        ("chat/completions", {"messages": CHAT, "response_format": {"type": "yaml"}}, "response_format.type is"),
        ("chat/completions", {"messages": CHAT, "response_format": {"type": "\ud800"}}, "surrogate"),
        ("responses", {"input": [*CHAT, {"type": "reasoning", "summary": [3]}]}, "input[1].summary[0] is"),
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


USUAL_BODIES = {
    "chat/completions": {"messages": CHAT, "max_tokens": 1},
    "completions": {"prompt": "a", "max_tokens": 1},
    "responses": {"input": "a", "max_output_tokens": 1},
    "embeddings": {"input": "a"},
    "rerank": {"query": "a", "documents": ["b"]},
}
ODD_VALUES = [7, -1.5, "x", [], [None], [[]], [{}], {}, {"type": {}}, [{"type": "reasoning", "content": [3]}]]
ODD_VALUES += [{"allowed_tools": {"tools": 7}}, {"type": "allowed_tools", "tools": [7]}, [{"type": "custom"}]]
# The engine checks these fields after they are translated, so its errors use its own names for them.
ENGINE_NAMES = {
    "messages": "message|prompt",
    "instructions": "message 0",
    "input": "message|prompt|text",
    "documents": "text",
    "tools": "tool",
    "functions": "tool",
    "function_call": "tool_choice",
    "chat_template_kwargs": "template_kwargs",
    "max_output_tokens": "max_tokens",
    "prompt_name": "prompt named",
}


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("chat/completions", "messages n stream stream_options response_format tools tool_choice functions model"),
        ("chat/completions", "function_call reasoning_effort chat_template_kwargs logit_bias stop best_of modalities"),
        ("chat/completions", "grammar bad_words allowed_token_ids prompt_cache_key prompt_cache_options"),
        ("completions", "prompt logprobs echo suffix"),
        ("responses", "input instructions tools tool_choice text reasoning include truncation max_output_tokens n"),
        ("embeddings", "input dimensions encoding_format prompt_name truncate"),
        ("rerank", "query documents top_n return_documents"),
    ],
    ids=lambda value: value.split()[0],
)
async def test_a_field_of_any_type_is_served_or_refused_by_name(tiny, tmp_path, path, names):
    model = save_pooled("bert", tmp_path, reranks=path == "rerank") if path in ("embeddings", "rerank") else tiny
    async with AsyncEngine(model, device="cpu") as engine, in_process(engine) as plain:
        assert (await plain.post(f"/v1/{path}", json=USUAL_BODIES[path])).status_code == 200
        for name in names.split():
            for value in ODD_VALUES:
                response = await plain.post(f"/v1/{path}", json=USUAL_BODIES[path] | {name: value})
                if response.status_code == 200:
                    continue
                message = response.json()["error"]["message"]
                assert response.status_code == 400, (name, value, message)
                assert not re.search(r"[A-Z]\w+Error", message), "a crash was reported as the caller's mistake"
                assert re.search(rf"\b({name}|{ENGINE_NAMES.get(name, name)})|_{name}", message, re.IGNORECASE)


@pytest.mark.parametrize("bug", [KeyError("bug"), TypeError("bug"), ValueError("bug"), TimeoutError("bug")], ids=repr)
@pytest.mark.parametrize("place", [(completions_input, "_sampling_params"), (ChatCompletionWriter, "whole")])
async def test_our_own_bug_is_a_500_that_is_logged_with_its_cause(engine, caplog, place, bug):
    with mock.patch.object(*place, side_effect=bug):
        async with in_process(engine) as plain:
            response = await plain.post("/v1/chat/completions", json=USUAL_BODIES["chat/completions"])
        with pytest.raises(openai.InternalServerError):
            await headrace.openai_client(engine).chat.completions.create(model="a", messages=CHAT, max_tokens=1)
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert logged_causes(caplog) == [repr(bug)] * 2


@pytest.mark.parametrize(
    ("path", "writer"), [("chat/completions", ChatCompletionWriter), ("responses", ResponseWriter)]
)
async def test_our_own_bug_in_a_stream_is_its_last_event_and_frees_the_request(engine, caplog, path, writer):
    body = {"messages": CHAT} if path == "chat/completions" else {"input": "a"}
    with slowed(engine), mock.patch.object(writer, "add", side_effect=OSError("bug")):
        async with in_process(engine) as plain:
            response = await plain.post(f"/v1/{path}", json=body | {"stream": True, "ignore_eos": True})
        await emptied(engine)
    last = events_of(response)[-1]
    assert "OSError: bug" in last.get("response", last)["error"]["message"]
    assert (logged_causes(caplog), engine.stats().cancelled) == (["OSError('bug')"], 1)


async def test_each_failure_in_the_engine_has_its_status(engine, caplog):
    async def outcome(**options):
        request = {"prompt": [5, 6, 7], "ignore_eos": True, "max_tokens": 8000}
        response = await plain.post("/v1/completions", json=request | options)
        body = events_of(response)[-1] if options.get("stream") else response.json()
        return response.status_code, body["error"]["code"]

    def fail_on_the_prompt(spans):
        if any(span.tokens[-1] == 7 for span in spans):
            raise KeyError("bug")

    async with in_process(engine) as plain:
        assert await outcome(temperature=-1) == (400, "invalid_request")
        with slowed(engine):
            assert await outcome(timeout=0.05) == (408, "timeout")
        assert logged_causes(caplog) == []
        with before_forward(engine, fail_on_the_prompt):
            assert await outcome() == (500, "request_failed")
            assert await outcome(stream=True) == (200, "request_failed")
        assert "KeyError('bug')" in logged_causes(caplog)
        await engine.aclose()
        assert await outcome() == (503, "engine_closed")


async def test_an_unknown_model_or_route_is_a_404(engine):
    async with in_process(engine) as plain:
        for path, code in (("/v1/models/other", "model_not_found"), ("/v1/completions", "invalid_request")):
            response = await plain.get(path)
            assert (response.status_code, response.json()["error"]["code"]) == (404, code)


async def test_a_stream_ends_with_its_finish_reason_then_its_usage_then_done(engine):
    body = ENDLESS | {"max_tokens": 3, "stream": True}
    async with in_process(engine) as plain:
        for include_usage in (False, True):
            options = {"stream_options": {"include_usage": include_usage}}
            *chunks, done = events_of(await plain.post("/v1/chat/completions", json=body | options))
            choices = [chunk["choices"][0] for chunk in chunks[:3]]
            assert [choice["delta"].get("role") for choice in choices] == ["assistant", None, None]
            assert [choice["finish_reason"] for choice in choices] == [None, None, "length"]
            assert [chunk["usage"]["completion_tokens"] for chunk in chunks[3:]] == [3] * include_usage
            assert done == "[DONE]"


async def test_usage_counts_each_prompt_once_and_every_choice(engine, client):
    prompts, options = [[5] * 200, [6] * 7], {"model": "a", "extra_body": {"ignore_eos": True}}
    await engine.generate(prompts[0], max_tokens=1)
    cached = (await engine.generate(prompts[0], max_tokens=1)).usage.cached_tokens
    usage = (await client.completions.create(prompt=prompts, n=3, max_tokens=2, **options)).usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (207, 12, 219)
    assert usage.prompt_tokens_details.cached_tokens == cached > 0
    length = len(await engine.tokenize(CHAT))
    usage = (await client.responses.create(input=CHAT, max_output_tokens=2, **options)).usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (length, 2, length + 2)


async def test_a_body_at_the_limit_is_served_and_a_larger_one_is_refused_unread(engine):
    async def unreadable():
        raise AssertionError("the body was read")
        yield

    async with in_process(engine) as plain:
        content = json.dumps(USUAL_BODIES["completions"]).encode().ljust(2**25)
        assert (await plain.post("/v1/completions", content=content)).status_code == 200
        response = await plain.post("/v1/completions", content=unreadable(), headers={"content-length": f"{2**25 + 1}"})
        assert response.status_code == 413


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
