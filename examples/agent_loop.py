"""Runs an agent loop, in which the model calls tools and then answers from their results."""

import asyncio
import sys
from typing import Any, Literal

from headrace import AsyncEngine, InvalidRequest

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"


def forecast(city: Literal["Oslo", "Lima"]) -> str:
    """Today's weather in a city."""
    return {"Oslo": "snow, -3 C", "Lima": "sun, 24 C"}[city]


async def main() -> None:
    tools = [forecast]
    chat: list[dict[str, Any]] = [{"role": "user", "content": "What is the weather in Oslo?"}]
    async with AsyncEngine(MODEL) as engine:
        # A model this small calls a tool only when forced to. With a larger one, use "auto" for every turn.
        for choice in ("required", "auto", "none"):
            reply = await engine.generate(chat, tools=tools, tool_choice=choice, temperature=0, max_tokens=64)
            chat.append(reply.message)
            for call in reply.tool_calls:
                try:
                    chat.append(await call.invoke(tools))
                except InvalidRequest as error:  # the model may correct its arguments once it sees the error
                    chat.append({"role": "tool", "tool_call_id": call.id, "content": str(error)})
                arguments = ", ".join(f"{name}={value!r}" for name, value in call.arguments.items())
                print(f"{call.name}({arguments}) -> {chat[-1]['content']}")
            if not reply.tool_calls:
                break
        print(reply.text)


asyncio.run(main())
