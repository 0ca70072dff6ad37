"""The engines of a process keep one account of memory.

A KV cache takes its memory only as it fills, so what is free may already be promised to another engine. A new engine
plans without that memory, except for a part of any default-sized KV cache, whose owner is then told to give it up.
"""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple


class Promised(NamedTuple):
    """These are bytes of a device that a plan counts and that are still free."""

    total: int = 0
    spare: int = 0  # the part that may go to another engine


@dataclass(eq=False)
class Claim:
    device: str
    promised: Callable[[], Promised]  # any thread may call it
    on_change: Callable[[], None] = lambda: None  # is told when `ceded` has changed, on any thread
    lent: "dict[Claim, int]" = field(default_factory=dict)  # bytes, by the engine that took them

    @property
    def ceded(self) -> int:
        return sum(list(self.lent.values()))


def _canonical(device: str) -> str:
    return device.removesuffix(":0")


class Account:
    """Hold `lock` from reading `promised` until the claim for the resulting plan is open."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._claims: list[Claim] = []

    def promised(self, device: str) -> Promised:
        each = [claim.promised() for claim in list(self._claims) if claim.device == _canonical(device)]
        return Promised(*map(sum, zip(Promised(), *each)))

    def open(self, device: str, size: int, spare: int, free: int) -> Claim:
        """Claims `size` bytes. The other engines give up, in proportion, whatever `free` then lacks."""
        claim = Claim(_canonical(device), lambda: Promised(size, spare))
        others = {each: each.promised() for each in self._claims if each.device == claim.device}
        lacking = size + sum(each.total for each in others.values()) - free
        all_spare = sum(each.spare for each in others.values())
        for other, promised in others.items():
            if lacking > 0 and promised.spare:
                other.lent[claim] = promised.spare * min(lacking, all_spare) // all_spare
                other.on_change()
        self._claims.append(claim)
        return claim

    def close(self, claim: Claim) -> None:
        with self.lock:
            self._claims = [each for each in self._claims if each is not claim]
        claim.promised, claim.on_change = Promised, lambda: None  # they refer to the engine's weights
        for other in self._claims:
            if other.lent.pop(claim, 0):
                other.on_change()


ACCOUNT = Account()
os.register_at_fork(after_in_child=ACCOUNT.__init__)  # type: ignore[misc]  # no engine comes along into a child
