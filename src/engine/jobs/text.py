"""Turns tokens into text as they come, holding back what a later token could still change."""

import bisect
from collections.abc import Iterable
from functools import partial

from tokenizers.decoders import DecodeStream

from ...models.tokenizers.tokenizer import Tokenizer

_LONGEST_WAIT = 64  # tokens without a whole character. Past it they are invalid bytes, and would cost ever more.


class Detokenizer:
    """`continues` is for output that goes on from raw text, and so keeps its leading space."""

    def __init__(self, tokenizer: Tokenizer, continues: bool, skips_special: bool = True) -> None:
        self._skips_special = skips_special
        self._decode = partial(tokenizer.decode, skip_special_tokens=skips_special)
        self._tokenizer = tokenizer
        self._restart(tokenizer.ordinary if continues else [])

    def _restart(self, context: list[int]) -> None:
        self._stream = DecodeStream(skip_special_tokens=self._skips_special)
        self._context = context
        self._held: list[int] = []
        for token in context:
            self._stream.step(self._tokenizer.fast, token)

    def push(self, token: int) -> str:
        if token in self._tokenizer.special and self._skips_special:
            return ""
        self._held.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer.fast, token)
        except Exception:  # invalid bytes changed how the text before them decodes
            return self.flush()
        if text is None:
            return self.flush() if len(self._held) >= _LONGEST_WAIT else ""
        self._context = self._tokenizer.ordinary
        self._held.clear()
        return text

    def push_all(self, tokens: list[int]) -> str:
        """The same as pushing each, and many times as quick unless some are not whole characters."""
        decode = self._decode
        text = decode(self._context + tokens)[len(decode(self._context)) :]
        if self._held or not text or "\ufffd" in text:
            return "".join(map(self.push, tokens))
        self._restart(self._tokenizer.ordinary)
        return text

    def flush(self) -> str:
        if not self._held:
            return ""
        decode = self._decode
        text = decode(self._context + self._held)[len(decode(self._context)) :]
        self._restart(self._tokenizer.ordinary)
        return text


class Markers:
    """Finds any of some strings in text that arrives in pieces."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = sorted(markers)
        self._initials = {marker[0] for marker in self._markers}
        self.held = ""  # what may be the start of one

    def scan(self, piece: str) -> tuple[str, str | None, str]:
        """The text that is certain to come before any marker, the marker if one is complete, and the rest."""
        text = self.held + piece
        found = [(at, len(marker), marker) for marker in self._markers if (at := text.find(marker)) >= 0]
        if found:
            at, length, marker = min(found)
            self.held = ""
            return text[:at], marker, text[at + length :]
        safe = next((at for at in range(len(text)) if text[at] in self._initials and self._begun(text[at:])), len(text))
        self.held = text[safe:]
        return text[:safe], None, ""

    def _begun(self, text: str) -> bool:
        at = bisect.bisect_left(self._markers, text)
        return at < len(self._markers) and self._markers[at].startswith(text)
