"""Makes the tasks of each input row, and an output row of their results. There is a class for each kind of job."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from ...engine.prompts.intake import snapshot
from ...engine.requests.tasks import GenerateTask, ScoreTask, Task
from ...engine.requests.ticket import Ticket
from ...errors import InvalidRequest
from ...params import Request, SamplingParams, derive_seed, merge
from ..feed import TaskMaker
from ..scores import LABEL_OPTIONS, SCORING_OPTIONS, probabilities
from ..session import Session
from ..vectors import Pooler
from .answers import EXTRAS, answer_fields
from .job import RowTask
from .rows import Row
from .source import Source


class Conditions(NamedTuple):
    """What every row of a job runs under, in every run of the job."""

    seed: int | None
    now: datetime
    max_context: int | None


@dataclass
class Question:
    """An output row in the making. It is the `metadata` of its tasks, and a task's `id` is its place in `tickets`."""

    row: Row
    sample: int | None = None
    tickets: list[Ticket[Any] | None] = field(default_factory=lambda: [None])
    ended: int = 0
    refusal: InvalidRequest | None = None


class Answering(TaskMaker[Any]):
    """This base class generates. `params` are the options to feed its requests with."""

    def __init__(self, task: RowTask, conditions: Conditions) -> None:
        self.params = task.params.model_copy(update={"seed": conditions.seed})
        self._task = task
        self._conditions = conditions
        self._fields = answer_fields(task)

    def requests(self, row: Row, samples: Sequence[int]) -> Iterator[Request]:
        """Yields the requests for these samples of a row. A sample has the seed that `engine.sample` would give it."""
        if self._task.n is None:
            yield Request(row.prompt, row.params, 0, Question(row))
            return
        own, seed = merge(row.params), self._conditions.seed
        seed = own.seed if own.seed is not None or seed is None else derive_seed(seed, row.index)
        prompt = _shared_prompt(row)
        for sample in samples:
            params = own if seed is None else own.model_copy(update={"seed": derive_seed(seed, sample)})
            yield Request(prompt, params, 0, Question(row, sample))

    def task(self, request: Request, params: SamplingParams, index: int) -> Task[Any]:
        return GenerateTask(**self._task_fields(request, params))

    def _task_fields(self, request: Request, params: SamplingParams) -> dict[str, Any]:
        question, conditions = request.metadata, self._conditions
        return {
            "prompt": request.prompt, "params": params, "index": question.row.index, "id": request.id,
            "metadata": question, "now": conditions.now, "max_context": conditions.max_context,
        }  # fmt: skip

    def prompt(self, task: Task[Any]) -> Any:
        question = task.metadata
        if question.refusal or question.row.problem:
            raise question.refusal or InvalidRequest(question.row.problem)
        return task.prompt

    def answer(self, ticket: Ticket[Any]) -> dict[str, Any] | None:
        """Returns the output row, or None while another task of that row has not ended."""
        question = ticket.task.metadata
        question.tickets[ticket.task.id] = ticket
        question.ended += 1
        if question.ended < len(question.tickets):
            return None
        tickets, question.tickets = question.tickets, []  # they refer to the question, and a cycle is freed late
        return self._output_row(question, tickets)

    def _output_row(self, question: Question, tickets: list[Ticket[Any]]) -> dict[str, Any]:
        row, results = question.row, [ticket.result for ticket in tickets if ticket.result]
        error = next((result.error for result in results if result.error), None)
        values = self._values(results) if self._task.generates or not error else {}
        usage = max((result.usage for result in results), key=lambda usage: usage.prompt_tokens)
        answer = {"index": row.index, "id": None} | ({} if question.sample is None else {"sample": question.sample})
        answer |= {name: values.get(name) for name in self._fields}
        extras = {name: values[name] for name in EXTRAS if values.get(name) not in (None, [])}
        message = error and (f"{row.place}: {error}" if row.place else str(error))
        return answer | {"usage": usage.to_dict(), "error": message} | extras

    def _values(self, results: list[Any]) -> dict[str, Any]:
        """Returns the values of the answer's fields, and maybe others."""
        plain: dict[str, Any] = msgspec.structs.replace(results[0], id=None, metadata=None, params=None).to_dict()
        return plain


class Embedding(Answering):
    def __init__(self, task: RowTask, conditions: Conditions, pooler: Pooler) -> None:
        super().__init__(task, conditions)
        self._pooler = pooler

    def task(self, request: Request, params: SamplingParams, index: int) -> Task[Any]:
        return self._pooler.task(request, params, request.metadata.row.index)

    def prompt(self, task: Task[Any]) -> Any:
        super().prompt(task)
        return self._pooler.prompt(task)

    def _values(self, results: list[Any]) -> dict[str, Any]:
        return {"embedding": self._pooler.vector_of(results[0]).tolist()}


class Scoring(Answering):
    """Scores one of the row's cells as the continuation of its prompt."""

    _options = SCORING_OPTIONS

    def __init__(self, task: RowTask, conditions: Conditions) -> None:
        super().__init__(task, conditions)
        self.params = merge(self.params, self._options)

    def _continuations(self, row: Row) -> Sequence[Any]:
        return [row.continuation]

    def requests(self, row: Row, samples: Sequence[int]) -> Iterator[Request]:
        prompt, params = _shared_prompt(row), row.params and merge(row.params, self._options)
        question = Question(row, tickets=[None] * len(self._continuations(row)))
        return (Request(prompt, params, place, question) for place in range(len(question.tickets)))

    def task(self, request: Request, params: SamplingParams, index: int) -> Task[Any]:
        continuation = self._continuations(request.metadata.row)[request.id]
        return ScoreTask(**self._task_fields(request, params), continuation=continuation)

    def _values(self, results: list[Any]) -> dict[str, Any]:
        return {**results[0].score.to_dict(), "token_ids": list(results[0].token_ids)}


class Classifying(Scoring):
    """Scores each label after the row's prompt, as `engine.classify` does."""

    _options = SCORING_OPTIONS | LABEL_OPTIONS

    def _continuations(self, row: Row) -> Sequence[Any]:
        return self._task.labels or ()

    def _values(self, results: list[Any]) -> dict[str, Any]:
        by_label = dict(zip(self._task.labels or (), probabilities(results)))
        return {"label": max(by_label, key=by_label.__getitem__), "probabilities": by_label}


async def check_engine(session: Session, source: Source, task: RowTask) -> Pooler | None:
    """Raises unless the engine can do what the job asks. Returns the pooler of a job that embeds."""
    session.check_adapter(task.params.adapter)
    if task.embedding is not None:
        return await Pooler.to_embed(session, **task.embedding)
    await session.check_generates()
    if source.image_columns:
        await session.check_takes_images()
    return None


def answering_for(task: RowTask, conditions: Conditions, pooler: Pooler | None) -> Answering:
    if pooler:
        return Embedding(task, conditions, pooler)
    return (Classifying if task.labels else Scoring if task.scores else Answering)(task, conditions)


def _shared_prompt(row: Row) -> Any:
    """Returns a copy of the prompt for several requests, so that each of its images is copied and read once."""
    try:
        return row.prompt if row.problem else snapshot(row.prompt)[0]
    except InvalidRequest as error:
        row.problem = str(error)
        return ""
