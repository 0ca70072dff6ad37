"""Answers a question from documents, using a search tool that retrieves by embedding and then reranks."""

import asyncio
from typing import Any

from headrace import AsyncEngine

QUESTION = "When is the mill open?"
DOCUMENTS = [
    "The headrace carries water from the weir to the wheel.",
    "The mill is open on Saturdays, from 10 to 4.",
    "Flour is sold in the shop, in bags of two kilograms.",
    "The wheel was rebuilt in oak after a flood.",
    "The cafe is closed in January.",
    "Dogs are welcome in the garden, but not on the milling floor.",
]


async def main() -> None:
    async with (
        AsyncEngine("sentence-transformers/all-MiniLM-L6-v2") as embedder,
        AsyncEngine("cross-encoder/ms-marco-MiniLM-L6-v2") as reranker,
        AsyncEngine("HuggingFaceTB/SmolLM2-360M-Instruct") as writer,
    ):
        index = await embedder.embed(DOCUMENTS)

        async def search(question: str) -> str:
            """Looks up a visitor's question in the guide."""
            nearest = (index @ await embedder.embed(question)).argsort()[::-1][:3]
            (best,) = await reranker.rerank(question, [DOCUMENTS[row] for row in nearest], top_n=1)
            return DOCUMENTS[nearest[best.index]]

        chat: list[dict[str, Any]] = [{"role": "user", "content": QUESTION}]
        # A model this small calls a tool only when forced to.
        reply = await writer.generate(chat, tools=[search], tool_choice="required", temperature=0, max_tokens=64)
        chat.append(reply.message)
        for call in reply.tool_calls:
            chat.append(await call.invoke([search]))
            print(f"search({call.arguments['question']!r}) -> {chat[-1]['content']}")
        chat.append({"role": "user", "content": f"From that result, answer in one sentence: {QUESTION}"})
        print((await writer.generate(chat, temperature=0, max_tokens=48)).text)


asyncio.run(main())
