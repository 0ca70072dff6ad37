"""Tenants get fair shares, and never each other's prefixes. The simulation checks shares over long runs."""

import asyncio
import random

import pytest

from headrace import EngineOverloaded
from headrace.engine.scheduling.fairness import PRIORITY_STEPS, FairShares
from headrace.testing import scripted_engine
from tests.support import until


@pytest.mark.parametrize("seed", range(20))
def test_one_tenants_requests_are_in_order_of_priority_and_arrival(seed):
    rng, shares, open_requests, step = random.Random(seed), FairShares(), [], 0
    for serial in range(400):
        step += rng.choice([0, 0, 1, 64, 128])
        priority = rng.choice([0, 0, 1, 2])
        share = shares.join("a", priority, rng.randint(1, 99), step)
        open_requests.append(((step + priority * PRIORITY_STEPS, serial), (share.rank, serial), share))
        assert sorted(open_requests) == sorted(open_requests, key=lambda each: each[1])
        shares.begin(min(open_requests)[2])
        while open_requests and rng.random() < 0.45:
            shares.leave(open_requests.pop(rng.randrange(len(open_requests)))[2], rng.randint(0, 200))


def test_a_better_priority_is_not_stuck_behind_another_tenants_old_backlog():
    shares = FairShares()
    backlog = [shares.join("a", 10, 100, step=0) for _ in range(1000)]
    shares.begin(backlog[0])
    late = [shares.join("b", 0, 100, step=10**6) for _ in range(100)]
    assert late[0].rank < backlog[1].rank and backlog[50].rank < late[99].rank


def test_a_tenant_is_not_charged_for_what_it_cancelled():
    shares = FairShares()
    others = [shares.join("b", 0, 100, step=0) for _ in range(100)]
    for share in [shares.join("a", 0, 100, step=1) for _ in range(100)]:
        shares.leave(share, 0)
    assert shares.join("a", 0, 100, step=2).rank < others[1].rank


@pytest.mark.parametrize("options", [{}, {"max_queued": 16}], ids=["in the queue", "outside it"])
@pytest.mark.parametrize(("tenant", "is_passed"), [("other", True), ("flood", False)])
async def test_a_flood_delays_another_tenant_by_about_one_request(options, tenant, is_passed):
    async with scripted_engine(lambda request: "12345", max_running=4, delay=0.001, **options) as engine:
        flood = asyncio.gather(*(engine.generate(f"{number}", tenant="flood") for number in range(400)))
        await until(lambda: len(engine.requests) == 400)
        before = engine.stats().finished
        await engine.generate("mine", tenant=tenant)
        finished = engine.stats().finished
        await flood
    assert finished - before < 40 if is_passed else finished > 390


async def test_a_full_queue_rejects_only_the_tenant_that_filled_it():
    async with scripted_engine(lambda request: "1", max_queued=4, when_full="reject") as engine:
        await engine.sleep()
        streams = [await engine.submit("a", tenant="flood") for _ in range(4)]
        with pytest.raises(EngineOverloaded):
            await engine.submit("a", tenant="flood")
        other = await asyncio.wait_for(engine.submit("b", tenant="other"), 60)
        assert engine.stats().waiting == len(streams) + 1
        await engine.wake()
        assert (await anext(other)).text == "1"


async def test_tenants_never_share_a_prefix(engine):
    async def cached(**options):
        return (await engine.generate(list(range(3, 90)), max_tokens=1, **options)).usage.cached_tokens

    owners = [{}, {"tenant": "a"}, {"tenant": "b"}, {"cache_salt": "a"}, {"tenant": "a", "cache_salt": "a"}]
    assert [await cached(**owner) for owner in owners] == [0] * 5
    assert [await cached(**owner) for owner in owners] == [86] * 5
