"""Times one way of doing a job against others, in turns, so that a machine whose speed wanders is fair to all."""

import statistics
import time
from collections.abc import Callable
from typing import Any

Run = Callable[[], Any]
REPEATS = 3


def seconds(run: Run) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def compare(title: str, amount: int, unit: str, ours: Run, others: dict[str, list[Run]]) -> None:
    """Each of the others has some settings to try. That warms it up, and it goes on with the quickest."""
    ours()
    best = {name: min(runs, key=seconds) for name, runs in others.items()}
    rounds = [(seconds(ours), {name: seconds(run) for name, run in best.items()}) for _ in range(REPEATS)]
    print(f"{title}: {amount / statistics.median(own for own, _ in rounds):,.1f} {unit} a second", flush=True)
    for name in best:
        print(f"  over {name}: {spread([theirs[name] / own for own, theirs in rounds])}", flush=True)
