"""Splitting a reply into reasoning, content and calls, in every family's format."""

import json
import random
import re
import typing

import pytest

from headrace import Token
from headrace.config import ReplyFormatName
from headrace.engine.jobs.replies.formats import FORMATS
from headrace.engine.jobs.replies.parser import Expected, ReplyParser
from tests.engine.replies import PARAMETERS, REPLIES, calls_in, left_open

TOOLS = {"note": PARAMETERS, "now": {}, "add": {}}


def parts(name, pieces, tools=TOOLS):
    parser, token = ReplyParser(FORMATS[name], Expected(tools)), Token(id=0)
    for piece in pieces:
        parser.feed(piece, token)
    parser.feed("", token, last=True)
    for call in token.tool_calls:
        (index,) = (delta.index for delta in token.tool_call_deltas if (delta.id, delta.name) == (call.id, call.name))
        streamed = "".join(delta.arguments for delta in token.tool_call_deltas if delta.index == index)
        assert json.dumps(json.loads(streamed, strict=False)) == json.dumps(call.arguments)
    return token.reasoning, token.text, [(call.name, call.arguments) for call in token.tool_calls]


def test_every_format_has_an_option_value_and_an_example():
    assert set(FORMATS) == set(typing.get_args(ReplyFormatName)) == set(REPLIES)


@pytest.mark.parametrize("name", FORMATS)
def test_reasoning_and_calls_are_read_back_whatever_their_strings_hold(name):
    assert parts(name, [REPLIES[name]]) == parts(name, REPLIES[name]) == ("Hm.", "", calls_in(name))


ADD = ("add", {"a": 1})
CASES = [
    (
        "hermes",
        'Sure.\n<tool_call>{"arguments": {"a": 1}, "name": "add"}</tool_call>\n<tool_call>{"name": "now"}',
        ("", "Sure.", [ADD, ("now", {})]),
    ),
    ("hermes", '[TOOL_CALLS] [{"name": "add", "arguments": "{\\"a\\": 1}"}]', ("", "", [ADD])),
    ("hermes", '[TOOL_CALLS]add[ARGS]{"a": 1}[TOOL_CALLS]add[ARGS]{"a": 1}', ("", "", [ADD, ADD])),
    ("llama3", "<|python_tag|>" + "; ".join(['{"name": "add", "parameters": {"a": 1}}'] * 2), ("", "", [ADD, ADD])),
    (
        "hermes",
        '<think>\nOne\n\nplus.\n</think>\n\n{"name": "add", "parameters": {"a": 1}}',
        ("One\n\nplus.", "", [ADD]),
    ),
    ("hermes", '{"name": "Ada", "born": 1815}', ("", '{"name": "Ada", "born": 1815}', [])),
    ("hermes", "<tool_call>not json</tool_call> so <tool", ("", "<tool_call>not json</tool_call> so <tool", [])),
    ("hermes", '<tool_call>{"name": "add", "arguments": {"a', ("", '<tool_call>{"name": "add", "arguments": {"a', [])),
    (
        "hermes",
        '<think>So.\n<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>\n</think>',
        ("So.", "", [ADD]),
    ),
    ("hermes", "<think>Use <tool_call> tags.</think>No.", ("Use <tool_call> tags.", "No.", [])),
    ("hermes", '<think><tool_call>{"name": "f"}</think>No.', ('<tool_call>{"name": "f"}', "No.", [])),
    ("gemma4", "<|channel>thought <|tool_call>call:<channel|>add{}", ("<|tool_call>call:", "add{}", [])),
    ("hermes", "<think>cut off </th", ("cut off </th", "", [])),
    ("hermes", " <thin ice, <think>no</think> \n", ("", " <thin ice, <think>no</think> \n", [])),
    ("glm", "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>", ("", "", [ADD])),
    ("gpt_oss", ' to=functions.add<|channel|>commentary json<|message|>{"a": 1}', ("", "", [ADD])),
    ("gpt_oss", "<|channel|>final<|message|>Send to=functions.add", ("", "Send to=functions.add", [])),
    (
        "qwen_xml",
        "<tool_call>\n<function=note>\n<parameter=text>\na\n</parameter> b\n</parameter>\n</function>\n</tool_call>",
        ("", "", [("note", {"text": "a\n</parameter> b"})]),
    ),
]


@pytest.mark.parametrize(("name", "reply", "expected"), CASES)
def test_other_spellings_and_near_misses(name, reply, expected):
    assert parts(name, [reply]) == parts(name, reply) == expected


@pytest.mark.parametrize("name", FORMATS)
def test_a_reply_that_is_cut_anywhere_keeps_its_finished_calls_and_loses_no_text(name):
    for reply in (REPLIES[name], left_open(name)):
        words = re.findall(r"<[^<>]*>|\[[A-Z_/]+\]|\w+|\s+|.", reply)
        for cut in range(len(words)):
            reasoning, text, calls = whole = parts(name, ["".join(words[:cut])])
            assert parts(name, words[:cut]) == whole and calls == calls_in(name)[: len(calls)]
            assert calls or ("café" in "".join(words[:cut])) == ("café" in text)
            assert "café" not in reasoning


@pytest.mark.parametrize("name", FORMATS)
def test_any_split_of_any_text_gives_the_same_parts_as_the_whole(name):
    rng = random.Random(0)
    words = re.findall(r"<[^<>]*>|\[[A-Z_/]+\]|\w+|.", REPLIES[name], re.DOTALL)
    others = [word for reply in REPLIES.values() for word in re.findall(r"<[^<>]*>|\W", reply)]
    for _ in range(400):
        edited = words[: rng.choice([len(words), rng.randrange(len(words))])]
        for _ in range(rng.randint(1, 5)):
            at = rng.randint(0, len(edited))
            edited[at : at + rng.randint(0, 2)] = rng.choices(rng.choice([words, others]), k=rng.randint(0, 3))
        text = "".join(edited)
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([3, len(text)])))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)])]
        assert parts(name, pieces) == parts(name, [text]), text


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("gap", ["", "\n", " \n\n"])
def test_content_keeps_its_indent_after_reasoning(name, gap):
    format = FORMATS[name]
    reply = f"{'Hm.'.join(format.reasonings[0])}{format.next_message}{format.content_header}{gap}    return 1"
    for tools in (TOOLS, {}):
        assert parts(name, [reply], tools) == parts(name, reply, tools) == ("Hm.", "    return 1", [])


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"llama3", "gpt_oss"}))
@pytest.mark.parametrize("gap", ["", "\n", "\n\n"])
def test_text_on_both_sides_of_calls_has_a_line_break_between(name, gap):
    calls = REPLIES[name].partition(FORMATS[name].reasonings[0].closing)[2].strip()
    for before, after, text in [
        ("Checking.", "Done.", "Checking.\nDone."),
        ("", "Done.", "Done."),
        ("So.", " ", "So."),
    ]:
        reply = gap.join(filter(None, [before, calls, after]))
        assert parts(name, [reply]) == parts(name, reply) == ("", text, calls_in(name))


def test_gpt_oss_messages_have_a_line_break_between():
    reply = "<|channel|>commentary<|message|>Checking.<|end|><|start|>assistant<|channel|>final<|message|>Done."
    for tools in (TOOLS, {}):
        assert parts("gpt_oss", [reply], tools) == parts("gpt_oss", reply, tools) == ("", "Checking.\nDone.", [])
