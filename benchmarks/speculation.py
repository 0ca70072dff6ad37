"""What speculation="auto" gains where output copies the prompt, and loses where it does not."""

import statistics
import time
from typing import Any

from benchmarks.peers import SMALL
from headrace import Engine

CODE = '''def summarize(orders):
    """Totals a list of orders, by customer."""
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        price = sum(item["price"] * item["count"] for item in order["items"])
        totals[order["customer"]] = totals.get(order["customer"], 0) + price
    largest = max(totals.values(), default=0)
    average = sum(totals.values()) / max(len(totals), 1)
    return {"totals": totals, "largest": largest, "average": average}
'''
SAMPLED = {"temperature": 0.8, "seed": 0, "ignore_eos": True}
TASKS: dict[str, tuple[list[str], dict[str, Any]]] = {
    "Copy and edit": ([f"Rename this function to `report`, and repeat it in full:\n\n{CODE}"], {"temperature": 0}),
    "A story": (["Tell a long story about a miller."], SAMPLED),
    "Four at once": ([f"Explain how {each} work." for each in ("tides", "magnets", "vaccines", "locks")], SAMPLED),
}


def main() -> None:
    with Engine(SMALL, speculation="off") as plain, Engine(SMALL, speculation="auto") as drafting:
        for name, (questions, options) in TASKS.items():
            chats, seconds, outputs = [[{"role": "user", "content": each}] for each in questions], [], []
            for repeat, engine in enumerate([plain, drafting] * 15):
                started = time.perf_counter()
                results = engine.generate_many(chats, max_tokens=192, cache_salt=str(repeat), **options)
                seconds.append(time.perf_counter() - started)
                outputs.append([result.token_ids for result in results])
            gain = statistics.median(off / auto for off, auto in zip(seconds[::2], seconds[1::2]))
            same = all(output == outputs[0] for output in outputs)
            print(f"{name}: {gain:.2f} times as fast. The same tokens: {same}")


if __name__ == "__main__":
    main()
