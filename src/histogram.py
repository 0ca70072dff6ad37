"""A histogram of durations, cheap enough to update for every token."""

import bisect

BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)  # one for each upper bound, and one for longer times; not cumulative
        self.total = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect.bisect_left(BOUNDS, seconds)] += times
        self.total += seconds * times


class Latencies:
    def __init__(self) -> None:
        self.first_token = Histogram()
        self.between_tokens = Histogram()
