"""Extracts pydantic models from free text, using structured output."""

import sys
from typing import Literal

from pydantic import BaseModel, Field

from headrace import Engine

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
NOTES = ["Two teas for table five, please.", "We would like 4 cups of coffee."]


class Order(BaseModel):
    drink: Literal["tea", "coffee", "juice"]
    cups: int = Field(ge=1, le=20)


with Engine(MODEL) as engine:
    chats = ([{"role": "user", "content": f"Write this order as JSON: {note}"}] for note in NOTES)
    for result in engine.map(chats, schema=Order, temperature=0, ordered=True):
        print(repr(result.parsed or result.parse_error))
