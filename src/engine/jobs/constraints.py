"""Constraints decide which tokens a request may generate next, according to the part of the reply that it is in.

Reasoning is unconstrained, up to its token budget. The output constraint (a schema, regex, grammar, choice or required
tool call) applies to everything after the reasoning. Without one, the tools' grammar applies to a tool call once the
model has opened it.
"""

from collections import deque
from dataclasses import dataclass

from ...errors import RequestFailed
from .grammar import Grammar, Matcher, allow, forbid
from .replies.formats import Reasoning
from .replies.parser import ReplyParser


@dataclass
class Rules:
    mask_size: int
    end_tokens: frozenset[int]
    output_grammar: Grammar | None = None
    stop_tokens: frozenset[int] = frozenset()  # the end tokens that came from `stop_token_ids`
    reasoning_mark: str = ""  # the text that `output_grammar` accepts in place of the whole reasoning
    call_grammar: Grammar | None = None
    reasoning_tokens: int | None = None
    closings: dict[Reasoning, list[int]] | None = None


class Constraints:
    def __init__(self, rules: Rules, reply: ReplyParser | None, matcher: Matcher | None) -> None:
        self._rules = rules
        self._reply = reply
        self.matcher = matcher
        self._forced: deque[int] = deque()
        self._reasoning_tokens = 0
        self._follow_reply()

    @property
    def may_end(self) -> bool:
        """Whether the output so far satisfies the grammar, so that it may end here."""
        return bool(self.matcher and self.matcher.may_end)

    def allows(self, token: int) -> bool:
        """Returns whether a grammar applies, and could go on with this token."""
        return bool(self.matcher and self.matcher.allows([token]))

    @property
    def reasoning_budget(self) -> int | None:
        return self._rules.reasoning_tokens

    @property
    def closes_reasoning(self) -> bool:
        """Whether the next token is part of the marker that closes the reasoning at its budget."""
        return bool(self._forced)

    @property
    def mask_may_change(self) -> bool:
        """Whether the mask may differ after every token. While this is False, the mask is constant."""
        return bool(self._forced or self.matcher)

    def mask(self) -> bytearray | None:
        if self.matcher:
            return self.matcher.mask(self._rules.end_tokens, bool(self._reply and self._reply.in_call))
        if self._forced:
            allowed = bytearray(self._rules.mask_size)
            allow(allowed, self._forced[0])
            return allowed
        if not self._rules.output_grammar:
            return None
        allowed = bytearray(b"\xff") * self._rules.mask_size
        for token in self._rules.end_tokens - self._rules.stop_tokens:  # the constrained output is yet to come
            forbid(allowed, token)
        return allowed

    def advance(self, token: int, was_reasoning: bool) -> bool:
        """Consumes a token that the reply parser has already seen, and returns whether the output must end."""
        if self._forced:
            self._forced.popleft()
        elif self.matcher:
            self.matcher.advance(token)
        elif was_reasoning:
            self._reasoning_tokens += 1
        self._follow_reply()
        if not (self.matcher and self.matcher.ended):
            return False
        if not self._rules.output_grammar:
            self.matcher = None
        return self._rules.output_grammar is not None

    def _follow_reply(self) -> None:
        rules, reply = self._rules, self._reply
        if not reply:
            return
        if reply.reasoning:
            self.matcher = None
            spent = rules.reasoning_tokens is not None and self._reasoning_tokens >= rules.reasoning_tokens
            if spent and rules.closings and not self._forced:
                self._forced.extend(rules.closings[reply.reasoning])
            return
        self._forced.clear()
        if rules.output_grammar and reply.after_reasoning is not None and not self.matcher:
            # The token that closed the reasoning was unconstrained, and may include text after the closing marker.
            self.matcher = rules.output_grammar.after(rules.reasoning_mark + reply.after_reasoning)
            self.matcher = self.matcher or rules.output_grammar.after(rules.reasoning_mark)
            if not self.matcher:
                raise RequestFailed("The grammar could not go on after the reasoning.")
        elif rules.call_grammar and reply.after_opening is not None:
            matcher = rules.call_grammar.after(reply.after_opening)
            self.matcher = None if matcher and matcher.ended else matcher
