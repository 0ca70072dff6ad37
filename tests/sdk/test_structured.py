import enum
import json
import re
from typing import Annotated, Literal

import jsonschema
import msgspec
import pytest
from pydantic import BaseModel, Field, field_validator

from headrace import AsyncEngine, InvalidRequest, Request, SamplingParams
from tests.support import start_together


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Pet(BaseModel):
    name: str = Field(max_length=8)
    colour: Colour


class Owner(BaseModel):
    age: int = Field(ge=0, le=120)
    pets: list[Pet] = Field(max_length=2)
    phone: str | None = Field(pattern=r"^\d{3}-\d{4}$")


class Point(msgspec.Struct):
    x: Annotated[int, msgspec.Meta(ge=-9, le=9)]
    side: Literal["left", "right"]


TREE = {
    "type": "object",
    "properties": {"kids": {"type": "array", "maxItems": 2, "items": {"$ref": "#"}}},
    "additionalProperties": False,
}
SCHEMAS = [
    Owner,
    Point,
    list[Point],
    TREE,
    {"type": "array", "items": {"type": "number", "minimum": 0, "exclusiveMaximum": 1}, "minItems": 1, "maxItems": 3},
    {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}, {"const": "naïve 世界"}]},
    {
        "type": "object",
        "properties": {"city": {"type": "string"}, "big": {"type": "boolean"}},
        "required": ["city", "big"],
    },
    Pet,
]


def check(schema, result):
    if result.finish_reason == "length":
        assert result.parsed is None and "cut off" in result.parse_error
    elif isinstance(schema, dict):
        assert result.parsed == json.loads(result.text)
        jsonschema.validate(result.parsed, schema, format_checker=jsonschema.FormatChecker())
    else:
        assert isinstance(result.parsed, getattr(schema, "__origin__", schema)), result.parse_error


@pytest.mark.hub
async def test_200_sampled_outputs_of_the_real_model_all_validate(smol):
    chat = [{"role": "user", "content": "Make up an example, in JSON."}]
    requests = [Request(chat, SamplingParams(schema=schema), metadata=schema) for schema in SCHEMAS * 25]
    results = await smol.generate_many(requests, seed=0, temperature=1, max_tokens=48, on_error="raise")
    for result in results:
        check(result.metadata, result)
    assert 140 < sum(result.finish_reason == "stop" for result in results) < 200


async def test_grammars_survive_preemption(tiny):
    requests = [Request("x", SamplingParams(schema=schema), metadata=schema) for schema in SCHEMAS * 3]
    async with AsyncEngine(tiny, kv_cache_tokens=160, preemption="recompute") as engine:
        start_together(engine, len(requests))
        for result in await engine.generate_many(requests, seed=0, max_tokens=120, on_error="raise"):
            check(result.metadata, result)
        assert engine.stats().preemptions > 0


async def test_regex_and_choices(engine):
    pattern, choices = r"\d{2}/[a-c]+ \"é\"", ["yes", "yes please", 'a "b"\n\\', "世界"]
    for result in await engine.sample("x", 9, regex=pattern, seed=0):
        assert re.fullmatch(pattern, result.text) and result.finish_reason == "stop"
    assert {result.text for result in await engine.sample("x", 200, choices=choices, seed=0, temperature=9)} == set(
        choices
    )


SIDE = {
    "type": "object",
    "properties": {"side": {"const": "left"}},
    "required": ["side"],
    "additionalProperties": False,
}
NAMED = {"name": "side", "strict": True, "schema": SIDE}


async def test_a_schema_in_another_apis_wrapper_is_enforced(engine):
    response_format = {"type": "json_schema", "json_schema": NAMED}
    wrappers = [
        NAMED,
        json.dumps(NAMED),
        response_format,
        {"response_format": response_format},
        {"format": {"type": "json_schema", **NAMED}},
        {"type": "json_object", "schema": SIDE},
        {"type": "function", "function": {"name": "side", "parameters": SIDE}},
        {"name": "side", "description": "A side.", "input_schema": SIDE},
    ]
    for wrapper in wrappers:
        assert (await engine.generate("x", schema=wrapper, max_tokens=30)).parsed == {"side": "left"}
    assert isinstance((await engine.generate("x", schema={"name": "point", "schema": Point})).parsed, Point)
    assert (await engine.generate("x", schema={"type": "json_object"}, max_tokens=1)).text.startswith("{")
    lookalike = {**SIDE, "properties": {"schema": {"const": 1}}, "required": ["schema"]}
    assert (await engine.generate("x", schema=lookalike)).parsed == {"schema": 1}


async def test_a_validator_that_refuses_is_reported(engine):
    class Picky(BaseModel):
        ok: bool

        @field_validator("ok")
        @classmethod
        def never(cls, value):
            raise ValueError("not today")

    result = await engine.generate("x", schema=Picky)
    assert result.parsed is None and "not today" in result.parse_error


@pytest.mark.parametrize(
    "options",
    [
        {"schema": {"type": "array", "uniqueItems": True}},
        {"schema": {"type": "nothing"}},
        {"schema": {"$ref": "other.json"}},
        {"schema": {"type": "integer", "minimum": 3, "maximum": 2}},
        {"schema": 7},
        {"schema": {"name": "string", "age": "integer"}},
        {"schema": {"type": "json_schema", "json_schema": {"name": "empty"}}},
        {"regex": "(a"},
        {"regex": r"(a)\1"},
    ],
)
async def test_what_cannot_be_enforced_is_an_invalid_request(engine, options):
    with pytest.raises(InvalidRequest):
        await engine.generate("x", **options)


def move(side: Literal["left", "right"], point: Pet | None = None) -> str:
    """Moves one step."""
    return side


WAIT = {"type": "function", "function": {"name": "wait"}}


async def test_a_required_call_works_on_any_chat_model(engine):
    chat = [{"role": "user", "content": "Go."}]
    results = await engine.sample(chat, 30, tools=[move, WAIT], tool_choice="required", seed=0, temperature=5)
    assert {(result.finish_reason, result.text) for result in results} == {("tool_calls", "")}
    assert {result.tool_calls[0].name for result in results} == {"move", "wait"}

    stream = engine.stream(chat, tools=[move, WAIT], tool_choice={"type": "function", "function": {"name": "move"}})
    (call,) = [call async for token in stream for call in token.tool_calls]
    assert move(**call.arguments) in ("left", "right")
    chat += [stream.completion.message, {"role": "tool", "tool_call_id": call.id, "content": "moved"}]
    prompt = await engine.detokenize(await engine.tokenize(chat, tools=[move]))
    assert (
        "Moves one step." in prompt and json.dumps(call.arguments, ensure_ascii=False) in prompt and "moved" in prompt
    )
    with pytest.raises(InvalidRequest, match="matches none"):
        await engine.generate(chat, tools=[move], tool_choice="jump")


async def test_reasoning_that_the_template_opens_is_split_from_the_content(tiny):
    async with AsyncEngine(tiny, chat_template="{{ messages[0].content }}<think>\n") as engine:
        (letter,), (end,) = await engine.tokenize("x"), await engine.tokenize("</think>")
        # The bias picks x first, and the penalty then hands over to the end of the reasoning.
        steer = {"logit_bias": {letter: 100, end: 85}, "frequency_penalty": 30, "temperature": 0, "max_tokens": 3}
        result = await engine.generate([{"role": "user", "content": "Why?"}], **steer)
    assert (result.token_ids, result.reasoning, result.text) == ([letter, end, letter], "x", "x")
