"""A class for Ray Data's `map_batches`."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ...errors import InvalidRequest
from ...params import Request, SamplingParams, derive_seed, merge
from ..batch.columns import output_names
from ..engine import AsyncEngine
from ..framing import Filler, Framing, without_padding


class RayGenerator:
    """Keeps one engine in each actor. `__call__` is async, so the next batch starts while the last one finishes.

    A call adds the columns `generated_text`, `finish_reason`, `prompt_tokens`, `completion_tokens` and `error`,
    which is empty unless the row failed. Other keywords are engine options.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        params: SamplingParams | Mapping[str, Any] | None = None,
        *,
        column: str = "prompt",
        chat: bool = False,
        **options: Any,
    ) -> None:
        self._engine = AsyncEngine(model, **options)
        self._params = merge(params)
        self._column = column
        self._framing = Framing(chat=chat)

    def _requests(self, batch: Any, names: list[str]) -> Iterator[Request]:
        """Ray does not tell a row's place in the dataset, so a row's seed is derived from its content."""
        filler = Filler(self._framing, None if self._column == "prompt" else self._engine.session.tokenizer)
        seed, seen = self._params.seed, Counter[bytes]()
        for prompt, *cells in zip(batch[self._column], *(batch[name] for name in names if seed is not None)):
            prompt, params = without_padding(prompt), None
            if seed is not None:
                scalars = (without_padding(cell) for cell in cells if not getattr(cell, "ndim", 0))
                content = [prompt, *(each for each in scalars if isinstance(each, str | int | float | bytes))]
                digest = hashlib.sha256(ascii([seed, content]).encode()).digest()
                params = SamplingParams(seed=derive_seed(int.from_bytes(digest, "little"), seen[digest]))
                seen[digest] += 1
            yield Request(filler.from_text(prompt) if isinstance(prompt, str) else prompt, params)

    async def __call__(self, batch: Any) -> Any:
        """The batch may be a dict of arrays, a pandas frame or an Arrow table, and the result is the same kind."""
        names = list(getattr(batch, "column_names", batch))
        if self._column not in names:
            raise InvalidRequest(
                f"The data has no column {self._column!r}, only {', '.join(map(str, names))}. Pass column=."
            )
        await self._engine.start()
        results = await self._engine.generate_many(self._requests(batch, names), self._params)
        added = {
            "generated_text": [result.text for result in results],
            "finish_reason": [result.finish_reason for result in results],
            "prompt_tokens": [result.usage.prompt_tokens for result in results],
            "completion_tokens": [result.usage.completion_tokens for result in results],
            "error": [str(result.error or "") for result in results],
        }
        renamed = output_names(names, added)
        if hasattr(batch, "append_column"):
            batch = batch.rename_columns([renamed[name] for name in names])
            for name, values in added.items():
                batch = batch.append_column(name, [values])
            return batch
        if hasattr(batch, "assign"):
            return batch.rename(columns=renamed).assign(**added)
        return {renamed[name]: batch[name] for name in names} | added
