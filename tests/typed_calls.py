"""Never run: type checkers read it. They must complain where it says so, and nowhere else."""

from pathlib import Path

import numpy
import openai
from numpy.typing import NDArray
from pydantic import BaseModel
from typing_extensions import assert_type

import headrace
from headrace import AsyncEngine, Engine, EngineConfig, Prompt, Ranked, SamplingParams


class Order(BaseModel):
    cups: int


def forecast(city: str) -> str:
    return city


async def valid(prompt: Prompt) -> None:
    engine = AsyncEngine(Path("model"), EngineConfig(memory_limit="6GiB", swap_dir="swap"), memory_limit="6GiB")
    params = SamplingParams(stop=["x"], choices=["a", "b"], tools=[forecast, {"name": "other"}])
    assert_type((await engine.generate(prompt, params, schema=Order, stop=["x"])).parsed, Order | None)
    assert_type(
        (await engine.generate([{"role": "user", "content": "Hi"}], schema=list[Order])).parsed, list[Order] | None
    )
    await engine.generate([1, 2], schema={"type": "object"}, logit_bias={5: 1})
    assert_type((await engine.generate_many(["a"], schema=Order, progress=True))[0].parsed, Order | None)
    async for result in engine.map(["a"], schema=Order, ordered=True):
        assert_type(result.parsed, Order | None)
    async with engine.stream("a", schema=Order) as stream:
        if stream.completion:
            assert_type(stream.completion.parsed, Order | None)
    assert_type(await engine.embed(["a"]), NDArray[numpy.float32])
    assert_type(await engine.rerank("a", ["b"]), list[Ranked])
    assert_type(headrace.openai_client(engine), openai.AsyncOpenAI)
    with Engine("model", quantization="int8") as blocking:
        assert_type(blocking.sample("a", 2, schema=Order)[0].parsed, Order | None)
        assert_type(headrace.openai_client(blocking, blocking=True), openai.OpenAI)


async def misspelt(engine: AsyncEngine) -> None:
    await engine.generate("a", max_token=1)  # type: ignore
    await engine.generate("a", temperature="hot")  # type: ignore
    engine.map(["a"], temprature=0)  # type: ignore
    SamplingParams(stops=["x"])  # type: ignore
    Engine("model", memory_limt="6GiB")  # type: ignore
    headrace.plan("model", quantization="int3")  # type: ignore
