"""Whatever a type's grammar lets through, the type accepts."""

import datetime
import decimal
import enum
import ipaddress
import pathlib
import random
import uuid
from typing import Annotated, Literal

import msgspec
import pydantic
import pytest
from pydantic import BaseModel, Field

from headrace import Request, SamplingParams


class Cat(BaseModel):
    pet: Literal["cat"] = "cat"


class Dog(BaseModel):
    pet: Literal["dog"] = "dog"


Colour = enum.Enum("Colour", {"RED": "red", "BLUE": "blue"})
WORD = Annotated[str, Field(max_length=4)]
SMALL = Annotated[int, Field(gt=-5, le=300)]
KEYS = [Colour, Literal["a", "b"], int, uuid.UUID, datetime.date]
LEAVES = [
    *(bool, int, None, WORD, SMALL, Colour, Literal[1, "one"], Annotated[float, Field(ge=0, lt=1)]),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, pydantic.AwareDatetime),
    *(pydantic.NaiveDatetime, uuid.UUID, pydantic.UUID4, ipaddress.IPv4Address, pydantic.HttpUrl, decimal.Decimal),
    pathlib.Path,
    Annotated[bytes, Field(max_length=3)],
    Annotated[decimal.Decimal, Field(max_digits=4, decimal_places=2)],
    Annotated[decimal.Decimal, Field(max_digits=2, decimal_places=2)],
    Annotated[decimal.Decimal, Field(gt=0, max_digits=5, decimal_places=2)],
    Annotated[Cat | Dog, Field(discriminator="pet")],
    Annotated[set[Literal["a", "b"]], Field(max_length=3)],
]


def some_type(rng, depth):
    def inner():
        return some_type(rng, depth - 1)

    if not depth:
        return rng.choice(LEAVES)
    return rng.choice(
        [
            lambda: Annotated[list[inner()], Field(max_length=2)],
            lambda: tuple[inner(), inner()],
            lambda: Annotated[dict[rng.choice(KEYS), inner()], Field(max_length=2)],
            lambda: pydantic.create_model("Inner", one=(inner(), Field(alias="One")), other=(inner() or bool, None)),
            lambda: pydantic.create_model("Either", value=(inner(), ...)) | None,
        ]
    )()


async def check(engine, kinds, samples):
    requests = [Request("x", SamplingParams(schema=kind), metadata=kind) for kind in kinds for _ in range(samples)]
    results = await engine.generate_many(requests, seed=0, temperature=3, max_tokens=400)
    assert [each.error for each in results if each.error] == []
    whole = [each for each in results if each.finish_reason == "stop"]
    assert [(each.text, each.parse_error) for each in whole if each.parse_error] == []
    assert len(whole) > 0.8 * len(results)


async def test_ordinary_field_types_are_served_and_validate(engine):
    await check(engine, [pydantic.create_model("Answer", value=(leaf, ...)) for leaf in LEAVES], samples=12)


@pytest.mark.parametrize("seed", range(3))
async def test_generated_types_validate(engine, seed):
    rng = random.Random(seed)
    await check(engine, [pydantic.create_model("Answer", value=(some_type(rng, 2), ...)) for _ in range(25)], samples=3)


async def test_msgspec_types_do_too(engine):
    fields = [("price", decimal.Decimal), ("day", datetime.date), ("key", uuid.UUID), ("flags", set[Literal[1, 2]])]
    results = await engine.sample("x", 20, schema=msgspec.defstruct("Sale", fields), seed=0, temperature=3)
    assert [each.parse_error for each in results] == [None] * 20


async def test_what_no_grammar_can_enforce_is_validated_afterwards(engine):
    model = pydantic.create_model("Pair", both=(Annotated[set[bool], Field(min_length=2, max_length=2)], ...))
    results = await engine.sample("x", 30, schema=model, seed=0, temperature=9)
    assert {each.parsed is None for each in results} == {True, False}
    assert all(each.parse_error if each.parsed is None else each.parsed.both == {True, False} for each in results)
