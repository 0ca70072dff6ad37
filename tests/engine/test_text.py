"""Detokenizing, and stop strings."""

import copy
import random

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders

from headrace.engine.jobs.stops import Stops
from headrace.engine.jobs.text import Detokenizer
from headrace.models.files import ModelFiles
from headrace.models.tokenizers.tokenizer import Tokenizer

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)


@seeded
@given(st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3), st.lists(st.text("abcd", max_size=3)))
def test_only_what_may_become_a_stop_string_is_held_back(stops, pieces):
    markers, seen, passed = Stops(stops), "", ""
    for piece in pieces:
        seen += piece
        text, stop = markers.scan(piece)
        passed += text
        if any(each in seen for each in stops):
            shortest = next(seen[:end] for end in range(len(seen) + 1) if seen[:end].endswith(tuple(stops)))
            assert passed + stop == shortest and stop == max(filter(shortest.endswith, stops), key=len)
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


SENTENCEPIECE = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
PIECES = ["a", "▁", "▁a", "▁▁", "b", "é", "\ufffd", "<0x41>", "<0x20>", "<0xC3>", "<0xA9>", "<0xFF>"]
# A decoder, a vocabulary, and whether the text of its tokens may be cached.
DECODERS = {
    "byte-level": (decoders.ByteLevel(), ["a", "Ġ", "Ġa", "Ã", "©", "Ã©", "aÃ", "©a", "©Ã", "ÿ", "ï¿½"], True),
    "sentencepiece": (decoders.Sequence(SENTENCEPIECE), PIECES, True),
    "stripping": (decoders.Sequence([*SENTENCEPIECE, decoders.Strip(" ", left=1)]), PIECES, True),
    "word ends": (decoders.BPEDecoder("</w>"), ["a", "a</w>", "b", "b</w>"], False),
}


@pytest.mark.parametrize("name", DECODERS)
def test_cached_texts_change_no_piece_of_a_stream(tmp_path, name):
    decoder, pieces, is_cached = DECODERS[name]
    fast = tokenizers.Tokenizer(tokenizers.models.BPE({piece: at for at, piece in enumerate(["<s>", *pieces])}, []))
    fast.decoder = decoder
    fast.add_special_tokens(["<s>"])
    fast.add_tokens(["<think>"])
    fast.save(str(tmp_path / "tokenizer.json"))
    caching = Tokenizer(ModelFiles(str(tmp_path)), "llama", None, False)
    plain = copy.copy(caching)
    plain.known_texts = []
    rng = random.Random(0)
    for _ in range(2000):
        ids = rng.choices(range(fast.get_vocab_size() + 1), k=8)  # a model may have more rows than there are tokens
        options = {"continues": rng.random() < 0.5, "skips_special": rng.random() < 0.5}
        ours, theirs = Detokenizer(caching, **options), Detokenizer(plain, **options)
        assert [*map(ours.push, ids), ours.flush()] == [*map(theirs.push, ids), theirs.flush()], (ids, options)
    assert any(caching.known_texts) == is_cached
