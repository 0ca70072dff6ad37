"""Odd keys and values pass through every notation's grammar, parser and writer unchanged."""

import json
import random

import pytest

from headrace.engine.jobs.lark import Lark
from headrace.engine.jobs.replies.formats import FORMATS
from headrace.engine.prompts.structured_output import calls_grammar
from tests.engine.test_reply_parser import parts
from tests.engine.test_type_grammars import Walker

USUAL_KEYS = ["k:x", "og:title", "a:1", "a::b", "a:true", "http://a.b/c", "ids[0]", "a-b", "$top", "a b", "é", "1"]
KEYS = [
    *USUAL_KEYS,
    "a=b",
    "f(x)",
    "a,b",
    "a:1,b",
    "{a}",
    "}",
    "a>b",
    "<a>",
    " a",
    "a ",
    "",
    'a"b',
    "'a",
    "a\\",
    "a\nb",
    "a:[",
    ":",
]
VALUES = ["v,}", "", " a\n", "1", "a:b", "\\n", "'\")]", "🦒", "null", "\n", -1.5, True, None, [], ["]", 2], {}]
_TYPES = {str: "string", float: "number", bool: "boolean", type(None): "null", list: "array", dict: "object"}


@pytest.fixture(scope="module")
def walker(tmp_path_factory):
    return Walker(tmp_path_factory.mktemp("tokenizer"))


def grammar_of(walker, name, parameters):
    lark = Lark(walker.grammars.special)
    return walker.grammars.compile(lark.finish(calls_grammar(lark, FORMATS[name], {"f": parameters}, several=False)))


def object_of(properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def read(name, text, parameters):
    whole = parts(name, [text], {"f": parameters})
    assert parts(name, text, {"f": parameters}) == whole
    return whole[1:]


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_the_grammar_allows_has_the_schemas_own_keys(walker, name):
    rng = random.Random(0)
    for key in KEYS:
        parameters = object_of({key: {"const": "v,}"}, "in": object_of({key: {"const": 1}})})
        text = walker.walk(grammar_of(walker, name, parameters), rng, most=400)
        assert read(name, text, parameters) == ("", [("f", {key: "v,}", "in": {key: 1}})]), text


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def tagged(form, arguments):
    return "".join(
        form.format(key, each if isinstance(each, str) else json.dumps(each, ensure_ascii=False))
        for key, each in arguments.items()
    )


# These write a call as each family's chat template does.
WRITERS = {
    "gemma4": lambda arguments: f"<|tool_call>call:f{gemma(arguments)}<tool_call|>",
    "qwen_xml": lambda arguments: (
        "<tool_call>\n<function=f>\n"
        + tagged("<parameter={}>\n{}\n</parameter>\n", arguments)
        + "</function>\n</tool_call>"
    ),
    "glm": lambda arguments: (
        "<tool_call>f" + tagged("<arg_key>{}</arg_key><arg_value>{}</arg_value>", arguments) + "</tool_call>"
    ),
    "lfm": lambda arguments: (
        f"<|tool_call_start|>[f({', '.join(f'{key}={each!r}' for key, each in arguments.items())})]<|tool_call_end|>"
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_call_in_the_familys_own_spelling_is_allowed_and_read_back(walker, name):
    for key in USUAL_KEYS:
        for value in VALUES:
            arguments = {key: value, "free": {key: value}}
            parameters = object_of({key: {"type": _TYPES[type(value)]}, "free": {"type": "object"}})
            text = WRITERS[name](arguments)
            assert read(name, text, parameters) == ("", [("f", arguments)]), text
            assert grammar_of(walker, name, parameters).after(text), text


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4"])
def test_deepseek_may_leave_a_blank_line_for_no_arguments(walker, name):
    call = FORMATS[name].calls[0].write("f", {}).replace('">\n', '">\n\n')
    assert grammar_of(walker, name, {"properties": {"a": {}}}).after(call).may_end
    assert read(name, call, {}) == ("", [("f", {})])


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_is_written_into_a_prompt_is_read_back(name):
    for key, value in zip(KEYS, VALUES * 2):
        arguments = {key: value, "in": {key: value}}
        parameters = object_of({key: {"type": _TYPES[type(value)]}, "in": {"type": "object"}})
        assert read(name, FORMATS[name].calls[0].write("f", arguments), parameters) == ("", [("f", arguments)])


@pytest.mark.parametrize("arguments", ["city:Paris,days:3", "city:Paris", "a:1 2"])
def test_a_gemma_value_without_quotes_is_not_taken_for_part_of_a_key(arguments):
    text = f"<|tool_call>call:f{{{arguments}}}<tool_call|>"
    assert read("gemma4", text, {}) == (text, [])


def test_an_escaped_surrogate_pair_in_a_python_call_is_one_character():
    text = f"<|tool_call_start|>[f(a={json.dumps('🦒')})]<|tool_call_end|>"
    assert read("lfm", text, {}) == ("", [("f", {"a": "🦒"})])
