"""Makes the tasks of each input row, and an output row of their results."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from ...engine.requests.tasks import GenerateTask, Task
from ...engine.requests.ticket import Ticket
from ...errors import InvalidConfig, InvalidRequest
from ...params import OWN_ADAPTER, Request, SamplingParams
from ..feed import TaskMaker
from ..session import Session
from ..vectors import Pooler
from .answers import plain_row, vector_row
from .job import JobFile, ModelIdentity
from .rows import Row


@dataclass
class Question:
    """A row that is being answered. It is the `metadata` of its tasks, and a task's `id` is its place in `tickets`."""

    row: Row
    pooler: Pooler | None = None  # of a row to embed
    tickets: list[Ticket[Any] | None] = field(default_factory=lambda: [None])
    ended: int = 0
    refusal: InvalidRequest | None = None


class Answering(TaskMaker[Any]):
    """Runs each row with the job's saved date and context limit, and stops if the weights or its adapter change."""

    def __init__(self, session: Session, model: ModelIdentity, job: JobFile, pooler: Pooler | None) -> None:
        self._session = session
        self._model = model
        self._job = job
        self._now = datetime.fromisoformat(job["date"])
        self._pooler = pooler

    def requests(self, row: Row) -> list[Request]:
        return [Request(row.prompt, row.params, 0, Question(row, self._pooler))]

    def task(self, request: Request, params: SamplingParams, index: int) -> Task[Any]:
        question = request.metadata
        if question.pooler:
            task: Task[Any] = question.pooler.task(request, params, question.row.index)
            return task
        return GenerateTask(
            prompt=request.prompt,
            params=params,
            index=question.row.index,
            id=request.id,
            metadata=question,
            now=self._now,
            max_context=self._job["max_context"],
        )

    def prompt(self, task: Task[Any]) -> Any:
        question = task.metadata
        if question.refusal or question.row.problem:
            raise question.refusal or InvalidRequest(question.row.problem)
        return question.pooler.prompt(task) if question.pooler else task.prompt

    def answer(self, ticket: Ticket[Any]) -> dict[str, Any] | None:
        """Returns the output row, or None while another task of that row has not ended."""
        if self._session.weights_version != self._model.weights_version or self._has_other_adapter(ticket):
            raise InvalidConfig(
                "The engine's weights or the job's adapter changed while the job ran. The rows from before are saved."
            )
        question = ticket.task.metadata
        question.tickets[ticket.task.id] = ticket
        question.ended += 1
        if question.ended < len(question.tickets):
            return None
        tickets, question.tickets = question.tickets, []  # they refer to the question, and a cycle is freed late
        return self._answer(question, tickets)

    def _answer(self, question: Question, tickets: list[Ticket[Any]]) -> dict[str, Any]:
        result = tickets[0].result
        assert result
        if question.pooler:
            return vector_row(question.row, result, question.pooler.vector_of(result).tolist())
        return plain_row(question.row, result)

    def _has_other_adapter(self, ticket: Ticket[Any]) -> bool:
        name = ticket.task.params.adapter
        digest = self._job.get("adapters", {}).get(name or OWN_ADAPTER)
        if ticket.adapter:
            return bool(ticket.adapter.digest != digest)
        return bool(name and digest and name not in self._session.adapter_digests)
