"""A reply says the same streamed and whole, wherever it is cut off."""

import itertools
import json
import random
import re

import httpx2
import pydantic
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent

import headrace
from headrace import AsyncEngine, Token, ToolCall, ToolCallDelta
from headrace.sdk.protocols.openai.calls import PartReader
from headrace.sdk.protocols.openai.tools import Tools
from tests.support import saying

CHAT = [{"role": "user", "content": "Hello"}]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
SAID = '<think>Hm</think>So<tool_call>\n{"name": "f", "arguments": {"input": "é\\n"}}\n</tool_call>ok'


@pytest.fixture
async def engine(tiny):
    async with AsyncEngine(tiny, device="cpu", speculation="off", threads=1) as started:
        yield started


@pytest.fixture
def post(engine):
    client = httpx2.AsyncClient(base_url="http://app", transport=httpx2.ASGITransport(headrace.asgi_app(engine)))

    async def post(route, said, **body):
        """Returns the body, or the events, with which the server answers when the model writes `said`."""
        with saying(engine, await engine.tokenize(said + "<|im_end|>")):
            response = await client.post(f"/v1/{route}", json={"temperature": 0, "seed": 0} | body)
        assert response.status_code == 200, response.text
        if not body.get("stream"):
            return response.json()
        return [json.loads(each) for each in re.findall(r"^data: (\{.*)", response.text, re.MULTILINE)]

    return post


def add_delta(total, delta):
    """Joins a chunk's delta to those before it, as OpenAI's guide to streaming describes."""
    for name, value in delta.items():
        if name == "tool_calls":
            for call in value:
                calls = total.setdefault(name, [])
                calls += [{}] * (call["index"] == len(calls))
                add_delta(calls[call.pop("index")], call)
        elif isinstance(value, dict):
            add_delta(total.setdefault(name, {}), value)
        elif value is not None:
            total[name] = total[name] + value if name in total else value


async def chat_both_ways(post, said, **body):
    whole = await post("chat/completions", said, messages=CHAT, **body)
    ChatCompletion.model_validate(whole)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = await post("chat/completions", said, messages=CHAT, **body, **options)
    streamed = {}
    for chunk in chunks:
        (choice,) = chunk["choices"]
        add_delta(streamed, {"message": choice.pop("delta")} | choice)
    (choice,) = whole["choices"]
    assert streamed["message"] == choice["message"] | {"content": choice["message"]["content"] or ""}
    assert streamed["finish_reason"] == choice["finish_reason"]
    assert streamed.get("logprobs", {"content": []}) == (choice["logprobs"] or {"content": []})
    for usage in (last["usage"], whole["usage"]):
        del usage["prompt_tokens_details"]  # the second request finds the first one's prompt cached
    assert last["usage"] == whole["usage"]
    return whole


async def response_both_ways(post, said, **body):
    whole = await post("responses", said, input=CHAT, **body)
    Response.model_validate(whole)
    events = await post("responses", said, input=CHAT, stream=True, **body)
    streamed, texts = events[-1]["response"], {}
    for event in events:
        EVENT.validate_python(event)
        if "delta" in event:
            texts[event["item_id"]] = texts.get(event["item_id"], "") + event["delta"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == streamed["output"]
    for item in streamed["output"]:
        text = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        assert texts.get(item["id"], "") == text
    for response in (whole, streamed):
        del response["id"], response["created_at"], response["usage"]["input_tokens_details"]
        for item in response["output"]:
            del item["id"]
    assert streamed == whole
    return whole


async def limits(engine, kind):
    """A custom tool differs from a function only from its input on."""
    first = 1 if kind == "function" else len(await engine.tokenize(SAID.partition("é")[0])) - 1
    return range(first, len(await engine.tokenize(SAID)) + 2)


@pytest.mark.parametrize("kind", ["function", "custom"])
async def test_a_chat_cut_off_at_any_token_is_the_same_streamed_or_whole(engine, post, kind):
    tools = [{"type": kind, kind: {"name": "f", "parameters": TEXT}}]
    field, calls = "arguments" if kind == "function" else "input", []
    for limit in await limits(engine, kind):
        reply = await chat_both_ways(post, SAID, tools=tools, max_tokens=limit, logprobs=True)
        message = reply["choices"][0]["message"]
        calls += [call[kind][field] for call in message.get("tool_calls", ())]
        assert "<tool_call>" not in (message["content"] or ""), "a call is in the text"
    expected = '{"input": "é\\n"}' if kind == "function" else "é\n"
    assert len(set(calls)) > 2 and all(expected.startswith(each.rstrip("\ufffd")) for each in calls)
    assert (calls[-1], message["content"], reply["choices"][0]["finish_reason"]) == (expected, "So\nok", "tool_calls")


@pytest.mark.parametrize(("kind", "item_type"), [("function", "function_call"), ("custom", "custom_tool_call")])
async def test_a_response_cut_off_at_any_token_is_the_same_streamed_or_whole(engine, post, kind, item_type):
    tools, statuses = [{"type": kind, "name": "f", "parameters": TEXT, "strict": True}], []
    for limit in [0, *await limits(engine, kind)]:
        reply = await response_both_ways(post, SAID, tools=tools, max_output_tokens=limit)
        statuses += [item["status"] for item in reply["output"] if item["type"] == item_type]
    assert [item["type"] for item in reply["output"]] == ["reasoning", "message", item_type, "message"]
    assert [item["content"][0]["text"] for item in reply["output"][1::2]] == ["So", "ok"]
    assert statuses == sorted(statuses, reverse=True) and set(statuses) == {"incomplete", "completed"}


async def test_a_call_cut_off_before_its_arguments_is_an_unfinished_call(engine, post):
    limit = len(await engine.tokenize(SAID.partition(' {"input"')[0]))
    reply = await chat_both_ways(
        post, SAID, tools=[{"type": "function", "function": {"name": "f", "parameters": TEXT}}], max_tokens=limit
    )
    message = reply["choices"][0]["message"]
    assert (message["content"], [call["function"] for call in message["tool_calls"]]) == (
        "So",
        [{"name": "f", "arguments": ""}],
    )


async def test_a_stop_token_that_is_not_special_has_no_logprob_either_way(engine, post):
    *kept, stop = await engine.tokenize("A dog!")
    reply = await chat_both_ways(post, "A dog!", logprobs=True, stop_token_ids=[stop])
    assert len(reply["choices"][0]["logprobs"]["content"]) == len(kept)


async def test_a_call_that_does_not_parse_is_only_text_in_a_whole_reply(post):
    said, tools = '{"name": "f", "arguments": {"input": oops}}', [{"type": "function", "function": {"name": "f"}}]
    chunks = await post("chat/completions", said, messages=CHAT, tools=tools, stream=True)
    assert any("tool_calls" in chunk["choices"][0]["delta"] for chunk in chunks)
    reply = await post("chat/completions", said, messages=CHAT, tools=tools)
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": said}


def test_a_custom_tools_input_is_decoded_however_it_is_split():
    tools, generator = Tools(), random.Random(0)
    tools.add_chat_tools([{"type": "custom", "name": "f"}])
    for _ in range(300):
        text = "".join(generator.choices('au"\\\n\t/é🦒{', k=12))
        arguments = generator.choice([{"input": text}, {"other": 1, "input": text}])
        spelled = json.dumps(arguments, ensure_ascii=generator.random() < 0.5, indent=generator.choice([None, 1]))
        cuts = [0, *sorted(generator.sample(range(len(spelled)), 12)), len(spelled)]
        tokens = [Token(id=0, tool_call_deltas=[ToolCallDelta(index=0, id="a", name="f")])]
        for start, end in itertools.pairwise(cuts):
            tokens.append(Token(id=0, tool_call_deltas=[ToolCallDelta(index=0, arguments=spelled[start:end])]))
        tokens[-1].tool_calls = [ToolCall(id="a", name="f", arguments=arguments)]
        assert "".join(piece.text for parts in map(PartReader(tools).read, tokens) for piece in parts.calls) == text


@pytest.mark.parametrize("name", ["f", "files.f"])
async def test_a_call_names_its_namespace_and_a_regex_holds_for_a_custom_tools_input(engine, name):
    custom = {"type": "custom", "name": "f", "format": {"type": "grammar", "syntax": "regex", "definition": "x[0-9]|y"}}
    tools = [
        {"type": "namespace", "name": "files", "description": "", "tools": [{"type": "function", "name": "g"}, custom]}
    ]
    create = headrace.openai_client(engine).responses.create
    options = {"tool_choice": {"type": "custom", "name": name}, "extra_body": {"max_reasoning_tokens": 0}}
    (call,) = (await create(model="a", input="Hi", tools=tools, **options)).output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "files", "f")
    assert re.fullmatch("x[0-9]|y", call.input)


async def test_the_agents_sdk_runs_a_custom_tool(engine):
    import agents

    given = []
    tool = agents.CustomTool(
        name="f", description="Edits.", on_invoke_tool=lambda _, text: given.append(text) or "done"
    )
    model = agents.OpenAIResponsesModel("any", headrace.openai_client(engine))
    agent = agents.Agent("a", model=model, tools=[tool], model_settings=agents.ModelSettings(temperature=0))
    with saying(engine, await engine.tokenize(f"{SAID}<|im_end|>Bye<|im_end|>")):
        result = await agents.Runner.run(agent, "Hello", run_config=agents.RunConfig(tracing_disabled=True))
    assert (given, result.final_output) == (["é\n"], "Bye")


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("streamed", [False, True])
async def test_langchain_and_pydantic_ai_can_send_back_reasoning_and_a_call(engine, api, streamed):
    """Both libraries send more fields for a model that they know, so this gives them the name of one."""
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    client, given = headrace.openai_client(engine), []
    tokens = await engine.tokenize(f"{SAID}<|im_end|>Bye<|im_end|>")

    def f(input: str) -> str:
        """Edits."""
        given.append(input)
        return "done"

    async def read_events(_, events):
        async for _event in events:  # a handler is what makes the agent stream
            pass

    kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
    agent = Agent(kind("gpt-5.2", provider=OpenAIProvider(openai_client=client)), tools=[f], instructions="Be brief.")
    settings = {"thinking": "high", "openai_prompt_cache_key": "k", "extra_body": {"top_k": 1}}
    with saying(engine, tokens):
        result = await agent.run("Hi", model_settings=settings, event_stream_handler=read_events if streamed else None)
    assert (given, result.output) == (["é\n"], "Bye")

    clients = {"root_async_client": client, "async_client": client.chat.completions, "base_url": str(client.base_url)}
    options = {"use_responses_api": api == "responses", "streaming": streamed, "extra_body": {"top_k": 1}}
    model = ChatOpenAI(model="gpt-5.2", api_key="a", reasoning_effort="high", **clients, **options).bind_tools([f])
    with saying(engine, tokens):
        first = await model.ainvoke(CHAT)
        (call,) = first.tool_calls
        second = await model.ainvoke([*CHAT, first, ToolMessage("done", tool_call_id=call["id"])])
    assert (call["args"], second.text) == ({"input": "é\n"}, "Bye")


async def test_chat_usage_counts_the_reasoning_of_a_reply(engine, post):
    usage = (await post("chat/completions", "<think>The lazy dog</think>Yes", messages=CHAT))["usage"]
    assert usage["completion_tokens_details"]["reasoning_tokens"] == len(await engine.tokenize("The lazy dog"))


async def test_echo_keeps_special_tokens_and_offsets_point_at_each_token(engine, post):
    prompt = "<|im_start|>user\nA dog<|im_end|>"
    for given in (prompt, await engine.tokenize(prompt)):
        (choice,) = (await post("completions", "", prompt=given, echo=True, logprobs=0, max_tokens=0))["choices"]
        tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
        assert choice["text"] == prompt
        assert [choice["text"][start:end] for start, end in itertools.pairwise(offsets)] == tokens[:-1]
