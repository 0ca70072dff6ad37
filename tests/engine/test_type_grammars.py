"""Random walks through a type's grammar, without a model. The type must accept every text that a walk completes.

Set TYPE_SWEEP to the number of generated types, for a longer sweep.
"""

import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import ipaddress
import json
import os
import random
import uuid
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy
import pydantic
import pytest
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, StringConstraints, create_model

from headrace import InvalidRequest, SamplingParams, Token
from headrace.engine.jobs.grammar import Grammars
from headrace.engine.jobs.lark import Lark
from headrace.engine.jobs.replies.formats import EVERY_MARKER, FORMATS
from headrace.engine.jobs.replies.parser import Expected, ReplyParser
from headrace.engine.prompts.structured_output import answer_grammar, calls_grammar, json_schema
from headrace.engine.prompts.tools import read_tools
from headrace.models.files import ModelFiles
from headrace.models.tokenizers.tokenizer import Tokenizer
from tests.checkpoints import VOCABULARY, save_tokenizer

EOS = 2


class Walker:
    def __init__(self, folder):
        save_tokenizer(folder)
        self._tokenizer = Tokenizer(ModelFiles(str(folder)), "llama", None, False)
        self.grammars = Grammars(self._tokenizer, VOCABULARY, frozenset([EOS]), EVERY_MARKER)
        self._id = {each: self._tokenizer.encode(each)[0] for each in '"]},09 e'}

    def grammar(self, kind):
        lark = Lark({})
        return self.grammars.compile(lark.finish(answer_grammar(lark, SamplingParams(schema=kind))))

    def allows(self, kind, value):
        matcher = self.grammar(kind).after(json.dumps(value, ensure_ascii=False))
        return bool(matcher and matcher.may_end)

    def walk(self, grammar, rng, most=150):
        """Each walk favours one character, which takes it to the edges: long runs of 9, blank strings, many items."""
        weights = numpy.ones(8 * self.grammars.mask_size)
        weights[[self._id[each] for each in '"]}'] + [EOS]] = rng.choice([1, 10, 60])
        weights[self._id[rng.choice(",09 e")]] = rng.choice([1, 300])
        matcher, ids = grammar.after(""), []
        while not matcher.ended and len(ids) < most:
            mask = numpy.unpackbits(numpy.frombuffer(matcher.mask(frozenset([EOS]), False), "u1"), bitorder="little")
            sums = (mask * weights).cumsum()
            if (token := int(sums.searchsorted(rng.random() * sums[-1], "right"))) == EOS:
                break
            matcher.advance(token)
            ids.append(token)
        return self._tokenizer.decode(ids) if matcher.may_end else None

    def check(self, kind, walks):
        grammar, rng = self.grammar(kind), random.Random(0)
        texts = set(filter(None, (self.walk(grammar, rng) for _ in range(walks))))
        for text in sorted(texts, key=len):
            try:
                json_schema(kind).parse(text)
            except ValueError as error:
                pytest.fail(f"{text!r} of {kind}: {error}", pytrace=False)
        return texts


@pytest.fixture(scope="module")
def walker(tmp_path_factory):
    return Walker(tmp_path_factory.mktemp("tokenizer"))


def limited(kind, **limits):
    return Annotated[kind, Field(**limits)]


def same(value):
    return value


Colour = enum.Enum("Colour", {"RED": "red", "BLUE": "blue", "GREEN": "a.b"})
Level = enum.IntEnum("Level", {"LOW": 1, "HIGH": 2})
Pair = NamedTuple("Pair", [("left", bool), ("right", Colour)])  # noqa: UP014
DAY, NOON = dt.date(2024, 2, 27), dt.datetime(2024, 2, 27, 12, 30)
# Each type comes with a value that its grammar must allow.
KEYS = {
    "str": (str, "é"),
    "pattern": (limited(str, pattern="^k[0-9]$"), "k1"),
    "open pattern": (limited(str, pattern="^x-"), "x-é"),
    "short": (limited(str, max_length=2), "éé"),
    "long": (limited(str, min_length=3), "abcd"),
    "pattern and length": (limited(str, pattern=r"^[a-z]\w*$", min_length=2, max_length=3), "a_1"),
    "open pattern and length": (limited(str, pattern="^x", max_length=3), "x-y"),
    "either pattern": (limited(str, pattern="^a$|^b[0-9]$"), "b1"),
    "any case": (limited(str, pattern="(?i)^k[a-c]$"), "Kb"),
    "stripped": (Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=3)], "a b"),
    "price": (limited(decimal.Decimal, gt=0, max_digits=4, decimal_places=2), "0.05"),
    "int": (int, "-12"),
    "positive": (pydantic.PositiveInt, "100"),
    "range": (limited(int, gt=-13, le=207), "-12"),
    "multiple": (limited(int, ge=0, le=100, multiple_of=25), "75"),
    "validated": (Annotated[int, AfterValidator(same)], "3"),
    "float": (float, "1.5"),
    "fraction of one": (limited(float, ge=0, le=1), "0.25"),
    "bool": (bool, "true"),
    "enum": (Colour, "a.b"),
    "int enum": (Level, "2"),
    "literal": (Literal["a", "b", "c"], "b"),
    "union": (int | Literal["all"], "all"),
    "uuid": (uuid.UUID, "c232ab00-9414-11ec-b3c8-9f6bdeced846"),
    "date": (dt.date, "2024-02-29"),
    "later date": (limited(dt.date, gt=DAY), "2024-02-28"),
    "datetime": (dt.datetime, "2024-02-29T10:00:00Z"),
    "decimal": (decimal.Decimal, "1.50"),
    "address": (ipaddress.IPv4Address, "10.0.0.255"),
}
SIZES = [{}, {"min_length": 1}, {"max_length": 1}, {"min_length": 1, "max_length": 2}]
VALUES = {
    "float multiple": (limited(float, multiple_of=0.1), 12.3),
    "bounded union": (limited(int | float, ge=0, le=9), 1.5),
    "bound after a validator": (Annotated[int, AfterValidator(same), Field(ge=3, lt=9)], 8),
    "size after a validator": (Annotated[list[bool], BeforeValidator(same), Field(min_length=1)], [True]),
    "sized union": (limited(list[bool] | str, min_length=2, max_length=3), "ab"),
    "sequence": (limited(Sequence[bool], min_length=1, max_length=2), [True]),
    "deque": (limited(collections.deque[bool], min_length=1, max_length=2), [True]),
    "mapping": (limited(Mapping[int, bool], min_length=1), {"1": True}),
    "ordered": (limited(collections.OrderedDict[int, bool], min_length=1), {"1": True}),
    "counter": (collections.Counter[Colour], {"red": 2}),
    "set": (limited(frozenset[Colour], min_length=1), ["red"]),
    "named tuple": (Pair, [True, "red"]),
    "two of three": (limited(dict[Colour, bool], min_length=2, max_length=2), {"red": True, "a.b": False}),
    "both booleans": (limited(dict[bool, bool], min_length=2), {"true": True, "false": False}),
    "three of a range": (limited(dict[limited(int, ge=1, le=4), bool], min_length=3), dict.fromkeys("124", True)),
    "stripped": (Annotated[str, StringConstraints(strip_whitespace=True, min_length=2, max_length=4)], "a b"),
    "configured": (
        create_model("M", __config__=ConfigDict(str_min_length=1, str_max_length=2), a=(str, ...)),
        {"a": "b"},
    ),
    "dates": (limited(dt.date, ge=DAY, lt=dt.date(2031, 1, 1)), "2030-12-31"),
    "past": (pydantic.PastDate, "1999-12-31"),
    "future": (pydantic.FutureDate, "2999-01-01"),
    "datetimes": (limited(dt.datetime, gt=NOON, le=NOON.replace(day=29)), "2024-02-27T12:30:01"),
    "aware datetimes": (limited(dt.datetime, ge=NOON.replace(tzinfo=dt.timezone.min)), "2025-01-01T00:00:00Z"),
    "times": (limited(dt.time, ge=dt.time(9), lt=dt.time(17, 30)), "17:29:59"),
    "complex": (complex, "1+2j"),
    "fraction": (fractions.Fraction, "1/3"),
    "interface": (ipaddress.IPv4Interface, "10.1.2.3/24"),
    "bytes": (limited(bytes, min_length=1, max_length=2), "ab"),
    "secret": (limited(pydantic.SecretStr, min_length=1, max_length=2), "ab"),
    "any": (limited(dict[str, Any], max_length=1), {"a": [1]}),
}


@pytest.mark.parametrize("name", KEYS)
def test_a_dictionary_gets_only_keys_and_sizes_that_it_accepts(walker, name):
    key, example = KEYS[name]
    for size in SIZES:
        kind = create_model("Answer", v=(limited(dict[key, bool], **size), ...))
        assert walker.check(kind, walks=12) and walker.allows(kind, {"v": {example: True}})


@pytest.mark.parametrize("name", VALUES)
def test_a_value_keeps_to_its_constraints(walker, name):
    kind = create_model("Answer", v=(VALUES[name][0], ...))
    assert walker.check(kind, walks=40) and walker.allows(kind, {"v": VALUES[name][1]})


def test_a_dictionary_may_be_the_whole_type(walker):
    assert walker.check(limited(dict[Colour, Pair], min_length=2), walks=12)


def some_type(rng, depth):
    if not depth:
        return rng.choice([*KEYS.values(), *VALUES.values()])[0]
    inner, size = some_type(rng, depth - 1), rng.choice(SIZES)
    return rng.choice(
        [
            lambda: limited(list[inner], **size),
            lambda: limited(tuple[inner, ...], **size),
            lambda: limited(dict[rng.choice(list(KEYS.values()))[0], inner], **size),
            lambda: limited(dict[rng.choice(list(KEYS.values()))[0], inner] | None, **size),
            lambda: create_model("Inner", a=(inner, Field(alias="A")), b=(some_type(rng, 0), None)),
            lambda: inner | some_type(rng, 0),
        ]
    )()


def test_generated_types_accept_their_walks(walker):
    count = int(os.environ.get("TYPE_SWEEP", 40))
    kinds = [create_model("Answer", v=(some_type(random.Random(seed), 2), ...)) for seed in range(count)]
    assert sum(bool(walker.check(kind, walks=8)) for kind in kinds) > 0.8 * count


class Cat(pydantic.BaseModel):
    pet: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    pet: Literal["dog"] = "dog"


ARGUMENTS = [
    *(
        limited(dict[KEYS[name][0], bool], **SIZES[3])
        for name in ("range", "open pattern", "enum", "union", "datetime")
    ),
    *(VALUES[name][0] for name in ("two of three", "dates", "bounded union")),
    limited(Cat | Dog, discriminator="pet"),
    limited(decimal.Decimal, gt=0, max_digits=4, decimal_places=2),
]


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "gemma4", "lfm"])
def test_a_calls_arguments_fit_their_types_in_every_notation(walker, name):
    rng = random.Random(0)
    for argument in ARGUMENTS:
        typed = json_schema(create_model("Arguments", v=(argument, ...)))
        lark, reply = Lark(walker.grammars.special), Token(id=0)
        tools = {"f": typed.enforced}
        grammar = walker.grammars.compile(lark.finish(calls_grammar(lark, FORMATS[name], tools, several=False)))
        texts = list(filter(None, (walker.walk(grammar, rng, most=300) for _ in range(8))))
        for text in texts:
            ReplyParser(FORMATS[name], Expected(tools)).feed(text, reply, last=True)
        assert len(reply.tool_calls) == len(texts) > 0, (argument, reply.text)
        for call in reply.tool_calls:
            typed.parse(json.dumps(call.arguments))


STRUCT_KEYS = [
    int,
    Annotated[int, msgspec.Meta(ge=1, lt=30)],
    Annotated[str, msgspec.Meta(pattern="^k[0-9]$")],
    Annotated[str, msgspec.Meta(max_length=2)],
    Colour,
    uuid.UUID,
    dt.date,
]


@pytest.mark.parametrize("key", STRUCT_KEYS, ids=range(len(STRUCT_KEYS)))
def test_a_msgspec_dictionary_does_too(walker, key):
    inner = msgspec.defstruct("Inner", [("v", Annotated[dict[key, bool], msgspec.Meta(min_length=1)])], rename="upper")
    assert walker.check(msgspec.defstruct("Answer", [("a", tuple[list[inner] | None, dict[key, bool]])]), walks=30)


def test_an_integer_key_is_allowed_exactly_within_its_bounds(walker):
    rng = random.Random(0)
    for _ in range(12):
        low, high = sorted(rng.randint(-12, 12) * rng.choice([1, 10, 97]) for _ in range(2))
        kind = dict[limited(int, ge=low, le=high), bool]
        near = {edge + step for edge in (low, high, 0, 100, -100, (low + high) // 2) for step in (-10, -1, 0, 1, 10)}
        assert {n for n in near if walker.allows(kind, {n: True})} == {n for n in near if low <= n <= high}


def holders(field):
    def function(v: field): ...

    yield json_schema, create_model("Answer", v=(field, ...))
    yield json_schema, list[create_model("Answer", v=(field, None))]
    yield json_schema, dataclasses.make_dataclass("Answer", [("v", field)])
    yield (lambda tool: read_tools(SamplingParams(tools=[tool]))), function


@pytest.mark.parametrize(
    ("field", "named"),
    [
        (limited(int, validation_alias=pydantic.AliasPath("a", 0)), r"AliasPath\('a', 0\)"),
        (limited(int, validation_alias=pydantic.AliasPath("a")), r"AliasPath\('a'\)"),
        (limited(int, validation_alias=pydantic.AliasChoices(pydantic.AliasPath("a", "b"))), "AliasChoices"),
        (pydantic.Json[int], "Json type"),
        (list[pydantic.Json] | None, "Json type"),
    ],
)
def test_a_field_that_no_grammar_can_fill_is_refused_by_name(field, named):
    for read, holder in holders(field):
        with pytest.raises(InvalidRequest, match=named):
            read(holder)


def test_an_alias_path_is_served_if_the_field_has_a_plain_name_too(walker):
    path = pydantic.AliasPath("a", 0)
    by_name = ConfigDict(populate_by_name=True)
    assert walker.check(create_model("M", __config__=by_name, v=(bool, Field(validation_alias=path))), walks=4)
    assert walker.check(create_model("M", v=(bool, Field(validation_alias=pydantic.AliasChoices(path, "b")))), walks=4)
