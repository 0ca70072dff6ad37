"""Detokenizing, stop strings, and splitting a reply into its parts."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import Token
from headrace.engine.jobs.reply import ReplyParser
from headrace.engine.jobs.text import Detokenizer, Markers
from headrace.models.files import ModelFiles
from headrace.models.tokenizers.tokenizer import Tokenizer

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)


@seeded
@given(st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3), st.lists(st.text("abcd", max_size=3)))
def test_only_what_may_become_a_stop_string_is_held_back(stops, pieces):
    markers, seen, passed = Markers(stops), "", ""
    for piece in pieces:
        seen += piece
        text, stop, _ = markers.scan(piece)
        passed += text
        if found := [seen.find(each) for each in stops if each in seen]:
            assert passed == seen[: min(found)] and seen.startswith(passed + stop)
            return
        undecided = min(at for at in range(len(seen) + 1) if any(each.startswith(seen[at:]) for each in stops))
        assert (passed, markers.held, stop) == (seen[:undecided], seen[undecided:], None)


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(ModelFiles(str(tiny)), "llama", None, False)


@seeded
@given(st.lists(st.integers(0, 332), max_size=50) | st.text())
def test_streamed_text_equals_decoding_the_whole(tokenizer, content):
    ids = tokenizer.encode(content) if isinstance(content, str) else content
    detokenizer = Detokenizer(tokenizer, continues=False)
    assert "".join(map(detokenizer.push, ids)) + detokenizer.flush() == tokenizer.decode(ids)


ADD = ("add", {"a": 1})
REPLIES = {
    'Sure.<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>\n<tool_call>{"name": "now"}': (
        "",
        "Sure.",
        [ADD, ("now", {})],
    ),
    '[TOOL_CALLS] [{"name": "add", "arguments": {"a": 1}}, {"name": "add", "arguments": "{\\"a\\": 1}"}]': (
        "",
        "",
        [ADD, ADD],
    ),
    '[TOOL_CALLS]add[ARGS]{"a": 1}[TOOL_CALLS]add[ARGS]{"a": 1}': ("", "", [ADD, ADD]),
    '<|python_tag|>{"name": "add", "parameters": {"a": 1}}; {"name": "add", "parameters": {"a": 1}}': (
        "",
        "",
        [ADD, ADD],
    ),
    '<think>\nOne\n\nplus.\n</think>\n\n{"name": "add", "parameters": {"a": 1}}': ("One\n\nplus.", "", [ADD]),
    '{"name": "Ada", "born": 1815}': ("", '{"name": "Ada", "born": 1815}', []),
    "<tool_call>not json</tool_call> so <tool": ("", "<tool_call>not json</tool_call> so <tool", []),
    "<think>cut off </th": ("cut off </th", "", []),
    " <thin ice": ("", " <thin ice", []),
}


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize("reply", REPLIES)
def test_a_reply_splits_the_same_however_it_arrives(reply, size):
    parser, token = ReplyParser(frozenset({"add"}), reasoning=False, may_reason=True, seed=0), Token(id=0)
    for at in range(0, len(reply), size):
        parser.feed(reply[at : at + size], token, last=at + size >= len(reply))
    assert (token.reasoning, token.text, [(call.name, call.arguments) for call in token.tool_calls]) == REPLIES[reply]
    assert len({call.id for call in token.tool_calls}) == len(token.tool_calls)
