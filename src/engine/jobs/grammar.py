"""Constrains output with llguidance."""

import functools
import threading

import llguidance

from ...errors import InvalidRequest, RequestFailed
from ...kernels.step import mask_bytes
from ...models.tokenizers.tokenizer import Tokenizer
from ..devices.hardware import return_freed_memory


class Grammars:
    """Compiles Lark grammars for one model, and keeps the latest."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: frozenset[int]) -> None:
        size = max(vocabulary, tokenizer.fast.get_vocab_size())
        end = tokenizer.eos if tokenizer.eos in end_tokens else min(end_tokens, default=None)
        try:
            self._tokenizer = llguidance.LLTokenizer(tokenizer.fast.to_str(), n_vocab=size, eos_token=end)
        except ValueError as error:
            raise InvalidRequest(f"This model's tokenizer can't be used with a grammar: {error}") from error
        return_freed_memory()
        self.end_token: int = self._tokenizer.eos_token
        self._mask_bytes = mask_bytes(vocabulary)
        self._compiled = functools.lru_cache(maxsize=128)(functools.partial(_compile, self._tokenizer))
        self._lock = threading.Lock()

    def start(self, lark: str) -> "Matcher":
        matcher = self._compiled(lark)
        with self._lock:
            return Matcher(matcher.deep_copy(), self._mask_bytes)


def _compile(tokenizer: llguidance.LLTokenizer, lark: str) -> llguidance.LLMatcher:
    matcher = llguidance.LLMatcher(tokenizer, llguidance.LLMatcher.grammar_from_lark(lark), log_level=0)
    if not matcher.is_error():
        matcher.compute_bitmask()  # the first mask is the dearest, and shows a grammar that allows nothing
    problems = [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings()
    if problems:
        raise InvalidRequest(f"The schema, regex or tools can't be enforced: {problems[0][:400]}")
    return matcher


class Matcher:
    """One request's place in its grammar. It follows the output, so preemption does not touch it."""

    def __init__(self, matcher: llguidance.LLMatcher, size: int) -> None:
        self._matcher = matcher
        self._size = size

    def mask(self) -> bytes:
        allowed = self._matcher.compute_bitmask()
        self._check()
        return allowed[: self._size]

    def advance(self, token: int) -> bool:
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RequestFailed(f"The grammar could not go on: {self._matcher.get_error()[:400]}")
