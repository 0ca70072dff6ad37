"""Answers the rows of an OpenAI Batch file, in OpenAI's output format."""

import json
from collections.abc import Awaitable, Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy

from ...engine.requests.tasks import Task
from ...engine.requests.ticket import Ticket
from ...errors import InvalidRequest
from ...params import OWN_ADAPTER, Request, SamplingParams, merge
from ...validation import given_options
from ..protocols.bodies import Json, encode_vector
from ..protocols.generation import Generation, ReplyContext
from ..protocols.openai.completions_input import read_batch_request
from ..protocols.openai.errors import ModelNotFound, error_response
from ..protocols.openai.models import with_adapter
from ..protocols.openai.retrieval import EmbeddingBody, read_embeddings
from ..vectors import Pooler
from .answering import Answering, Conditions, Question
from .job import RowTask
from .rows import Row

if TYPE_CHECKING:
    from ...models.tokenizers.tokenizer import Tokenizer

Poolers = dict[tuple[int | None, str | None], Pooler | str]  # by dimensions and prompt_name; a string is a refusal
MakePooler = Callable[[int | None, str | None], Awaitable[Pooler]]


class ServedModel(NamedTuple):
    """What a row's `model` may name."""

    name: str
    tokenizer: "Tokenizer"
    adapters: Iterable[str]
    unloaded_adapters: Container[str] = ()


async def poolers_for(make: MakePooler, defaults: dict[str, Any], asked: set[tuple[Any, Any]]) -> Poolers:
    poolers: Poolers = {}
    for dimensions, prompt_name in asked:
        try:
            pooler = await make(dimensions or defaults["dimensions"], prompt_name or defaults["prompt_name"])
            poolers[dimensions, prompt_name] = pooler
        except InvalidRequest as error:
            poolers[dimensions, prompt_name] = str(error)
    return poolers


@dataclass
class _OpenAiQuestion(Question):
    body: Generation | EmbeddingBody | None = None
    pooler: Pooler | None = None  # of a row to embed


class OpenAiAnswering(Answering):
    """A row for /v1/embeddings has a task for each of its texts, and is written when the last of them ends."""

    def __init__(self, task: RowTask, conditions: Conditions, model: ServedModel, poolers: Poolers | None) -> None:
        super().__init__(task, conditions)
        self._model = model
        self._poolers = poolers
        self._adapters = sorted(set(model.adapters) - {OWN_ADAPTER})

    def requests(self, row: Row, samples: Sequence[int]) -> Iterator[Request]:
        question = _OpenAiQuestion(row)
        try:
            prompts, params = ([""], None) if row.problem else self._read(question)
        except InvalidRequest as error:
            question.refusal, prompts, params = error, [""], None
        question.tickets = [None] * len(prompts)
        return (Request(prompt, params, position, question) for position, prompt in enumerate(prompts))

    def task(self, request: Request, params: SamplingParams, index: int) -> Task[Any]:
        question = request.metadata
        task: Task[Any] = (
            question.pooler.task(request, params, question.row.index)
            if question.pooler
            else super().task(request, params, index)
        )
        return task

    def prompt(self, task: Task[Any]) -> Any:
        prompt = super().prompt(task)
        return task.metadata.pooler.prompt(task) if task.metadata.pooler else prompt

    def _read(self, question: _OpenAiQuestion) -> tuple[list[Any], SamplingParams]:
        url, body = question.row.url, question.row.body
        if not isinstance(body, dict):
            raise InvalidRequest("has no body that is a JSON object")
        body = with_adapter(body, self._model.name, self._adapters, self._model.unloaded_adapters)
        if url.endswith("/embeddings") != (self._poolers is not None):
            raise InvalidRequest(f"is for {url[:80]}, but the rows of a job either all generate or all embed")
        if self._poolers is None:
            question.body = generation = read_batch_request(url, body)
            if len(generation.prompts) * generation.n > 1:
                raise InvalidRequest("asks for several completions. Give each a row of its own")
            return generation.prompts, generation.params
        fields, params = read_embeddings(body)
        pooler = self._poolers[fields.dimensions, fields.prompt_name]
        if isinstance(pooler, str):
            raise InvalidRequest(pooler)
        question.body, question.pooler = fields, pooler
        # Only what the body gives is set, so that the job's own options fill in the others.
        return fields.texts, merge({name: value for name, value in given_options(params).items() if name in body})

    def _output_row(self, question: Question, tickets: list[Ticket[Any]]) -> dict[str, Any]:
        assert isinstance(question, _OpenAiQuestion)
        index, results = question.row.index, [ticket.result for ticket in tickets if ticket.result]
        row = {"index": index, "id": f"batch_req_{index}", "custom_id": None, "response": None, "error": None}

        def response(status: int, body: Json) -> Json:
            return {"response": {"status_code": status, "request_id": f"req_{index}", "body": body}}

        if error := next((result.error for result in results if result.error), None):
            status, body = error_response(error)
            if isinstance(error, ModelNotFound):
                row |= response(status, body)
            return row | {"error": {"code": body["error"]["code"], "message": f"{question.row.place}: {error}"}}
        model = tickets[0].task.params.adapter or self._model.name
        if isinstance(question.body, Generation):
            created = int(self._conditions.now.timestamp())
            context = ReplyContext(model=model, tokenizer=self._model.tokenizer, id=str(index), created=created)
            return row | response(200, question.body.make_writer(context).whole(results))
        assert question.body and question.pooler
        vectors = numpy.stack([question.pooler.vector_of(result) for result in results])
        reply = question.body.reply(model, vectors, sum(result.usage.prompt_tokens for result in results))
        return row | response(200, json.loads(json.dumps(reply, default=encode_vector)))
