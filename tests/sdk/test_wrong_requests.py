"""A caller's mistake is an InvalidRequest. Any other error from a request that is merely wrong is a fault of ours."""

import contextlib

import pytest
from pydantic import BaseModel

from headrace import InvalidRequest


class Unfinished(BaseModel):
    part: "Missing"  # noqa: F821


ODD_VALUES = [
    None,
    True,
    -1,
    7,
    2**70,
    1.5,
    float("nan"),
    "",
    "x",
    "\ud800",
    b"x",
    [],
    [7],
    [[]],
    {},
    {7: 7},
    {"x": {}},
]
ODD_VALUES += [{7: 7}, {"x": {}}, object(), int, Unfinished, lambda: None]
FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {"a": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CHAT = [{"role": "user", "content": "Hi"}]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
SCHEMA = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/A"}, "b": {"enum": [1], "anyOf": [{"type": "number", "multipleOf": 2}]}},
    "required": ["a"],
    "$defs": {"A": {"type": "array", "items": {"type": "string", "pattern": "a+"}, "maxItems": 2}},
}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS}}
REQUESTS = {
    "text": {"prompt": "The", "stop": ["a"], "bad_words": ["b"], "logit_bias": {5: 1}, "cache_salt": "s", "seed": 1},
    "ids": {"prompt": [5, 6], "allowed_token_ids": [5], "stop_token_ids": [6], "adapter": None},
    "chat": {
        "prompt": [
            {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "n"},
            {"role": "assistant", "content": None, "reasoning_content": "r", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "ok"},
        ],
        "template_kwargs": {"a": 1},
    },
    "tools": {"prompt": CHAT, "tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}},
    "required tools": {"prompt": CHAT, "tools": TOOLS, "tool_choice": "required"},
    "allowed tools": {"prompt": CHAT, "tools": TOOLS, "tool_choice": ALLOWED},
    "schema": {"prompt": "The", "schema": SCHEMA},
    "regex": {"prompt": "The", "regex": "a+"},
    "grammar": {"prompt": "The", "grammar": 'start: "a"'},
    "choices": {"prompt": "The", "choices": ["a", "b"]},
}


def spoiled(value):
    """Yields copies of the value, each with one part, at any depth, replaced by an odd value."""
    parts = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, part in parts:
        for odd in [*ODD_VALUES, *spoiled(part)]:
            yield value | {key: odd} if isinstance(value, dict) else [*value[:key], odd, *value[key + 1 :]]


async def other_errors(calls):
    found = {}
    for shown, call in calls:
        try:
            with contextlib.suppress(InvalidRequest):
                await call()
        except Exception as error:
            found.setdefault(f"{error!r:.120}", f"{shown!a:.400}")
    return found


@pytest.mark.parametrize("name", REQUESTS)
async def test_a_spoiled_request_runs_or_is_invalid(engine, name):
    calls = ((each, lambda each=each: engine.generate(**each, max_tokens=1)) for each in spoiled(REQUESTS[name]))
    assert await other_errors(calls) == {}


async def test_spoiled_arguments_of_the_other_calls_run_or_are_invalid(engine):
    valid = {
        engine.score: ["The", ["a", [5]]],
        engine.classify: [CHAT, ["a", "b"]],
        engine.tokenize: [CHAT],
        engine.detokenize: [[5, 6]],
        engine.update_weights: [[["a", None]]],
    }
    calls = [
        ((method.__name__, each), lambda method=method, each=each: method(*each))
        for method, arguments in valid.items()
        for each in spoiled(arguments)
    ]
    assert await other_errors(calls) == {}
