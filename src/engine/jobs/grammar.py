"""This module compiles grammars with llguidance, and tracks each request's position in its grammar."""

import threading
from collections import OrderedDict
from collections.abc import Iterable

import llguidance

from ...errors import InvalidRequest, RequestFailed
from ...kernels.step import mask_bytes
from ...models.tokenizers.tokenizer import Tokenizer
from ...sizes import KiB, MiB

_CACHE_BYTES = 32 * MiB
# llguidance doesn't report a grammar's memory. These sizes were measured. Real use grows with the lexer states visited.
_BYTES_PER_GRAMMAR, _BYTES_PER_CHARACTER = 256 * KiB, 256
_LIMITS = llguidance.LLParserLimits(max_items_in_row=16384, step_max_items=200_000, verbose_errors=False)
_TRIAL_TOKENS = 4
_SPECIAL_PREFIX = b"\xff"  # llguidance writes this byte before a special token


class Grammars:
    """This class compiles grammars for one model's tokenizer, and caches the most recently used."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: frozenset[int], markers: str) -> None:
        """`markers` contains the text of every reply marker. This holds the GIL for a while, so call it during
        loading."""
        self.mask_size = mask_bytes(vocabulary)
        self.special: dict[str, int] = {}  # the markers that are special tokens, which a grammar must name by id
        self.spelled: dict[int, list[int]] = {}  # the text of each of those tokens, as ordinary tokens
        self._problem = ""
        self._cache: OrderedDict[str, Grammar] = OrderedDict()
        self._cached_bytes = 0
        self._lock = threading.Lock()
        size = max(vocabulary, tokenizer.fast.get_vocab_size())
        end = tokenizer.eos if tokenizer.eos in end_tokens else min(end_tokens, default=None)
        try:
            self.tokenizer = llguidance.LLTokenizer(tokenizer.fast.to_str(), n_vocab=size, eos_token=end)
        except ValueError as error:
            self._problem = f"This model's tokenizer can't be used with a grammar: {error}"
            return
        found = tokenizer.added_in(markers).items()
        self.special = {
            text: token for text, token in found if token < vocabulary and self.tokenizer.is_special_token(token)
        }
        for text, token in self.special.items():
            self.spelled[token] = [each for character in text for each in self.tokenizer.greedy_tokenize(character)]

    def compile(self, lark: str) -> "Grammar":
        if self._problem:
            raise InvalidRequest(self._problem)
        with self._lock:
            if grammar := self._cache.get(lark):
                self._cache.move_to_end(lark)
                return grammar
        grammar = Grammar(self, lark)
        with self._lock:
            if lark not in self._cache and _estimated_bytes(lark) <= _CACHE_BYTES:
                self._cache[lark] = grammar
                self._cached_bytes += _estimated_bytes(lark)
            while self._cached_bytes > _CACHE_BYTES:
                self._cached_bytes -= _estimated_bytes(self._cache.popitem(last=False)[0])
        return grammar


def _estimated_bytes(lark: str) -> int:
    return _BYTES_PER_GRAMMAR + _BYTES_PER_CHARACTER * len(lark)


class Grammar:
    def __init__(self, grammars: Grammars, lark: str) -> None:
        self._tokenizer = grammars.tokenizer
        self._mask_size = grammars.mask_size
        self._markers = grammars.spelled
        self._lock = threading.Lock()
        self._start = matcher = llguidance.LLMatcher(
            self._tokenizer, llguidance.LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS
        )
        trial = matcher.deep_copy()
        # The first masks cost the most, and they expose a grammar that allows nothing or exceeds the parser's limits.
        for _ in range(_TRIAL_TOKENS):
            if not trial.is_stopped() and (allowed := int.from_bytes(trial.compute_bitmask(), "little")):
                trial.consume_token((allowed & -allowed).bit_length() - 1)
        problems = [trial.get_error()] if trial.is_error() else matcher.get_grammar_warnings()
        if problems:
            raise InvalidRequest(f"The schema, regex, grammar or tools can't be enforced: {problems[0][:400]}")

    def after(self, text: str) -> "Matcher | None":
        """Returns a matcher that has consumed `text`, or None if the grammar rejects it."""
        with self._lock:
            matcher = Matcher(self._start.deep_copy(), self._tokenizer, self._mask_size, self._markers)
        return matcher if matcher.try_advance(self._tokenizer.tokenize_str(text) if text else ()) else None


class Matcher:
    """A matcher is one request's position in its grammar. It follows the output, so preemption doesn't affect it."""

    def __init__(
        self, matcher: llguidance.LLMatcher, tokenizer: llguidance.LLTokenizer, size: int, markers: dict[int, list[int]]
    ) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._size = size
        self._markers = markers  # the text of each special token, as ordinary tokens

    @property
    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def ended(self) -> bool:
        return self._matcher.is_stopped()

    def mask(self, end_tokens: frozenset[int], in_call: bool) -> bytearray:
        """Returns the bitmask of allowed tokens. In a tool call, a marker's token is allowed wherever its text is."""
        allowed = bytearray(self._matcher.compute_bitmask()[: self._size])
        if self._matcher.is_error():
            raise RequestFailed(f"The grammar could not go on: {self._matcher.get_error()[:400]}")
        quotable = self._markers.keys() - end_tokens if in_call else ()
        spelled = [token for token in quotable if self.allows(self._markers[token])]
        for token in (*spelled, *(end_tokens if self.may_end else ())):
            allow(allowed, token)
        return allowed

    def allows(self, tokens: list[int]) -> bool:
        return self._matcher.validate_tokens(tokens) == len(tokens)

    def try_advance(self, tokens: Iterable[int]) -> bool:
        for token in tokens:
            spelled = self._markers[token] if token in self._markers and not self.allows([token]) else [token]
            if self.ended or self._matcher.try_consume_tokens(spelled) < len(spelled):
                return False
        return True

    def look_past(self, token: int) -> "tuple[Matcher, bytes] | None":
        """Returns a copy that has consumed `token` and the text that must follow it, and that text."""
        ahead = Matcher(copy := self._matcher.deep_copy(), self._tokenizer, self._size, self._markers)
        if not ahead.try_advance([token]):
            return None
        forced = b"" if ahead.ended else copy.compute_ff_bytes().partition(_SPECIAL_PREFIX)[0]
        return (ahead, forced) if ahead.try_advance(self._tokenizer.tokenize_bytes(forced) if forced else ()) else None

    def advance(self, token: int) -> None:
        if token in self._markers and not self.allows([token]):
            self._matcher.consume_tokens(self._markers[token])
        else:
            self._matcher.consume_token(token)
        if self._matcher.is_error():
            raise RequestFailed(f"The grammar could not go on: {self._matcher.get_error()[:400]}")


def forbid(mask: bytearray, token: int) -> None:
    mask[token // 8] &= ~(1 << token % 8)


def allow(mask: bytearray, token: int) -> None:
    mask[token // 8] |= 1 << token % 8
