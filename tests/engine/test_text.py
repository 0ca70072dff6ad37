"""Detokenizing, and stop strings."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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
