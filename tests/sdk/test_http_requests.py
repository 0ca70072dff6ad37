"""Every field of the `openai` client's request types is served or refused by name, and few are ignored."""

import json
import re
import types
import typing
from unittest import mock

import httpx2
import openai
import pytest
import typing_extensions
from openai.types import CompletionCreateParams, EmbeddingCreateParams
from openai.types.chat import CompletionCreateParams as ChatCreateParams
from openai.types.responses import ResponseCreateParams

import headrace
from headrace import AsyncEngine
from headrace.sdk.session import Session
from tests.models.adapters import save_adapter
from tests.models.encoders import save_pooled

CHAT = [{"role": "user", "content": "Hello"}]
FUNCTION = {"type": "function", "name": "a"}
ROUTES = {
    "chat/completions": (typing.get_args(ChatCreateParams)[0], {"messages": CHAT, "max_tokens": 1}),
    "completions": (typing.get_args(CompletionCreateParams)[0], {"prompt": "Hello", "max_tokens": 1}),
    "responses": (typing.get_args(ResponseCreateParams)[0], {"input": CHAT, "max_output_tokens": 1}),
    "embeddings": (EmbeddingCreateParams, {"input": "Hello"}),
}
# These fields make sense only with others.
BOTH = [FUNCTION, FUNCTION | {"name": "b"}]
COMPANIONS = {"tool_choice": {"tools": BOTH}, "function_call": {"functions": BOTH}}
# Only these fields may be served without changing what the engine is asked.
HARMLESS = re.compile(
    # They tell OpenAI's service how to account for a request, route it, store it or deliver it.
    r"(model|user|metadata|store|service_tier|safety_identifier|access_programs|storage_routing|background_options"
    r"|prediction|stream_options|prompt_cache_retention|prompt_cache_options(\.(mode|ttl|comparison_response_id))?"
    r"|encoding_format)(\.(?!prewarm).*)?"
    # Only the value that asks for nothing is served, or they concern image output or hosted tools, which are refused.
    r"|stream|echo|best_of|modalities|background|include|image.*|max_tool_calls"
    # They are hints to models that were trained on them. The reasoning is returned whole, and schemas are enforced.
    r"|verbosity|text(\.verbosity)?|reasoning(\.(summary|generate_summary|mode|context))?"
    r"|(response_format\.json_schema|text\.format)\.(name|description|strict)|response_format\.json_schema"
    # Every tool is offered at once, to be called directly.
    r"|(input\.)?tools(\.tools)?\.(strict|async|defer_loading|allowed_callers)"
    # They identify or label an item. An output finds its call by `call_id`, and only OpenAI can decrypt reasoning.
    r"|input\.(id|status|phase|type|async|caller.*|encrypted_content)"
)


def branches(kind):
    """Yields the members of a union, and a Literal for each of a Literal's values."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        for each in arguments:
            yield from branches(each)
    elif origin is typing.Literal:
        yield from (typing.Literal[value] for value in arguments[:7])
    elif kind is bool:
        yield from (typing.Literal[True], typing.Literal[False])
    elif kind is not type(None):
        yield kind


def fields_of(kind):
    """Returns each field's type, and whether it is required."""
    marked = typing_extensions.get_type_hints(kind, include_extras=True)
    plain = typing_extensions.get_type_hints(kind)
    return {name: (plain[name], typing.get_origin(marked[name]) is typing_extensions.Required) for name in plain}


def example(kind, number):
    """Returns a value with only its required fields. Another `number` gives another value, if the type has one."""
    kind = next(branches(kind))
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if typing_extensions.is_typeddict(kind):
        return {name: example(each, number) for name, (each, required) in fields_of(kind).items() if required}
    if origin is typing.Literal:
        return arguments[0]
    if kind is object or (origin is dict and arguments[1] is object):
        return {"type": "object", "properties": {"ab"[number]: {"type": "null"}}}
    if origin is dict:
        return {"5": example(arguments[1], number)}
    if origin:
        return [example(arguments[0], number)]
    return {str: "ab", int: (1, 2), float: (0.25, 0.5)}[kind][number]


def tags_in(value):
    return re.findall(r'"(?:type|role)": "(\w+)"', json.dumps(value))


class Sweep:
    """Changes one field at a time, and goes on into every value that was served."""

    def __init__(self, client, route, tasks):
        self.client, self.route, self.tasks = client, route, tasks
        self.faults, self.served, self.refused = set(), 0, 0

    async def asked(self, body, path=(), value=None):
        """Returns what the engine was asked and what came back in size, or None for a refusal."""
        self.tasks.clear()
        response = await self.client.post(f"/v1/{self.route}", json=body)
        if response.status_code == 200:
            self.served += 1
            width = len(response.json()["data"][0]["embedding"]) if self.route == "embeddings" else 0
            return [(task.prompt, task.params) for task in self.tasks], width
        self.refused += 1
        message = response.json()["error"]["message"]
        # The engine's own errors name a message by its number, and media and token ids by their kind.
        names = [*path, *tags_in(value), r"message \d", "token ids"]
        if response.status_code != 400 or not re.search("|".join(names), message, re.IGNORECASE):
            self.faults.add(f"{'.'.join(path)}={value}: {response.status_code} {message}")
        return None

    async def explore(self, kind, path, place, before, number=1):
        """`place` puts a value into a body, and `before` is that body's outcome with no value or the other number's."""
        served = [each for each in await self.outcomes(kind, path, place, number) if each]
        if served and all(each == before for each in served) and not HARMLESS.fullmatch(".".join(path)):
            self.faults.add(f"{'.'.join(path)} is ignored")

    async def outcomes(self, kind, path, place, number):
        outcomes = []
        for branch in branches(kind):
            if typing.get_origin(branch) not in (None, dict, typing.Literal):
                start = CHAT if path in (("messages",), ("input",)) and self.route != "embeddings" else []
                item = typing.get_args(branch)[0]
                outcomes += await self.outcomes(item, path, lambda new, start=start: place([*start, new]), number)
                continue
            value = example(branch, number)
            outcomes.append(outcome := await self.asked(place(value), path, value))
            if outcome and typing_extensions.is_typeddict(branch):
                await self.explore_fields(branch, path, place, value, outcome, 1 - number)
        return outcomes

    async def explore_fields(self, kind, path, place, value, outcome, number):
        for name, (each, required) in fields_of(kind).items():
            is_tag = required and typing.get_origin(each) is typing.Literal and len(typing.get_args(each)) == 1
            repeats_the_call = value.get("type") == "function_call_output" and name in ("name", "namespace")
            if not (is_tag or repeats_the_call):
                await self.explore(each, (*path, name), lambda new, n=name: place(value | {n: new}), outcome, number)


@pytest.mark.parametrize("route", ROUTES)
async def test_every_field_of_openais_request_types_is_served_or_refused_by_name(tiny, tmp_path, route):
    kind, usual = ROUTES[route]
    tasks, submit = [], Session.submit
    async with AsyncEngine(save_pooled("bert", tmp_path) if route == "embeddings" else tiny, device="cpu") as engine:
        client = httpx2.AsyncClient(base_url="http://app", transport=httpx2.ASGITransport(headrace.asgi_app(engine)))
        sweep = Sweep(client, route, tasks)
        with mock.patch.object(
            Session, "submit", lambda self, ticket: (tasks.append(ticket.task), submit(self, ticket))
        ):
            for name, (each, _) in fields_of(kind).items():
                body = usual | COMPANIONS.get(name, {})
                await sweep.explore(each, (name,), lambda new, b=body, n=name: b | {n: new}, await sweep.asked(body))
    assert not sweep.faults, "\n".join(sorted(sweep.faults))
    assert sweep.served > 2 * len(fields_of(kind)) and (sweep.refused or route == "embeddings")


@pytest.fixture
async def asked(engine):
    """Posts a body, and returns the task that the engine got, or the message of the refusal."""
    client = httpx2.AsyncClient(base_url="http://app", transport=httpx2.ASGITransport(headrace.asgi_app(engine)))

    async def post(route, **fields):
        with mock.patch.object(Session, "submit", autospec=True, side_effect=Session.submit) as submit:
            response = await client.post(f"/v1/{route}", json=ROUTES[route][1] | fields)
        assert response.status_code in (200, 400), response.text
        return submit.call_args.args[1].task if response.status_code == 200 else response.json()["error"]["message"]

    return post


@pytest.mark.parametrize(
    ("route", "fields", "options"),
    [
        ("completions", {"stop": ""}, {"stop": ()}),
        ("chat/completions", {"stop": ["", "a"]}, {"stop": ("a",)}),
        ("completions", {"logprobs": False, "echo": True, "suffix": ""}, {"logprobs": False, "prompt_logprobs": False}),
        ("completions", {"logprobs": 0}, {"logprobs": True, "top_logprobs": 0}),
        ("completions", {"logprobs": True, "top_logprobs": 3}, {"logprobs": True, "top_logprobs": 3}),
        ("chat/completions", {"response_format": {"type": "json_schema", "json_schema": {"schema": None}}},
         {"schema": {"type": "object"}}),
        ("chat/completions", {"reasoning_effort": "max"},
         {"template_kwargs": {"reasoning_effort": "high", "enable_thinking": True}}),
        ("chat/completions", {"functions": [], "tools": [FUNCTION]}, {"tools": (FUNCTION,)}),
        ("responses", {"max_output_tokens": None, "max_tokens": 2, "truncate": True},
         {"max_tokens": 2, "truncate": True}),
        ("responses", {"prompt_cache_options": {"prewarm": True}}, {"max_tokens": 0}),
    ],
)  # fmt: skip
async def test_a_field_means_what_its_client_means(asked, route, fields, options):
    params = (await asked(route, **fields)).params
    assert {name: getattr(params, name) for name in options} == options


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("chat/completions", {"functions": [{"name": "b"}], "tools": [FUNCTION]}),
        ("chat/completions", {"response_format": {"type": "json_object"}, "schema": {"type": "array"}}),
        ("responses", {"messages": CHAT}),
        ("responses", {"logprobs": True}),
        ("responses", {"truncation": "left"}),
        ("responses", {"tool_choice": {"type": "mcp", "name": "a"}, "tools": [FUNCTION]}),
    ],
)
async def test_a_field_that_would_be_overridden_is_refused(asked, route, fields):
    assert next(iter(fields)) in await asked(route, **fields)


async def test_a_turn_of_codex_reaches_the_engine_whole(asked):
    """The fields are those of Codex's `ResponsesApiRequest`."""
    lark = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin"'}
    files = {"type": "namespace", "name": "files", "description": "Reads files.", "tools": [FUNCTION]}
    task = await asked(
        "responses",
        instructions="Be brief.",
        input=[
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Fix it."}]},
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "opaque"},
            {"type": "function_call", "namespace": "files", "name": "a", "arguments": "{}", "call_id": "1"},
            {"type": "custom_tool_call", "name": "patch", "input": "*** Begin", "call_id": "2"},
            {"type": "function_call_output", "call_id": "1", "output": "text"},
            {"type": "custom_tool_call_output", "call_id": "2", "output": "done"},
        ],
        tools=[files, {"type": "custom", "name": "patch", "description": "Edits.", "format": lark}],
        tool_choice="auto",
        parallel_tool_calls=False,
        reasoning={"effort": None, "summary": "auto"},
        store=False,
        stream=True,
        include=["reasoning.encrypted_content"],
        prompt_cache_key="thread",
        text={"verbosity": "low"},
        client_metadata={"x-codex-installation-id": "1"},
    )
    assert [message["role"] for message in task.prompt] == ["system", "user", "assistant", "tool", "tool"]
    assert [call["function"] for call in task.prompt[2]["tool_calls"]] == [
        {"name": "files__a", "arguments": "{}"},
        {"name": "patch", "arguments": {"input": "*** Begin"}},
    ]
    reader, patch = task.params.tools
    assert (reader["name"], patch["name"]) == ("files__a", "patch") and "Reads files." in reader["description"]
    assert lark["definition"] in patch["parameters"]["properties"]["input"]["description"]


async def test_reasoning_of_earlier_turns_is_left_out_on_request(asked):
    def thought(text):
        return {"type": "reasoning", "summary": [{"text": text}, {"text": "!"}]}

    items = [*CHAT, thought("old"), {"role": "assistant", "content": "Hi"}, *CHAT, thought("new")]
    items.append({"type": "function_call", "name": "a", "call_id": "1"})
    items.append({"type": "function_call_output", "call_id": "1", "output": "ok"})
    for context, kept in (("current_turn", ["new\n\n!"]), ("all_turns", ["old\n\n!", "new\n\n!"])):
        task = await asked("responses", input=items, reasoning={"context": context})
        assert [each["reasoning_content"] for each in task.prompt if "reasoning_content" in each] == kept


async def test_a_prompt_cache_key_shares_the_cache_only_with_its_holders(engine):
    create = headrace.openai_client(engine).responses.create

    async def cached(key, **extra):
        reply = await create(model="a", input="dog " * 99, max_output_tokens=1, prompt_cache_key=key, extra_body=extra)
        return reply.usage.input_tokens_details.cached_tokens > 0

    assert [await cached(key) for key in ("ann", "bob", None, "ann")] == [False, False, False, True]
    assert [await cached(key, cache_salt="s") for key in ("ann", "bob", "bob")] == [False, False, True]


async def test_with_adapters_loaded_an_unknown_model_is_not_found(engine, tiny, tmp_path):
    client = headrace.openai_client(engine)

    async def answer(model, **extra):
        options = {"prompt": "The dog", "max_tokens": 1, "temperature": 0, "logprobs": 0}
        reply = await client.completions.create(model=model, extra_body=extra, **options)
        return reply.model, reply.choices[0].logprobs.token_logprobs

    base = await answer("sqll")
    await engine.load_adapter("sql", save_adapter(tiny, tmp_path))
    adapted = await engine.generate("The dog", max_tokens=1, temperature=0, logprobs=True, adapter="sql")
    assert adapted.logprobs != base[1]
    for model, extra in (("sql", {}), ("sql", {"adapter": None}), ("any", {"adapter": "sql"})):
        assert await answer(model, **extra) == ("sql", adapted.logprobs)
    assert (await answer(engine.model))[0] == (await answer(None))[0] == engine.model
    for call in (answer("sqll"), client.responses.create(model="sqll", input="a", stream=True)):
        with pytest.raises(openai.NotFoundError, match=r"sqll.*'sql.?'") as refusal:
            await call
        assert refusal.value.code == "model_not_found"
