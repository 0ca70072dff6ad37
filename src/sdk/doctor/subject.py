"""The model under test, and the one engine that holds it at a time."""

from dataclasses import dataclass
from typing import Any

from ...config import EngineConfig
from ...memory_plan import MemoryPlan
from ...validation import given_options
from ..engine import AsyncEngine
from .probes import Probe
from .tasks import Answer, Generating, ProbeRunner


class Engines:
    """Checks need engines with different options. Each is closed before the next loads, so only one holds weights."""

    def __init__(self, model: str, config: EngineConfig) -> None:
        self.model = model
        self.config = config
        self._engine: AsyncEngine | None = None
        self._changes: dict[str, Any] = {}

    async def running(self, **changes: Any) -> AsyncEngine:
        """An engine with the user's options and these changes. One that an earlier check broke is replaced."""
        if self._engine and self._engine.state == "running" and changes == self._changes:
            return self._engine
        await self.aclose()
        options = given_options(self.config) | changes
        options.pop("max_queued", None)  # the checks queue many requests before any runs
        self._engine, self._changes = AsyncEngine(self.model, **options), changes
        await self._engine.start()
        return self._engine

    async def aclose(self) -> None:
        if self._engine:
            await self._engine.aclose()
        self._engine = None


@dataclass
class Subject:
    """What the checks know of a model that has loaded."""

    engines: Engines
    plan: MemoryPlan
    task: ProbeRunner
    probes: list[Probe]
    interpreted: bool
    is_encoder: bool
    has_draft_head: bool
    _alone: list[Answer] | None = None

    @property
    def generates(self) -> bool:
        return isinstance(self.task, Generating)

    async def one_by_one(self, engine: AsyncEngine) -> list[Answer]:
        return [await self.task.answer(engine, probe) for probe in self.probes]

    async def alone(self) -> list[Answer]:
        """The answers to the probes, each run by itself with the user's options."""
        if self._alone is None:
            self._alone = await self.one_by_one(await self.engines.running())
        return self._alone
