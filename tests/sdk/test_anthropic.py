"""Anthropic's own client, and the frameworks on top of it, are the judges of the Messages API."""

import asyncio
import base64
import contextlib
import io

import anthropic
import pydantic
import pytest
from PIL import Image

import headrace
from headrace import AsyncEngine, Engine, ToolCall
from headrace.testing import scripted_engine
from tests.sdk.test_http import CHAT, events_of, http, serving
from tests.support import emptied, slowed, until

ASK = {"model": "any", "max_tokens": 200, "messages": CHAT}
FORECAST = {
    "name": "forecast",
    "description": "Tells the weather.",
    "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


class Weather(pydantic.BaseModel):
    city: str
    degrees: int


def call(city):
    return ToolCall(id="", name="forecast", arguments={"city": city})


@contextlib.asynccontextmanager
async def client_for(engine, key="unused", **options):
    async with (
        serving(headrace.asgi_app(engine, **options)) as url,
        anthropic.AsyncAnthropic(base_url=url, api_key=key, max_retries=0, http_client=http(url)) as client,
    ):
        yield client


async def whole(client, **request):
    return await client.messages.create(**ASK | request)


async def streamed(client, **request):
    async with client.messages.stream(**ASK | request) as stream:
        return await stream.get_final_message()


both_ways = pytest.mark.parametrize("ask", [whole, streamed])


def blocks(message):
    """Also checks the message against the client's own types, which it builds without validating."""
    anthropic.types.Message.model_validate(message.to_dict(warnings=False))
    names = ("type", "text", "thinking", "name", "input")
    return [tuple(getattr(each, name) for name in names if hasattr(each, name)) for each in message.content]


@both_ways
async def test_a_message_is_what_the_engine_generates(engine, ask):
    system = "Answer in one line, and be kind about it. " * 3
    chat = [{"role": "system", "content": system}, *CHAT]
    request = {"system": [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}], "max_tokens": 12}
    async with client_for(engine) as client:
        first, again = [await ask(client, **request, extra_body={"temperature": 0}) for _ in range(2)]
        counted = await client.messages.count_tokens(model="any", messages=CHAT, system=system)
    expected = await engine.generate(chat, temperature=0, max_tokens=12)
    assert blocks(first) == blocks(again) == [("text", expected.text)] and first.stop_reason == "max_tokens"
    assert first.usage.input_tokens == counted.input_tokens == expected.usage.prompt_tokens
    assert (first.usage.output_tokens, first.usage.cache_read_input_tokens) == (12, 0)
    assert again.usage.cache_read_input_tokens > again.usage.input_tokens
    assert again.usage.cache_read_input_tokens + again.usage.input_tokens == counted.input_tokens


@both_ways
async def test_each_way_to_end_has_its_stop_reason(ask):
    async with scripted_engine(lambda request: "One. Two. Three.") as engine, client_for(engine) as client:
        ends = [await ask(client, **each) for each in ({}, {"stop_sequences": ["x", " Two"]}, {"max_tokens": 2})]
    assert [(each.stop_reason, each.stop_sequence) for each in ends] == [
        ("end_turn", None), ("stop_sequence", " Two"), ("max_tokens", None),
    ]  # fmt: skip
    assert blocks(ends[1]) == [("text", "One.")]


@both_ways
async def test_thinking_text_and_calls_are_blocks_that_can_be_sent_back(ask):
    replies = [["<think>Two cities.</think>", "I'll look.", call("Oslo"), call('"Zürich"\n')], "Cold."]
    request = {"tools": [FORECAST], "thinking": {"type": "enabled", "budget_tokens": 100}}
    async with scripted_engine(replies) as engine, client_for(engine) as client:
        first = await ask(client, **request)
        ids = [each.id for each in first.content[2:]]
        results = [
            {"type": "tool_result", "tool_use_id": ids[0], "content": [{"type": "text", "text": "3"}]},
            {"type": "tool_result", "tool_use_id": ids[1], "content": "unknown", "is_error": True},
            {"type": "text", "text": "Well?"},
        ]
        turns = [*CHAT, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
        last = await ask(client, **request, messages=turns)
    assert blocks(first) == [
        ("thinking", "Two cities."), ("text", "I'll look."),
        ("tool_use", "forecast", {"city": "Oslo"}), ("tool_use", "forecast", {"city": '"Zürich"\n'}),
    ]  # fmt: skip
    assert first.stop_reason == "tool_use" and len(set(ids)) == 2 and blocks(last) == [("text", "Cold.")]
    _, assistant, *rest = engine.requests[1].prompt
    assert assistant["reasoning_content"] == "Two cities." and [each["id"] for each in assistant["tool_calls"]] == ids
    assert [(each["role"], each["content"]) for each in rest] == [
        ("tool", "3"), ("tool", "Error: unknown"), ("user", "Well?"),
    ]  # fmt: skip


async def test_events_come_in_anthropics_order():
    engine = scripted_engine([["Hi", call("Oslo")]])
    async with engine, serving(headrace.asgi_app(engine)) as url, http(url) as client:
        response = await client.post("/v1/messages", json=ASK | {"stream": True, "tools": [FORECAST]})
    kinds = [(each["type"], each.get("index")) for each in events_of(response)]
    parts = [(f"content_block_{step}", index) for index in (0, 1) for step in ("start", "delta", "stop")]
    assert list(dict.fromkeys(kinds)) == [
        ("message_start", None),
        *parts,
        ("message_delta", None),
        ("message_stop", None),
    ]
    assert response.text.count("event: ") == len(kinds)


async def test_a_forced_tool_and_an_output_format_hold_on_a_random_model(engine):
    only_oslo = FORECAST | {"input_schema": {"type": "object", "properties": {"city": {"const": "Oslo"}}}}
    only_oslo["input_schema"] |= {"required": ["city"], "additionalProperties": False}
    choice = {"type": "tool", "name": "forecast", "disable_parallel_tool_use": True}
    async with client_for(engine) as client:
        forced = await whole(client, tools=[only_oslo], tool_choice=choice)
        shaped = await whole(client, output_config={"format": {"type": "json_schema", "schema": {"enum": ["yes"]}}})
    assert blocks(forced) == [("tool_use", "forecast", {"city": "Oslo"})]
    assert blocks(shaped) == [("text", '"yes"')]


async def test_a_last_assistant_message_is_continued(engine):
    chat = [*CHAT, {"role": "assistant", "content": "Good mor"}]
    expected = await engine.generate(chat, continue_final_message=True, temperature=0, max_tokens=6)
    async with client_for(engine) as client:
        message = await whole(client, messages=chat, max_tokens=6, extra_body={"temperature": 0})
    assert blocks(message) == [("text", expected.text)]


async def test_an_image_is_seen_as_the_engine_sees_it(seeing):
    picture = Image.effect_mandelbrot((64, 48), (-2, -1, 1, 1), 20)
    picture.save(file := io.BytesIO(), "PNG")
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file.getvalue()).decode()}

    def chat(image):
        return [{"role": "user", "content": [{"type": "image", **image}, {"type": "text", "text": "What is it?"}]}]

    async with AsyncEngine(seeing("smolvlm"), device="cpu") as engine, client_for(engine) as client:
        expected = await engine.generate(chat({"image": picture}), temperature=0, max_tokens=8)
        message = await whole(client, messages=chat({"source": source}), max_tokens=8, extra_body={"temperature": 0})
        counted = await client.messages.count_tokens(model="any", messages=chat({"source": source}))
        with pytest.raises(anthropic.BadRequestError):  # a client must not make the server read a file
            await whole(client, messages=chat({"source": {"type": "url", "url": __file__}}))
    assert blocks(message) == [("text", expected.text)] and counted.input_tokens == expected.usage.prompt_tokens


def user(*content):
    return {"messages": [{"role": "user", "content": list(content)}]}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "role"),
        (user({"type": "text"}), "messages[0].content[0]"),
        (user({"type": "search_result"}), "'search_result'"),
        (user({"type": "document", "source": {"type": "base64"}}), "PDF"),
        (user({"type": "image", "source": {"type": "file"}}), "keeps no files"),
        (user({"type": "text", "text": "x" * 9000}), "8,192"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "input_schema"),
        ({"tool_choice": {"type": "tool"}, "tools": [FORECAST]}, "needs the name"),
        ({"tool_choice": {"type": "any"}}, "needs tools"),
        ({"mcp_servers": [{}]}, "mcp_servers is not supported"),
        ({"temprature": 1}, "temperature"),
    ],
)
async def test_a_bad_request_is_refused_in_anthropics_form(engine, change, cause):
    async with serving(headrace.asgi_app(engine)) as url, http(url) as client:
        for stream in (False, True):
            response = await client.post("/v1/messages", json=ASK | change | {"stream": stream})
            refusal = anthropic.types.ErrorResponse.model_validate(response.json()).error
            assert (response.status_code, refusal.type) == (400, "invalid_request_error") and cause in refusal.message


async def test_a_key_is_taken_from_x_api_key_and_models_are_listed():
    async with scripted_engine(["Hi"]) as engine, client_for({"assistant": engine}, "wrong", api_key="right") as client:
        with pytest.raises(anthropic.AuthenticationError) as refused:
            await whole(client)
        assert refused.value.body["error"]["type"] == "authentication_error"
        client = client.with_options(api_key="right")
        assert (await whole(client)).model == "assistant"
        assert [each.id async for each in client.models.list()] == ["assistant"]
        with pytest.raises(anthropic.NotFoundError):
            await client.models.retrieve("another")


async def test_leaving_a_stream_cancels_its_request_and_a_closing_engine_ends_one_with_an_error(engine):
    endless = ASK | {"max_tokens": 8000, "extra_body": {"ignore_eos": True}}
    async with client_for(engine) as client:
        with slowed(engine):
            async with client.messages.stream(**endless) as stream:
                await anext(stream.text_stream)
            await emptied(engine)
            assert engine.stats().cancelled == 1
            reading = asyncio.ensure_future(streamed(client, **endless))
            await until(lambda: engine.stats().running)
            await engine.aclose()
        with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
            await reading


async def test_the_clients_in_process_need_no_socket(tiny):
    async with scripted_engine(["One", "Two"]) as engine:
        client = headrace.anthropic_client(engine)
        assert [blocks(await ask(client)) for ask in (whole, streamed)] == [[("text", "One")], [("text", "Two")]]

    def blocking():
        with Engine(tiny, device="cpu") as engine:
            client = headrace.anthropic_client(engine, blocking=True)
            with client.messages.stream(**ASK | {"max_tokens": 5}, extra_body={"temperature": 0}) as stream:
                assert "".join(stream.text_stream) == engine.generate(CHAT, temperature=0, max_tokens=5).text

    await asyncio.to_thread(blocking)


@pytest.mark.parametrize("streams", [False, True])
async def test_a_pydantic_ai_agent_calls_a_tool_and_gives_typed_output(streams):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    def forecast(city: str) -> int:
        return len(city)

    replies = [call("Oslo"), ToolCall(id="", name="final_result", arguments={"city": "Oslo", "degrees": 4})]
    async with scripted_engine(replies) as engine, client_for(engine) as client:
        model = AnthropicModel("any", provider=AnthropicProvider(anthropic_client=client))
        agent = Agent(model, instructions="Be exact.", tools=[forecast], output_type=Weather)
        if streams:
            async with agent.run_stream("How warm is Oslo?") as run:
                output = await run.get_output()
        else:
            output = (await agent.run("How warm is Oslo?")).output
    assert output == Weather(city="Oslo", degrees=4)
    first, *_, last = engine.requests[1].prompt
    assert (first["content"], last["role"], last["content"]) == ("Be exact.", "tool", "4")


async def test_langchain_calls_tools_streams_and_counts(monkeypatch):
    from langchain_anthropic import ChatAnthropic

    monkeypatch.setenv("NO_PROXY", "*")
    replies = [call("Oslo"), "It is cold.", ToolCall(id="", name="Weather", arguments={"city": "Oslo", "degrees": 4})]
    async with scripted_engine(replies) as engine, serving(headrace.asgi_app(engine)) as url:
        model = ChatAnthropic(model="any", base_url=url, api_key="unused", max_retries=0, max_tokens=200)
        asked = await model.bind_tools([FORECAST]).ainvoke("How warm is Oslo?")
        (made,) = asked.tool_calls
        turns = [("user", "How warm?"), asked, {"role": "tool", "tool_call_id": made["id"], "content": "4"}]
        first, *rest = [each async for each in model.bind_tools([FORECAST]).astream(turns)]
        typed = await model.with_structured_output(Weather).ainvoke("As data, please.")
    answer = sum(rest, first)
    assert (
        made["args"] == {"city": "Oslo"} and answer.text == "It is cold." and typed == Weather(city="Oslo", degrees=4)
    )
    assert answer.usage_metadata["input_tokens"] > 0 and answer.usage_metadata["output_tokens"] > 0
