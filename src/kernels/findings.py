"""The outcome of one check of a machine, as the self-test and `headrace doctor` report it."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    name: str
    status: Literal["passed", "skipped", "failed"]
    detail: str
