"""Feeds `map` from a producer that depends on the results: each first answer gets a follow-up question."""

import asyncio
import sys
from collections.abc import AsyncIterator

from headrace import AsyncEngine, Request

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is a river?", "What is a dam?", "What is a turbine?"]


async def main() -> None:
    follow_ups: asyncio.Queue[Request] = asyncio.Queue()

    async def requests() -> AsyncIterator[Request]:
        for question in QUESTIONS:
            chat = [{"role": "user", "content": question}]
            yield Request(chat, id=question, metadata=chat)
        for _ in QUESTIONS:
            yield await follow_ups.get()

    async with AsyncEngine(MODEL) as engine:
        async for result in engine.map(requests(), max_tokens=32, temperature=0):
            print(f"{result.id} {result.text!r}")
            if result.metadata:
                chat = [*result.metadata, result.message, {"role": "user", "content": "Give an example."}]
                follow_ups.put_nowait(Request(chat, id=f"Follow-up to: {result.id}"))


asyncio.run(main())
