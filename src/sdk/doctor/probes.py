"""The requests that the checks send. Their text is fixed, and their lengths follow the engine's limits."""

import random
from typing import NamedTuple

from ..engine import AsyncEngine

_SENTENCES = (
    "A mill stood where the valley narrows, and a channel carried water from the weir to its wheel.",
    "In dry summers the miller opened the gate only at night, after the pond had filled again.",
    "Her ledger for 1847 lists 312 sacks of wheat, 95 of barley, and one broken cog.",
    "Why does a heavy wheel turn more evenly than a light one?",
    "It stores energy while the flow is strong, and gives it back when the load rises.",
    "To find the power in watts, write `power = 9.81 * flow * height` and measure both in metric units.",
    '"Bring the long ladder," said the carpenter, "and tell nobody about the roof."',
    "Trout still gather below the old stones, though the railway took the trade away long ago.",
    "Visitors may cross the footbridge between April and October, but dogs must stay on a lead.",
    "Der Fluss friert im Winter nur selten zu.",
)
_SHORT_PROMPTS = (96, 41, 7)
_OUTPUT = 24
# A step of even a small model takes seconds in Triton's interpreter.
_INTERPRETER_SHORT_PROMPTS = (14,)
_INTERPRETER_OUTPUT = 3  # the fewest that leave a token to write after a preemption
INTERPRETER_STEP_TOKENS = 32


class Probe(NamedTuple):
    prompt: list[int]
    output: int  # tokens to generate
    scores_prompt: bool = False
    adapter: str | None = None
    priority: int = 0


class ProbeMaker:
    def __init__(self, engine: AsyncEngine, interpreted: bool) -> None:
        self._engine = engine
        self._interpreted = interpreted
        self._context = engine.plan.max_context
        self._output = max(1, min(_INTERPRETER_OUTPUT if interpreted else _OUTPUT, self._context // 4))
        # An encoder's plan raises the step to its whole context.
        self._step = engine.config.max_step_tokens or engine.plan.max_step_tokens

    async def text(self, length: int, seed: int) -> list[int]:
        """The tokens of the sentences, in an order that the seed decides."""
        order, sentences = random.Random(seed), list[str]()
        tokens: list[int] = []
        while len(tokens) < length:
            for _ in range(1 + len(sentences) // len(_SENTENCES)):
                sentences += order.sample(_SENTENCES, len(_SENTENCES))
            tokens = await self._engine.tokenize(" ".join(sentences))
        return tokens[:length]

    async def _probe(self, length: int, output: int, seed: int) -> Probe:
        return Probe(await self.text(max(1, min(length, self._context - output - 1)), seed), output)

    async def compared(self) -> list[Probe]:
        """The requests whose answers are compared. The first is longer than a step, so its prefill is chunked."""
        # Scoring a prompt limits its chunks to a step's rows of logits, so the long one is not scored.
        probes = [await self._probe(self._step + self._step // 4 + 1, self._output, seed=0)]
        for seed, length in enumerate(_INTERPRETER_SHORT_PROMPTS if self._interpreted else _SHORT_PROMPTS, 1):
            probes.append((await self._probe(length, self._output, seed))._replace(scores_prompt=True))
        if adapters := self._engine.config.adapters:
            probes[-1] = probes[-1]._replace(adapter=next(iter(adapters)))
        return probes

    async def crowd(self) -> list[Probe]:
        """Other requests, enough to fill several steps and most of a batch."""
        sizes = random.Random(0)
        if self._interpreted:
            lengths = [5, 21, 2]
        else:
            count = max(4, 3 * self._engine.plan.max_running // 4)
            lengths = [sizes.randint(2, 32) for _ in range(count)] + [self._step // 2, 3 * self._step // 2]
            sizes.shuffle(lengths)
        return [
            await self._probe(length, sizes.randint(1, self._output), seed) for seed, length in enumerate(lengths, 100)
        ]
