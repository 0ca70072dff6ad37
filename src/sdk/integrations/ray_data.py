"""A class for Ray Data's `map_batches`."""

import os
from collections.abc import Mapping
from typing import Any

from ...config import EngineConfig
from ...keywords import BatchOptions
from ...params import SamplingParams
from ..engine import AsyncEngine


class RayGenerator:
    """Keeps one engine in each actor. `__call__` is async, so the next batch starts while the last one finishes.

    It takes the keywords of `run_batch` that say what to do with a row, and engine options. A call adds the answers as
    columns, with `error`, which is empty unless the row failed.
    """

    def __init__(
        self, model: str | os.PathLike[str], params: SamplingParams | Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        from ..batch.ray_rows import RayRows  # so that importing headrace stays quick

        row_names = BatchOptions.__annotations__.keys() - EngineConfig.model_fields.keys()
        self._rows = RayRows(params, {name: options.pop(name) for name in row_names & options.keys()})
        self._engine = AsyncEngine(model, **options)

    async def __call__(self, batch: Any) -> Any:
        """The batch may be a dict of arrays, a pandas frame or an Arrow table, and the result is the same kind."""
        await self._engine.start()
        return await self._rows.answer(self._engine.session, batch)
