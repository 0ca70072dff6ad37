"""This module turns a structured output constraint into a grammar, and parses the finished output."""

import json
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from ...errors import InvalidRequest, describe
from ...params import SamplingParams
from ..jobs.bad_words import forbidden_texts
from ..jobs.grammar import Grammar
from ..jobs.grammar_limits import check_grammar, check_regexes
from ..jobs.lark import Lark, either, quote
from ..jobs.replies.calls import Schema
from ..jobs.replies.formats import ReplyFormat
from .intake import MAX_DEPTH, map_strings
from .typed_schemas import Typed, from_type

_GAP = r"/\s{1,4}/?"
# The keys under which OpenAI, Anthropic, Gemini, MCP, Ollama and vLLM keep a schema, or another wrapper of one.
_WRAPPER_KEYS = (
    "schema", "json_schema", "response_format", "format", "text", "output_format", "output_config", "function",
    "parameters", "input_schema", "inputSchema", "outputSchema", "response_schema", "responseSchema",
    "response_json_schema", "responseJsonSchema", "json", "guided_json",
)  # fmt: skip
_WRAPPER_TYPES = (None, "json_schema", "json_object", "function")
_KEYWORDS = {
    "$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const", "properties", "patternProperties", "required",
    "additionalProperties", "propertyNames", "minProperties", "maxProperties", "items", "prefixItems", "minItems",
    "maxItems", "pattern", "minLength", "maxLength", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum",
    "multipleOf",
}  # fmt: skip
_ANNOTATIONS = {"$schema", "$id", "$comment", "title", "description", "default", "examples", "format"}


class Gap(NamedTuple):
    """A gap is the line breaks between the reasoning and a constrained output. The parser drops up to `most`."""

    expression: str
    most: int


NO_GAP, ANY_GAP, FIXED_GAP = Gap("", 0), Gap(r"/\n{1,4}/?", 4), Gap(r'"\n\n"', 2)


def answer_grammar(lark: Lark, params: SamplingParams) -> str:
    bad_words = sorted(forbidden_texts(params.bad_words))
    if params.regex is not None:
        check_regexes(params.regex)
        without = f" & ~(/(?s:.*)/ {either(map(quote, bad_words))} /(?s:.*)/)" if bad_words else ""
        return lark.terminal(f"/{llguidance.regex_to_lark(params.regex, '')}/{without}")
    if params.grammar is not None:
        return lark.rule(f"%lark {{\n{_as_lark(params.grammar)}\n}}")
    if params.choices:
        if any(re.search("[\ud800-\udfff]", each) for each in params.choices):
            raise InvalidRequest("One of the choices has a lone surrogate.")
        if not (choices := _without(bad_words, params.choices)):
            raise InvalidRequest("Each of the choices contains one of the bad_words.")
        return lark.plain(choices)
    return lark.json(json_schema(params.schema).enforced)


def _without(words: list[str], texts: Sequence[str]) -> Sequence[str]:
    joined = "\n".join(texts)
    if not (words := [word for word in words if word in joined]):  # far quicker than a search for all of them
        return texts
    pattern = re.compile("|".join(map(re.escape, words)))
    return [text for text in texts if not pattern.search(text)]


def _as_lark(grammar: str) -> str:
    check_grammar(grammar)
    try:
        return any_to_lark(grammar)
    except Exception as error:
        raise InvalidRequest(
            f"grammar is neither Lark, which has a rule `start:`, nor GBNF with a `root ::=` ({str(error)[:300]})."
        ) from error


def calls_grammar(lark: Lark, format: ReplyFormat, tools: Mapping[str, Schema], several: bool) -> str:
    """Returns the expression for blocks of tool calls in the model family's own syntax, including their openings."""
    syntax = format.calls[0]
    openings = [f'" "? {lark.text(each)}' for each in syntax.openings[:2]] if syntax.only_at_start else []
    block = lark.rule(f"{either(openings or [lark.text(syntax.openings[0])])} {syntax.grammar(lark, tools, several)}")
    repeats = several and not format.next_message
    return f"{block} ({_GAP} {block})* {_GAP}" if repeats else block


def reply_grammar(lark: Lark, format: ReplyFormat, options: list[tuple[Gap, str]], may_reason: bool) -> str:
    """Returns the grammar of a whole reply. Reasoning is unconstrained, so its opening marker stands for all of it."""
    bodies = [(gap, lark.rule(body)) for gap, body in options]
    replies = [body for _, body in bodies]
    if may_reason:
        opening = f"{lark.text(format.reasonings[0].opening)} {lark.text(format.next_message)}"
        replies += [f"{opening} {gap.expression} {body}" for gap, body in bodies]
    return lark.finish(" | ".join(replies))


def parser_of(params: SamplingParams, grammar: Grammar, before: str) -> Callable[[str], Any]:
    """Returns the function that parses the output. `before` is the text that the grammar expects ahead of it."""
    if params.schema is not None:
        return json_schema(params.schema).parse
    return partial(_matching, grammar, before)


def _matching(grammar: Grammar, before: str, text: str) -> str:
    """Returns the text after checking that it is a complete match, since a stop string may have cut it short."""
    matcher = grammar.after(before + text)
    if not (matcher and matcher.may_end):
        raise ValueError(f"{text[:80]!r} is only the start of a choice, or of what the regex or grammar allows")
    return text


def _unwrapped(given: Any) -> Any:
    """Returns the schema within any wrappers. Read as a JSON Schema, a wrapper would allow every value."""
    for _ in range(MAX_DEPTH):
        given = json.loads(given) if isinstance(given, str) else given
        if not isinstance(given, Mapping) or given.keys() & _KEYWORDS or given.get("type") not in _WRAPPER_TYPES:
            break
        # "format" is also a keyword, whose value is a string.
        keys = [key for key in _WRAPPER_KEYS if given.get(key) is not None]
        if key := next((key for key in keys if key != "format" or isinstance(given[key], Mapping)), None):
            given = given[key]
        elif given.get("type") == "json_object":
            return {"type": "object"}
        elif unknown := sorted(map(str, given.keys() - _ANNOTATIONS)):
            raise InvalidRequest(
                f"schema has the keys {reprlib.repr(unknown)}, and no JSON Schema in them, so it would allow any "
                'output. Describe an object as {"type": "object", "properties": {...}}.'
            )
        else:
            break
    return given


def json_schema(given: Any) -> Typed:
    try:
        given = _unwrapped(given)
        if not isinstance(given, Mapping):
            return from_type(given)
        schema = map_strings(given, str)
        return Typed(schema, schema, json.loads)
    except InvalidRequest:
        raise
    except Exception as error:
        raise InvalidRequest(
            f"schema must be a pydantic model, a msgspec struct or a JSON Schema ({describe(error)[:300]})."
        ) from error
