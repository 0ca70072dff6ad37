"""The token filter turns `allowed_token_ids` and `bad_words` into a token mask."""

from collections import deque
from collections.abc import Iterable

import numpy

from ...kernels.step import mask_bytes
from .grammar import forbid


class TokenFilter:
    """A bad word's last token is forbidden whenever the output ends with all of its other tokens."""

    def __init__(self, vocabulary: int, allowed: Iterable[int] | None, words: list[list[int]]) -> None:
        flags = numpy.full(8 * mask_bytes(vocabulary), allowed is None)
        flags[list(allowed or ())] = True
        flags[[word[0] for word in words if len(word) == 1]] = False
        self._always = numpy.packbits(flags, bitorder="little")
        self._endings: dict[tuple[int, ...], list[int]] = {}
        for *start, last in words:
            if start:
                self._endings.setdefault(tuple(start), []).append(last)
        self._lengths = {len(start) for start in self._endings}
        self._recent: deque[int] = deque(maxlen=max(self._lengths, default=0))

    @property
    def depends_on_output(self) -> bool:
        return bool(self._endings)

    def observe(self, token: int) -> None:
        self._recent.append(token)

    def narrow(self, mask: bytearray | None) -> bytearray:
        both = self._always if mask is None else self._always & numpy.frombuffer(mask, numpy.uint8)
        allowed, recent = bytearray(both.tobytes()), tuple(self._recent)
        for length in self._lengths:
            for token in self._endings.get(recent[-length:], ()):
                forbid(allowed, token)
        return allowed
