"""Runs a batch job, or what is left of it."""

import os
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from datetime import datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import anyio.to_thread

from ...engine.requests.ticket import Ticket
from ...errors import InvalidConfig, TooManyErrors
from ...params import OWN_ADAPTER, Request, SamplingParams
from ...progress import ProgressBar
from ...results import BatchSummary
from ..bulk import ResultStream
from ..feed import Feed
from ..session import Session
from ..vectors import Pooler
from .answering import Answering, Conditions, answering_for, check_engine
from .answers import Outcome
from .csv_store import CsvStore
from .identity import (
    check_same,
    check_same_rows,
    format_of,
    is_older,
    reply_limit,
    updated_job,
    with_larger_max_tokens,
    with_saved_defaults,
)
from .job import JobFile, ModelIdentity
from .openai_rows import OpenAiAnswering, ServedModel, poolers_for
from .options import check_schemas, read_options, suited_to
from .origins import origin_of
from .outputs import check_name, open_store
from .rows import Input
from .store import MISSING, Store

_Result = TypeVar("_Result")
_READ_AT_ONCE = 16  # requests


async def _model_identity(session: Session) -> ModelIdentity:
    info, weights = await session.model_info(), await session.weights()
    return ModelIdentity(
        name=session.plan.model,
        revision=info.revision,
        plan=session.plan,
        options=session.config,
        adapter_digests=session.adapter_digests,
        weights_version=weights.version,
        weight_samples=weights.samples,
        vision=None if info.image_settings is None else (weights.vision_samples, info.image_settings),
        is_gguf=info.is_gguf,
        config=info.config,
        generation_config=info.generation_config,
        tokenizer=info.tokenizer,
    )


def _check_same_weights(session: Session, model: ModelIdentity, job: JobFile, ticket: Ticket[Any]) -> None:
    name = ticket.task.params.adapter
    digest = job.get("adapters", {}).get(name or OWN_ADAPTER)
    if ticket.adapter:
        has_other_adapter = ticket.adapter.digest != digest
    else:
        has_other_adapter = bool(name and digest and name not in session.adapter_digests)
    if session.weights_version != model.weights_version or has_other_adapter:
        raise InvalidConfig(
            "The engine's weights or the job's adapter changed while the job ran. The rows from before are saved."
        )


class BatchRun:
    def __init__(
        self, input: Any, output: str | os.PathLike[str], params: SamplingParams | None, options: Mapping[str, Any]
    ) -> None:
        """Takes the arguments of `run_batch`."""
        self._origin = origin_of(input)
        self.source, self.task, self._options = read_options(self._origin.path, params, options)
        self.store = store = open_store(Path(output))
        self._input: Input | None = None
        beside = (store.job_path.resolve(), store.rows_path.resolve())
        if self._origin.includes(store.output) or self._origin.path.resolve() in beside:
            raise InvalidConfig(f"{output} would overwrite the input, or be part of it. Choose another output.")

    def engine_options(self, model: str) -> dict[str, Any]:
        """Returns the engine options that the saved job began with."""
        job = self.store.saved_job()
        return {"revision": job["revision"]} if job and job["model"] == model else {}

    def read_input(self) -> Input:
        """Opens the input as the saved job's format reads it, if there is such a job."""
        if not self._input:
            saved = self.store.saved_job()
            if isinstance(self.store, CsvStore) and is_older(saved):
                self.store = Store(self.store.output)  # those formats wrote JSON Lines under such a name too
            rows = self._origin.open(self.source, saved)
            rows.check_fields()
            self._format, self._input, self.task = format_of(saved), rows, suited_to(self.task, rows)
        return self._input

    def _open(self, rows: Input, model: ModelIdentity) -> JobFile:
        """Starts or resumes the job, and returns its file."""
        store, options = self.store, self._options
        if not store.saved_job():
            check_name(store.output)
        store.check_suits(bool(rows.openai_url))
        check_schemas(self.task.params)
        store.expect(self.task, rows.count, bool(rows.openai_url))
        store.lock()
        if job := (saved := store.saved_job()):
            self.task = self.task._replace(params=with_saved_defaults(job, self.task.params))
            if options.retry_cut_off:
                job = with_larger_max_tokens(job, self.task.params)
            check_same(job, rows, model, self.task, store)
            store.read_progress(partial(self._retries, job["max_context"]))
            check_same_rows(job, rows, store, options.retry_errors, options.limit)
        job = updated_job(job, self._format, rows, model, self.task)
        store.open(rows)  # first, so that a crash never leaves cut-off rows under a larger max_tokens as if finished
        if job is not saved:
            store.save_job(job)
        return job

    def _retries(self, max_context: int, index: int, outcome: Outcome) -> bool:
        """A cut-off row is run again only if it now has room to be longer, so that a retry resumes like any run."""
        options = self._options
        if options.limit is not None and index >= options.limit:
            return False
        if outcome.error is not None:
            return options.retry_errors
        is_short = outcome.usage.get("completion_tokens", 0) < reply_limit(self.task.params.max_tokens)
        return options.retry_cut_off and is_short and outcome.length < max_context

    async def run(self, session: Session) -> BatchSummary:
        files = threading.Lock()  # a cancelled call's thread keeps running, and must end before the files close
        closed = False

        def guarded(function: Callable[..., _Result], *arguments: Any) -> _Result:
            with files:
                if closed:
                    raise InvalidConfig("The job was cancelled.")
                return function(*arguments)

        def close() -> None:
            nonlocal closed
            with files:
                closed = True
                self.store.close()

        async def aside(function: Callable[..., _Result], *arguments: Any) -> _Result:
            if session.blocking:
                return function(*arguments)
            return await anyio.to_thread.run_sync(guarded, function, *arguments)

        try:
            summary = await self._answer(session, aside)
            close()  # Ctrl-C may land in either attempt, and the output must not stay locked
            return summary
        finally:
            if session.blocking or not files.locked():
                close()
            else:
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(close)

    async def _answering(
        self, session: Session, rows: Input, model: ModelIdentity, job: JobFile, pooler: Pooler | None
    ) -> Answering:
        task, conditions = self.task, Conditions(job["seed"], datetime.fromisoformat(job["date"]), job["max_context"])
        if not rows.openai_url:
            if pooler and self.store.vector_width:  # the release that began the job may have had another default
                pooler.width = self.store.vector_width
            return answering_for(task, conditions, pooler)
        make = partial(Pooler.to_embed, session)
        poolers = None if task.embedding is None else await poolers_for(make, task.embedding, rows.embedding_options)
        served = ServedModel(model.name, model.tokenizer, model.adapter_digests, session.unloaded_adapter_names)
        return OpenAiAnswering(task, conditions, served, poolers)

    def _requests(self, rows: Input, model: ModelIdentity, answering: Answering) -> Iterator[Request]:
        layout, states = self.store.layout, self.store.states
        skipped = bytearray(~layout.rows_with(states, MISSING, self._options.limit))
        for row in rows.requests(skipped, model.tokenizer):
            samples = [sample for sample, at in enumerate(layout.positions_of(row.index)) if states[at] == MISSING]
            yield from answering.requests(row, samples)

    def _check_errors(self) -> None:
        store, allowed = self.store, self._options.max_errors
        if allowed is not None and store.tally["errors"] > allowed:
            store.sync()
            raise TooManyErrors(
                f"{store.tally['errors']:,} rows have failed, and max_errors is {allowed:,}. The last error: "
                f"{str(store.last_error)[:500].rstrip('.')}. {store.rows:,} rows are saved in {store.rows_path}. "
                "Remove the cause and add retry_errors (--retry-errors), or raise max_errors."
            )

    async def _answer(self, session: Session, aside: Callable[..., Awaitable[Any]]) -> BatchSummary:
        async def read_aside(requests: Iterator[Request]) -> AsyncIterator[Request]:
            while some := await aside(lambda: list(islice(requests, _READ_AT_ONCE))):
                for request in some:
                    yield request

        def save(tickets: list[Ticket[Any]]) -> None:
            for ticket in tickets:
                _check_same_weights(session, model, job, ticket)
                if answer := answering.answer(ticket):
                    store.append(store.with_columns(answer, ticket.task.metadata.row))
            self._check_errors()

        started, tokens = time.monotonic(), 0
        rows = await aside(self.read_input)
        store, model = self.store, await _model_identity(session)
        pooler = await check_engine(session, self.source, self.task)
        with ExitStack() as resources:
            job = await aside(self._open, rows, model)
            await aside(self._check_errors)
            resumed, answering = store.rows, await self._answering(session, rows, model, job, pooler)
            total = resumed + store.states.count(MISSING, 0, store.layout.size_within(self._options.limit))
            bar = (
                resources.enter_context(closing(ProgressBar("Rows", total, resumed)))
                if self._options.progress
                else None
            )
            feed, requests = (
                Feed(session, answering.params, answering, ordered=False),
                self._requests(rows, model, answering),
            )
            async with ResultStream(feed, requests if session.blocking else read_aside(requests)) as results:
                resources.callback(results.abandon)  # Ctrl-C may land in the stream's own exit
                while ended := await results.ended_tickets():
                    before = store.rows
                    await aside(save, ended)
                    tokens += (new := sum(each.result.usage.completion_tokens for each in ended if each.result))
                    if bar:
                        bar.advance(store.rows - before, tokens=new)
            await aside(store.finish)
        return BatchSummary(
            rows=store.rows,
            resumed=resumed,
            generated_tokens=tokens,
            seconds=time.monotonic() - started,
            skipped=rows.skipped,
            remaining=store.layout.size - store.rows,
            **store.tally,
        )
