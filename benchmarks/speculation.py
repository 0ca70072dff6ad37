"""What speculation="auto" gains where output copies the prompt, and loses where it does not."""

import argparse
import time
from typing import Any

from benchmarks.interleaved import spread
from benchmarks.peers import REAL, SMALL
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


def compare(model: str, pairs: int, **drafts: Any) -> None:
    with Engine(model, speculation="off") as plain, Engine(model, speculation="auto", **drafts) as drafting:
        for name, (questions, options) in TASKS.items():
            chats, seconds, outputs = [[{"role": "user", "content": each}] for each in questions], [], []
            before = drafting.stats()
            for repeat, engine in enumerate([plain, drafting] * pairs):
                started = time.perf_counter()
                results = engine.generate_many(chats, max_tokens=192, cache_salt=str(repeat), **options)
                seconds.append(time.perf_counter() - started)
                outputs.append([result.token_ids for result in results])
            off, auto, after = seconds[::2], seconds[1::2], drafting.stats()
            # Drafts that don't pay are tried in a few runs only, which a median would hide.
            print(
                f"{name}: {spread([a / b for a, b in zip(off, auto)])}, and {sum(off) / sum(auto):.2f} in all. "
                f"{after.accepted_tokens - before.accepted_tokens} of {after.drafted_tokens - before.drafted_tokens} "
                f"drafts were right. The same tokens: {all(output == outputs[0] for output in outputs)}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draft-model", action="store_true", help="let SmolLM2-135M draft for SmolLM2-360M")
    parser.add_argument("--pairs", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.draft_model:
        compare(REAL["smollm2-360m"], arguments.pairs, draft_model=SMALL)
    else:
        compare(SMALL, arguments.pairs)


if __name__ == "__main__":
    main()
