"""The token filter turns `allowed_token_ids` and `bad_words` into a token mask."""

from collections.abc import Iterable

import numpy

from ...kernels.step import mask_bytes
from .bad_words import BadWords, Begun, Flags
from .constraints import Constraints
from .grammar import Matcher

# A token can commit a grammar to a bad word, as "m" does between "tea" and "milk". So where the grammar allows few
# tokens, the filter tries each. With more than these, it is in free text, which always has a way around a word.
_MOST_TRIED = 1024
_MOST_EXPLORED = 64  # with this few, the choices that follow each token are tried as well
_DEPTH = 2


class TokenFilter:
    def __init__(
        self, vocabulary: int, allowed: Iterable[int] | None, words: BadWords | None, constraints: Constraints | None
    ) -> None:
        flags = numpy.full(8 * mask_bytes(vocabulary), allowed is None)
        flags[list(allowed or ())] = True
        self._listed = numpy.packbits(flags, bitorder="little")
        self._words = words
        self._constraints = constraints
        self._begun: Begun = frozenset()

    @property
    def depends_on_output(self) -> bool:
        return bool(self._words and self._words.spans_tokens)

    def observe(self, token: int) -> None:
        if self._words:
            self._begun = self._words.after(self._begun, token)

    def narrow(self, mask: bytearray | None) -> bytearray:
        both = self._listed if mask is None else self._listed & numpy.frombuffer(mask, numpy.uint8)
        words, constraints = self._words, self._constraints
        if not words or (constraints and constraints.closes_reasoning):
            return bytearray(both.tobytes())
        flags = words.allowed(self._begun) & _flags(both.tobytes())
        if constraints and (matcher := constraints.matcher) and 1 < (count := flags.sum()) <= _MOST_TRIED:
            depth = _DEPTH if count <= _MOST_EXPLORED else 0
            for token in flags.nonzero()[0].tolist():
                flags[token] = _has_way_on(words, self._begun, matcher, token, depth)
        return bytearray(numpy.packbits(flags, bitorder="little").tobytes())


def _flags(mask: bytes | bytearray) -> Flags:
    return numpy.unpackbits(numpy.frombuffer(mask, numpy.uint8), bitorder="little").view(bool)


def _has_way_on(words: BadWords, begun: Begun, matcher: Matcher, token: int, depth: int) -> bool:
    """Returns False only if the grammar leads from `token` into a bad word, whatever is chosen after it."""
    if not (ahead := matcher.look_past(token)):
        return True  # an end token
    matcher, forced = ahead
    begun = words.after(begun, token)
    if words.is_completed_by(begun, forced):
        return False
    if not depth or matcher.may_end:
        return True
    begun = words.after_text(begun, forced)
    options = (words.allowed(begun) & _flags(matcher.mask(frozenset(), in_call=False))).nonzero()[0]
    if len(options) > _MOST_EXPLORED:
        return True
    return any(_has_way_on(words, begun, matcher, each, depth - 1) for each in options.tolist())
