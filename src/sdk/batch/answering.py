"""Makes a task of each input row, and an output row of each result."""

from datetime import datetime
from typing import Any

from ...engine.requests.tasks import GenerateTask, Task
from ...engine.requests.ticket import Ticket
from ...errors import InvalidConfig, InvalidRequest
from ...params import OWN_ADAPTER, Request, SamplingParams
from ..feed import TaskMaker
from ..session import Session
from ..vectors import Pooler
from .answers import openai_row, plain_row, vector_row
from .job import JobFile, ModelIdentity


class Answering(TaskMaker[Any]):
    """Runs each row with the job's saved date and context limit, and stops if the weights or its adapter change."""

    def __init__(
        self, session: Session, model: ModelIdentity, job: JobFile, pooler: Pooler | None, is_openai: bool
    ) -> None:
        self._session = session
        self._model = model
        self._job = job
        self._now = datetime.fromisoformat(job["date"])
        self._pooler = pooler
        self._is_openai = is_openai

    def task(self, request: Request, params: SamplingParams, index: int) -> Task[Any]:
        row = request.metadata
        if self._pooler:
            return self._pooler.task(request, params, row.index)
        return GenerateTask(
            prompt=request.prompt,
            params=params,
            index=row.index,
            id=request.id,
            metadata=row,
            now=self._now,
            max_context=self._job["max_context"],
        )

    def prompt(self, task: Task[Any]) -> Any:
        if task.metadata.problem:
            raise InvalidRequest(task.metadata.problem)
        return self._pooler.prompt(task) if self._pooler else task.prompt

    def row(self, ticket: Ticket[Any]) -> dict[str, Any]:
        result = ticket.result
        assert result
        if self._session.weights_version != self._model.weights_version or self._has_other_adapter(ticket):
            raise InvalidConfig(
                "The engine's weights or the job's adapter changed while the job ran. The rows from before are saved."
            )
        if self._pooler:
            return vector_row(ticket.task.metadata, result, self._pooler.vector_of(result).tolist())
        if self._is_openai:
            return openai_row(result, self._model.name, self._model.tokenizer, self._now)
        return plain_row(result)

    def _has_other_adapter(self, ticket: Ticket[Any]) -> bool:
        name = ticket.task.params.adapter
        digest = self._job.get("adapters", {}).get(name or OWN_ADAPTER)
        if ticket.adapter:
            return bool(ticket.adapter.digest != digest)
        return bool(name and digest and name not in self._session.adapter_digests)
