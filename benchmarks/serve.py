"""A thousand streams at once through `headrace serve`, against the same streams in process."""

import asyncio
import itertools
import json
import random
import resource
import subprocess
import sys

from benchmarks.interleaved import compare
from benchmarks.peers import SMALL
from headrace import AsyncEngine

CONNECTIONS, PROMPT_TOKENS, OUTPUT_TOKENS = 1000, 8, 16
OPTIONS = {"max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "temperature": 0}
_seeds = itertools.count()


def prompts() -> list[list[int]]:
    rng = random.Random(next(_seeds))
    return [rng.choices(range(3000, 24_000), k=PROMPT_TOKENS) for _ in range(CONNECTIONS)]


async def over_http(port: int) -> None:
    """The client shares the machine, so it does no more than count what comes."""

    async def one(prompt: list[int]) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        body = json.dumps({"prompt": prompt, "stream": True, **OPTIONS})
        head = f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncontent-length: {len(body)}"
        writer.write(f"{head}\r\n\r\n{body}".encode())
        answer = await reader.read()
        writer.close()
        assert answer.count(b"data: {") == OUTPUT_TOKENS and b"[DONE]" in answer, answer[:300]

    await asyncio.gather(*map(one, prompts()))


async def in_process(engine: AsyncEngine) -> None:
    async def one(prompt: list[int]) -> None:
        assert len([token async for token in engine.stream(prompt, **OPTIONS)]) == OUTPUT_TOKENS

    await asyncio.gather(*map(one, prompts()))


def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    engine = AsyncEngine(SMALL, speculation="off", progress=False)
    asyncio.run(engine.start())
    command = [sys.executable, "-m", "headrace", "serve", SMALL, "--port", "0", "--speculation", "off"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            announced = next(line for line in server.stderr if line.startswith("Serving"))
            port = int(announced.rpartition(":")[2].partition("/")[0])
            direct = {"the same in process": [lambda: asyncio.run(in_process(engine))]}
            compare("HTTP", CONNECTIONS * OUTPUT_TOKENS, "tokens", lambda: asyncio.run(over_http(port)), direct)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
