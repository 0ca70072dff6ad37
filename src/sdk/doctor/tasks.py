"""Runs a probe on each kind of model, and reads the numbers that the checks compare."""

import uuid
from typing import NamedTuple, Protocol

from ...params import SamplingParams
from ...results import Stats
from ..engine import AsyncEngine
from ..vectors import Pooler
from .probes import Probe

_QUERY = "How much power does a water wheel give?"


class Answer(NamedTuple):
    tokens: list[int]
    numbers: dict[str, list[float]]  # by what they are, in the report's words


class ProbeRunner(Protocol):
    async def answer(self, engine: AsyncEngine, probe: Probe) -> Answer: ...

    async def review(self, engine: AsyncEngine, probe: Probe, answer: Answer) -> Answer:
        """This engine's numbers for the tokens of another engine's answer."""

    def progress(self, stats: Stats) -> int:
        """A counter that rises once a request is under way."""


def _uncached(probe: Probe) -> SamplingParams:
    """A salt of its own keeps the prefix cache from answering in place of the kernels."""
    return SamplingParams(cache_salt=uuid.uuid4().hex, adapter=probe.adapter, priority=probe.priority)


class Generating:
    async def answer(self, engine: AsyncEngine, probe: Probe) -> Answer:
        # Greedy tokens often have a log-probability so near zero that it would hide an error.
        completion = await engine.generate(
            probe.prompt,
            _uncached(probe),
            max_tokens=probe.output,
            ignore_eos=True,
            temperature=1,
            repetition_penalty=1,  # the model's own default would turn speculation off
            seed=len(probe.prompt),
            logprobs=True,
            prompt_logprobs=probe.scores_prompt,
        )
        prompt = [each for each in completion.prompt_logprobs or () if each is not None]
        return _logprobs(completion.token_ids, prompt, completion.logprobs or [])

    async def review(self, engine: AsyncEngine, probe: Probe, answer: Answer) -> Answer:
        whole = probe.prompt + answer.tokens
        completion = await engine.generate(whole, _uncached(probe), max_tokens=0, prompt_logprobs=True)
        scores = [each for each in completion.prompt_logprobs or () if each is not None]
        prompt, generated = scores[: len(probe.prompt) - 1], scores[len(probe.prompt) - 1 :]
        return _logprobs(answer.tokens, prompt if probe.scores_prompt else [], generated)

    def progress(self, stats: Stats) -> int:
        return stats.generated_tokens


def _logprobs(tokens: list[int], prompt: list[float], generated: list[float]) -> Answer:
    return Answer(tokens, {"prefill log-probabilities": prompt, "decode log-probabilities": generated})


class Pooling:
    """An embedding model or a reranker. A reranker's scores are read before the sigmoid, which would flatten them."""

    def __init__(self, width: int, reranks: bool) -> None:
        self.pooler = Pooler(width, query=_QUERY if reranks else None)
        self.reranks = reranks

    async def answer(self, engine: AsyncEngine, probe: Probe) -> Answer:
        text = await engine.detokenize(probe.prompt, skip_special_tokens=True)
        params = _uncached(probe).model_copy(update={"truncate": True})
        values, _ = await self.pooler.run(engine.session, [text], params)
        return Answer([], {"scores" if self.reranks else "vectors": values.tolist()})

    async def review(self, engine: AsyncEngine, probe: Probe, answer: Answer) -> Answer:
        return await self.answer(engine, probe)

    def progress(self, stats: Stats) -> int:
        return stats.computed_tokens
