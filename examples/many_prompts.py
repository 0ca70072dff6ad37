"""Answers 300 prompts with a KV cache that holds about a tenth of them."""

import asyncio
import sys
import time

from headrace import AsyncEngine

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = (
    "tides, vaccines, inflation, chess, volcanoes, jazz, bees, glaciers, bridges, sleep, coffee, libraries, comets, "
    "bicycles, deserts, bread, maps, whales, clocks, rainbows, origami, lighthouses, forests, magnets, passwords, "
    "canals, dinosaurs, gardening, radio, windmills"
)
TASKS = [
    "Explain {} to a child.",
    "Give three facts about {}.",
    "Write a short poem about {}.",
    "What do people often get wrong about {}?",
    "Suggest a school project on {}.",
    "Write a quiz question about {}, with its answer.",
    "Why should anyone care about {}?",
    "Begin a story that involves {}.",
    "Summarize the history of {}.",
    "What would you ask an expert on {}?",
]


async def main() -> None:
    chats = [[{"role": "user", "content": task.format(topic)}] for topic in TOPICS.split(", ") for task in TASKS]
    async with AsyncEngine(MODEL, kv_cache_tokens=2048) as engine:
        started = time.perf_counter()
        results = await engine.generate_many(chats, max_tokens=64, temperature=0.3, seed=0, progress=True)
        seconds, stats = time.perf_counter() - started, engine.stats()
    for chat, result in list(zip(chats, results))[::101]:
        print(f"> {chat[0]['content']}\n{result.error or result.text}\n")
    print(
        f"{stats.finished} answers, {stats.generated_tokens / seconds:,.0f} tokens/s, {stats.preemptions} preemptions"
    )


asyncio.run(main())
