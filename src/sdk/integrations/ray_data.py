"""A class for Ray Data's `map_batches`."""

import os
from collections.abc import Mapping
from typing import Any

from ...engine.prompts.intake import as_python
from ...errors import InvalidRequest
from ...params import SamplingParams, merge
from ..engine import AsyncEngine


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
        self._chat = chat

    def _prompt(self, value: Any) -> Any:
        value = as_python(value)
        return [{"role": "user", "content": value}] if self._chat and isinstance(value, str) else value

    async def __call__(self, batch: Any) -> Any:
        """The batch may be a dict of arrays, a pandas frame or an Arrow table, and the result is the same kind."""
        names = list(getattr(batch, "column_names", batch))
        if self._column not in names:
            raise InvalidRequest(
                f"The data has no column {self._column!r}, only {', '.join(map(str, names))}. Pass column=."
            )
        await self._engine.start()
        results = await self._engine.generate_many(map(self._prompt, batch[self._column]), self._params)
        added = {
            "generated_text": [result.text for result in results],
            "finish_reason": [result.finish_reason for result in results],
            "prompt_tokens": [result.usage.prompt_tokens for result in results],
            "completion_tokens": [result.usage.completion_tokens for result in results],
            "error": [str(result.error or "") for result in results],
        }
        if hasattr(batch, "append_column"):
            batch = batch.drop_columns([name for name in added if name in names])
            for name, values in added.items():
                batch = batch.append_column(name, [values])
            return batch
        return batch.assign(**added) if hasattr(batch, "assign") else {**batch, **added}
