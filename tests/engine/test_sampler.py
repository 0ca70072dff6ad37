"""The random numbers that a request's draws carry."""

from headrace import SamplingParams
from headrace.engine.jobs.sampler import Sampler
from headrace.kernels.step import DRAW, Draw


def splitmix64(bits):
    bits %= 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def test_a_draw_depends_only_on_the_seed_and_the_position_in_whatever_order_they_are_asked_for():
    sampler = Sampler(SamplingParams(seed=7, temperature=0.5), [], frozenset(), None)
    for position in [*range(600), *range(600, 0, -7)]:
        draw = Draw(*DRAW.unpack(sampler.plain_draw(position)))
        expected = splitmix64(splitmix64(7) + position * 0x9E3779B97F4A7C15) >> 40
        assert (draw.temperature, draw.uniform) == (0.5, expected / 2**24)
