"""This module sets up a request's reply parser and its output constraints."""

import contextlib
import dataclasses
import hashlib
from array import array
from collections.abc import Mapping

from ...errors import InvalidRequest
from ...models.tokenizers.tokenizer import Tokenizer
from ...params import SamplingParams, constraints_in
from ..jobs.constraints import Constraints, Rules
from ..jobs.generation import Prepared
from ..jobs.grammar import Grammar, Grammars
from ..jobs.lark import Lark
from ..jobs.replies.calls import Schema
from ..jobs.replies.formats import EVERY_MARKER
from ..jobs.replies.parser import Expected, ReplyParser
from .chats import ChatWriter, RenderedChat
from .structured_output import ANY_GAP, FIXED_GAP, NO_GAP, Gap, answer_grammar, calls_grammar, parser_of, reply_grammar
from .tools import Tool

_ANSWER_TOKENS = 128  # optional reasoning always leaves this many for structured output


class ReplyRules:
    def __init__(self, tokenizer: Tokenizer, chats: ChatWriter, vocabulary: int, end_tokens: frozenset[int]) -> None:
        self._format = format = chats.format
        self._knows_reasoning = chats.knows_reasoning
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._grammars = Grammars(tokenizer, vocabulary, end_tokens, EVERY_MARKER)
        self._marker_tokens = {
            with_calls: {
                token: text
                for text, token in tokenizer.added_in(EVERY_MARKER if with_calls else format.markers(False)).items()
                if token in tokenizer.special
            }
            for with_calls in (False, True)
        }
        self._markers = {
            with_calls: frozenset(tokenizer.added_in(format.markers(with_calls)).values())
            for with_calls in (False, True)
        }
        self._closings = {each: tokenizer.encode(each.closing) for each in format.reasonings}

    def markers(self, reply: ReplyParser | None) -> frozenset[int]:
        """Returns the tokens that mark the parts of a reply."""
        return self._markers[bool(reply.tools)] if reply else frozenset()

    def for_text(self, prepared: Prepared, params: SamplingParams) -> None:
        if constraints_in(params):
            lark = Lark({})
            output_grammar = self._compile(prepared, lark.finish(answer_grammar(lark, params)))
            rules = Rules(self._grammars.mask_size, prepared.end_tokens, output_grammar)
            prepared.constraints = Constraints(rules, None, output_grammar.after(""))
            prepared.parse = parser_of(params, output_grammar, "")

    def for_chat(
        self, prepared: Prepared, params: SamplingParams, rendered: RenderedChat, tools: list[Tool], must_call: bool
    ) -> None:
        """`params` must be the caller's own, without the model's defaults, except that the seed is filled in."""
        format = self._format
        constrained = must_call or bool(constraints_in(params))
        parameters = {tool.name: tool.parameters for tool in tools}
        several = not must_call if params.parallel_tool_calls is None else params.parallel_tool_calls
        several &= not any(stop in format.calls[0].markers for stop in params.stop)  # stops after one call
        rules = Rules(self._grammars.mask_size, prepared.end_tokens, closings=self._closings)
        rules.reasoning_tokens = params.max_reasoning_tokens
        identity = hashlib.sha256(b"%d" % (params.seed or 0) + array("i", prepared.prompt).tobytes()).digest()
        expected = Expected(parameters, not several, rendered.reasoning, constrained=constrained, identity=identity)
        matcher = None
        if constrained:
            rules.reasoning_tokens = self._reasoning_budget(params, rendered, prepared.limit - len(prepared.prompt))
            may_reason = bool(rendered.reasoning or (rendered.may_reason and rules.reasoning_tokens))
            output_grammar, gap = self._reply_grammar(prepared, params, parameters, must_call, several, may_reason)
            rules.output_grammar = output_grammar
            rules.end_tokens = prepared.end_tokens
            rules.stop_tokens = frozenset(params.stop_token_ids)
            mark = rules.reasoning_mark = format.reasonings[0].opening
            expected = dataclasses.replace(
                expected,
                may_reason=may_reason,
                gap=gap.most,
                allows_after_reasoning=lambda text: output_grammar.after(mark + text) is not None,
            )
            if not rendered.reasoning:
                header = format.content_header if params.continue_final_message else ""
                # If the grammar rejects the reply's given start, that text is a lead-in and only what follows is
                # constrained.
                matcher = output_grammar.after(header + rendered.begun)
                prepared.begun = rendered.begun if matcher else ""
                matcher = matcher or output_grammar.after(header)
            if not must_call:
                prepared.parse = parser_of(params, output_grammar, format.content_header)
        elif tools:
            rules.call_grammar = self._optional_calls(parameters, several)

        reply = prepared.reply = ReplyParser(format, expected)
        if params.skip_special_tokens:
            prepared.marker_tokens = self._marker_tokens[bool(tools)]
        prepared.begun_call = reply.resume(rendered.begun)
        if constrained or rules.call_grammar or rules.reasoning_tokens is not None:
            prepared.constraints = Constraints(rules, reply, matcher)

    def _reasoning_budget(self, params: SamplingParams, rendered: RenderedChat, room: int) -> int:
        """Returns how many of the `room` tokens the model may spend on reasoning before its structured output."""
        if params.max_reasoning_tokens is not None:
            return params.max_reasoning_tokens
        if rendered.reasoning:
            return room // 2
        return max(0, min(room // 2, room - _ANSWER_TOKENS)) if self._knows_reasoning else 0

    def _reply_grammar(
        self,
        prepared: Prepared,
        params: SamplingParams,
        tools: Mapping[str, Schema],
        must_call: bool,
        several: bool,
        may_reason: bool,
    ) -> tuple[Grammar, Gap]:
        """Returns the grammar of the reply, and the gap that it has before the answer."""
        format = self._format
        usual = NO_GAP if format.next_message else ANY_GAP

        def with_gap(gap: Gap) -> tuple[Grammar, Gap]:
            lark = Lark(self._grammars.special)
            options = [(usual, calls_grammar(lark, format, tools, several))] if tools else []
            if not must_call:
                options.append((gap, f"{lark.text(format.content_header)} {answer_grammar(lark, params)}"))
            return self._compile(prepared, reply_grammar(lark, format, options, may_reason)), gap

        grammar, gap = with_gap(usual)
        # If the answer may itself begin with a line break, only a gap of a fixed length can be told apart from it.
        return with_gap(FIXED_GAP) if may_reason and grammar.after("\n") else (grammar, gap)

    def _compile(self, prepared: Prepared, lark: str) -> Grammar:
        grammar = self._grammars.compile(lark)
        prepared.continues_text = True
        if (end := self._grammars.tokenizer.eos_token) < self._vocabulary:
            prepared.end_tokens |= {end}  # a grammar may allow this token even with ignore_eos
        return grammar

    def _optional_calls(self, tools: Mapping[str, Schema], several: bool) -> Grammar | None:
        """Compiles the grammar for calls that the model may choose to make.

        No call is required, so a schema that can't be enforced falls back to any arguments, and then to no grammar.
        """
        anything: Schema = {"type": "object"}
        for parameters in (tools, dict.fromkeys(tools, anything)):
            lark = Lark(self._grammars.special)
            with contextlib.suppress(InvalidRequest, TypeError, ValueError, RecursionError):
                return self._grammars.compile(lark.finish(self._format.calls[0].grammar(lark, parameters, several)))
        return None
