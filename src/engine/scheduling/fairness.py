"""This module ranks requests as they are admitted, so that tenants get fair shares. It has no clock or threads.

Among equal priorities it does start-time fair queueing over tokens. A request's tag is the later of two virtual times:
that of the requests being served, and that at which its tenant's earlier requests finish. A request that passes others
in this order takes over their step of arrival, by which different priorities are compared. With one tenant, none does.
"""

import bisect
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

PRIORITY_STEPS = 256  # how many steps later a request counts as having arrived, for each unit of priority
_MOST_PRIORITIES_COMPARED = 16


class Rank(NamedTuple):
    """A lower rank runs first."""

    step: int
    tie: int = 0  # at the same step, the higher priority number is the older request
    tag: int = 0

    @classmethod
    def of(cls, arrival: int, priority: int, tag: int = 0) -> "Rank":
        return cls(arrival + priority * PRIORITY_STEPS, -priority, tag)


@dataclass(slots=True)
class _Account:
    finish: int = 0  # the virtual time at which the tenant's requests are expected to finish
    last_tag: int = 0
    open: int = 0


@dataclass(eq=False)
class _Queue:
    """The requests of one priority."""

    priority: int
    now: int = 0  # the highest tag that has begun
    open: int = 0
    waiting: "Counter[str | None]" = field(default_factory=Counter)
    accounts: dict[str | None, _Account] = field(default_factory=dict)
    arrivals: list[tuple[int, int]] = field(default_factory=list)  # (tag, step): from this tag on, that step of arrival

    def has_others_waiting(self, tenant: str | None) -> bool:
        return len(self.waiting) > (tenant in self.waiting)

    def next_rank(self, tenant: str | None, step: int) -> Rank:
        """Returns the rank of a request that arrives at `step`."""
        account = self.accounts.get(tenant) or _Account()
        tag = max(self.now, account.finish, account.last_tag if tenant in self.waiting else 0)
        passes_others = self.has_others_waiting(tenant) and tag <= self.arrivals[-1][0]
        return Rank.of(self.arrivals[self._place(tag)][1] if passes_others else step, self.priority, tag)

    def join(self, tenant: str | None, tokens: int, step: int) -> Rank:
        rank = self.next_rank(tenant, step)
        if not self.has_others_waiting(tenant):
            del self.arrivals[bisect.bisect_left(self.arrivals, rank.tag, key=itemgetter(0)) :]
        if not self.arrivals or rank.tag > self.arrivals[-1][0]:
            self.arrivals.append((rank.tag, step))
        if len(self.accounts) > 2 * self.open + 64:
            self.accounts = {name: each for name, each in self.accounts.items() if each.open}
        account = self.accounts.setdefault(tenant, _Account())
        account.finish, account.last_tag = rank.tag + tokens, rank.tag
        account.open += 1
        self.open += 1
        self.waiting[tenant] += 1
        return rank

    def _place(self, tag: int) -> int:
        return max(0, bisect.bisect_right(self.arrivals, tag, key=itemgetter(0)) - 1)

    def stop_waiting(self, tenant: str | None) -> None:
        self.waiting[tenant] -= 1
        if not self.waiting[tenant]:
            del self.waiting[tenant]

    def advance(self, tag: int) -> None:
        self.now = max(self.now, tag)
        if 2 * (passed := self._place(self.now)) > len(self.arrivals):
            del self.arrivals[:passed]


@dataclass(eq=False, slots=True)
class Share:
    """One request's rank, and what its tenant has been charged for it."""

    rank: Rank
    tenant: str | None
    tokens: int
    queue: _Queue
    account: _Account
    is_waiting: bool = True


class FairShares:
    def __init__(self) -> None:
        self._queues: dict[int, _Queue] = {}

    def join(self, tenant: str | None, priority: int, tokens: int, step: int) -> Share:
        """`tokens` is an estimate of the request's prompt and output together.

        Other tenants' requests of a later priority may have waited for so long that they would go first. The request
        then queues among them, so that a better priority never makes it wait longer.
        """
        others = islice(self._queues.values(), _MOST_PRIORITIES_COMPARED)
        rivals = [each for each in others if each.priority > priority and each.has_others_waiting(tenant)]
        queue = self._queues.get(priority) or _Queue(priority)
        if rivals:
            queue = min([queue, *rivals], key=lambda each: each.next_rank(tenant, step))
        self._queues[queue.priority] = queue
        rank = queue.join(tenant, tokens, step)
        return Share(rank, tenant, tokens, queue, queue.accounts[tenant])

    def begin(self, share: Share) -> None:
        if share.is_waiting:
            share.is_waiting = False
            share.queue.stop_waiting(share.tenant)
            share.queue.advance(share.rank.tag)

    def leave(self, share: Share, tokens: int) -> None:
        """Corrects the tenant's charge to the `tokens` that the request really took."""
        queue, account = share.queue, share.account
        if share.is_waiting:
            queue.stop_waiting(share.tenant)
        account.finish += tokens - share.tokens
        account.open -= 1
        queue.open -= 1
        if not queue.open:
            del self._queues[queue.priority]
