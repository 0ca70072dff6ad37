"""This module detokenizes incrementally, holding back text that a later token could change."""

from functools import partial

from tokenizers.decoders import DecodeStream

from ...models.tokenizers.tokenizer import Tokenizer

_LONGEST_WAIT = 64  # tokens held without a whole character; more must be invalid bytes, and cost ever more to decode


class Detokenizer:
    """A detokenizer decodes one output. Set `continues` if that extends a raw prompt, to keep its leading space."""

    __slots__ = (
        "_after_fixed_text", "_context", "_decode", "_held", "_known_texts", "_skips_special", "_stream", "_tokenizer",
    )  # fmt: skip

    def __init__(self, tokenizer: Tokenizer, continues: bool, skips_special: bool = True) -> None:
        self._skips_special = skips_special
        self._decode = partial(tokenizer.decode, skip_special_tokens=skips_special)
        self._tokenizer = tokenizer
        self._known_texts = tokenizer.known_texts
        self._restart(tokenizer.ordinary if continues else [])

    def _restart(self, context: list[int]) -> None:
        self._stream = DecodeStream(skip_special_tokens=self._skips_special)
        self._context = context
        self._held: list[int] = []
        # Whether the last token decoded to whole characters by itself. Any such token is as good a context as another,
        # so `_stream` need not see those whose text is cached.
        self._after_fixed_text = False
        for token in context:
            self._stream.step(self._tokenizer.fast, token)

    def push(self, token: int) -> str:
        """Returns the text that this token completes. Most tokens always add the same text, which the tokenizer
        caches."""
        if self._after_fixed_text and token < len(self._known_texts) and (text := self._known_texts[token]):
            return text
        return self._decode_next(token)

    def _decode_next(self, token: int) -> str:
        if token in self._tokenizer.special and self._skips_special:
            return ""
        self._held.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer.fast, token)
        except Exception:  # invalid bytes changed how the text before them decodes
            return self.flush()
        if text is None:
            self._after_fixed_text = False
            return self.flush() if len(self._held) >= _LONGEST_WAIT else ""
        is_fixed = len(self._held) == 1 and "\ufffd" not in text and self._tokenizer.has_fixed_text(token)
        if is_fixed and self._after_fixed_text:
            self._known_texts[token] = text
        self._after_fixed_text = is_fixed
        self._context = self._tokenizer.ordinary
        self._held.clear()
        return text

    def push_all(self, tokens: list[int]) -> str:
        """Returns the same text as pushing each token, but much faster unless some tokens are partial characters."""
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
