"""What a check returns."""

from typing import Literal, NamedTuple


class Outcome(NamedTuple):
    status: Literal["passed", "skipped", "failed"]
    detail: str
