"""This module finds the tokens that would complete a bad word. It works on bytes, so tokenization doesn't matter."""

import bisect
import functools
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy
from numpy.typing import NDArray

from ...kernels.step import mask_bytes
from ...models.tokenizers.tokenizer import Tokenizer

Flags: TypeAlias = NDArray[numpy.bool_]  # one for each bit of a token mask
Begun: TypeAlias = frozenset[bytes]  # the endings of the output that are the start of a bad word

_NOT_UTF8 = b"\xff"
_DECODED_AT_ONCE = 4096  # decoding holds the GIL


def forbidden_texts(bad_words: Iterable[str]) -> frozenset[str]:
    """A bad word is forbidden with or without its leading space."""
    return frozenset(word.lstrip(" ") or word for word in bad_words)


class Spellings:
    """The bytes of every token, indexed for searching."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self.of: list[bytes] = []
        context = len(tokenizer.decode(tokenizer.ordinary, False))
        for first in range(0, vocabulary, _DECODED_AT_ONCE):
            tokens = range(first, min(first + _DECODED_AT_ONCE, vocabulary))
            texts = tokenizer.fast.decode_batch([[*tokenizer.ordinary, token] for token in tokens], False)
            self.of += (
                tokenizer.spell(token) if "\ufffd" in text else text[context:].encode()
                for token, text in zip(tokens, texts)
            )
        order = sorted(range(vocabulary), key=self.of.__getitem__)
        self._order = numpy.array(order)
        self._sorted = [self.of[token] for token in order]
        self._joined = _NOT_UTF8.join(self.of)
        self._ends = numpy.cumsum([len(each) + 1 for each in self.of])

    def starting_with(self, start: bytes) -> NDArray[numpy.int_]:
        return self._order[_starting_with(self._sorted, start)]

    def containing(self, word: bytes) -> NDArray[numpy.int_]:
        places = [self._joined.find(word)]
        while places[-1] >= 0:
            places.append(self._joined.find(word, places[-1] + len(word)))
        return self._ends.searchsorted(places[:-1], "right")


def _starting_with(ordered: list[bytes], start: bytes) -> slice:
    """`start` is a piece of UTF-8, so its last byte is not the highest."""
    after = start[:-1] + bytes([start[-1] + 1])
    return slice(bisect.bisect_left(ordered, start), bisect.bisect_left(ordered, after))


class BadWords:
    """Requests share this object, and each keeps its own `Begun`.

    `controls` are the tokens that are left out of the text, such as end tokens and the markers of reasoning. A word
    continues across them, and forbids one only by spelling all of it.
    """

    def __init__(self, spellings: Spellings, texts: frozenset[str], controls: frozenset[int]) -> None:
        self._spellings = spellings
        self._words = sorted(text.encode() for text in texts)
        self._controls = controls
        self._control_ids = numpy.array(sorted(controls), int)
        self._control_named = {spellings.of[token]: token for token in controls}
        self.spans_tokens = any(len(word) > 1 for word in self._words)
        self._always = numpy.ones(8 * mask_bytes(len(spellings.of)), bool)
        self._always[self._among(map(spellings.containing, self._words), self._words)] = False
        self._completing = functools.lru_cache(maxsize=1024)(self._find_completing)

    def _among(self, found: Iterable[NDArray[numpy.int_]], texts: list[bytes]) -> NDArray[numpy.int_]:
        """Returns the ordinary tokens that were found, and the control tokens that are one of the texts."""
        ordinary = numpy.setdiff1d(numpy.concatenate(list(found)), self._control_ids)
        named = [self._control_named[text] for text in texts if text in self._control_named]
        return numpy.append(ordinary, numpy.array(named, int))

    def _rests(self, start: bytes) -> list[bytes]:
        return [word[len(start) :] for word in self._words[_starting_with(self._words, start)] if word != start]

    def _find_completing(self, start: bytes) -> NDArray[numpy.int_]:
        rests = self._rests(start)
        return self._among(map(self._spellings.starting_with, rests), rests)

    def allowed(self, begun: Begun) -> Flags:
        flags = self._always.copy()
        for start in begun:
            flags[self._completing(start)] = False
        return flags

    def after(self, begun: Begun, token: int) -> Begun:
        text = self._spellings.of[token]
        if token in self._controls:
            return begun.union(self._incomplete(start + text for start in (b"", *begun)))
        return self.after_text(begun, text)

    def after_text(self, begun: Begun, text: bytes) -> Begun:
        endings = [*(start + text for start in begun), *(text[at:] for at in range(len(text)))]
        return frozenset(self._incomplete(endings))

    def is_completed_by(self, begun: Begun, text: bytes) -> bool:
        if not text:
            return False
        text = max(begun, key=len, default=b"") + text
        return any(word in text for word in self._words)

    def _incomplete(self, endings: Iterable[bytes]) -> Iterator[bytes]:
        for ending in filter(None, endings):
            following = bisect.bisect_right(self._words, ending)
            if following < len(self._words) and self._words[following].startswith(ending):
                yield ending
