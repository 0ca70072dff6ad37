"""An agent: the model calls tools until it can answer."""

import asyncio
import sys
from typing import Any, Literal

from headrace import AsyncEngine

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"


def forecast(city: Literal["Oslo", "Lima"]) -> str:
    """Today's weather in a city."""
    return {"Oslo": "snow, -3 C", "Lima": "sun, 24 C"}[city]


async def main() -> None:
    tools = {"forecast": forecast}
    chat: list[dict[str, Any]] = [{"role": "user", "content": "What is the weather in Oslo?"}]
    async with AsyncEngine(MODEL) as engine:
        # A model this small must be made to call a tool. With a larger one, "auto" will do throughout.
        for choice in ("required", "auto", "none"):
            reply = await engine.generate(chat, tools=tools.values(), tool_choice=choice, temperature=0, max_tokens=64)
            chat.append(reply.message)
            for call in reply.tool_calls:
                try:
                    result = tools[call.name](**call.arguments)
                except (KeyError, TypeError) as error:
                    result = f"That call was wrong: {error!r}"
                print(f"{call.name}({', '.join(f'{k}={v!r}' for k, v in call.arguments.items())}) -> {result}")
                chat.append({"role": "tool", "tool_call_id": call.id, "content": result})
            if not reply.tool_calls:
                break
        print(reply.text)


asyncio.run(main())
