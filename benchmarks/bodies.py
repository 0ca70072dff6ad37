"""Measures how long a request body of each shape stalls the host's event loop, at its limit and at a tenth of it."""

import asyncio
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import httpx2

import headrace

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
BYTES, VALUES, STRINGS, CONTAINERS = 32_000_000, 2_000_000, 500_000, 130_000
TEXT = {"prompt": "a", "max_tokens": 1}
RESPONSE = {"input": "a", "max_output_tokens": 1, "stream": True}
HELLO = {"role": "user", "content": "a"}
# Each shape has a route, its largest size, and a function from a size to a body.
SHAPES: dict[str, tuple[str, int, Callable[[int], dict[str, Any]]]] = {
    "one text": ("completions", BYTES // 2, lambda n: {"prompt": "a " * n}),
    "escapes": ("completions", BYTES // 2, lambda n: TEXT | {"user": '"' * n}),
    "token ids, n=256": ("completions", VALUES, lambda n: {"prompt": [300] * n, "n": 256}),
    "floats for ids": ("completions", VALUES, lambda n: TEXT | {"allowed_token_ids": [0.5] * n}),
    "numbers for stops": ("completions", VALUES, lambda n: TEXT | {"stop": [1] * n}),
    "huge integers": ("completions", BYTES // 4010, lambda n: TEXT | {"user": [10**4000] * n}),
    "arrays": ("completions", CONTAINERS, lambda n: TEXT | {"user": [[]] * n}),
    "unknown fields": ("completions", STRINGS, lambda n: TEXT | {f"k{key}": 1 for key in range(n)}),
    "a long field name": ("completions", BYTES, lambda n: TEXT | {"k" * n: 1}),
    "logit_bias": ("completions", STRINGS, lambda n: TEXT | {"logit_bias": dict.fromkeys(range(n), 1)}),
    "messages": ("chat/completions", 80_000, lambda n: {"messages": [HELLO] * n}),
    "repeated metadata": ("responses", BYTES, lambda n: RESPONSE | {"metadata": {"a": "a" * n}}),
}


async def main() -> None:
    async with headrace.AsyncEngine(MODEL, threads=1) as engine:
        client = httpx2.AsyncClient(base_url="http://app", transport=httpx2.ASGITransport(headrace.asgi_app(engine)))
        print("Times are the process's CPU time.")
        for name, (route, largest, make) in SHAPES.items():
            for size in (largest // 10, largest):
                content = json.dumps(make(size)).encode()
                call = asyncio.ensure_future(client.post(f"/v1/{route}", content=content))
                stalls = []
                while not call.done():
                    start = time.process_time()
                    await asyncio.sleep(0.001)
                    stalls.append(time.process_time() - start)
                times = f"{sum(stalls) * 1000:6.0f} ms in all, {max(stalls) * 1000:4.0f} ms in the longest stall"
                print(f"{name:18} {len(content) / 2**20:5.1f} MiB, status {call.result().status_code}: {times}")


if __name__ == "__main__":
    asyncio.run(main())
