"""Runs a batch job, or what is left of it."""

import logging
import os
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import anyio.to_thread

from ...engine.prompts.structured_output import json_schema
from ...engine.prompts.tools import read_tools
from ...engine.requests.ticket import Ticket
from ...errors import InvalidConfig, InvalidRequest
from ...kernels.native.library import usable_variants
from ...params import EMBEDDING_OPTIONS, Request, SamplingParams, merge
from ...progress import ProgressBar
from ...results import BatchSummary
from ...validation import given_options
from ..bulk import ResultStream
from ..extras import require
from ..feed import Feed
from ..framing import Framing
from ..session import Session
from ..vectors import Pooler
from .answering import Answering
from .answers import Columns
from .identity import check_same, format_of, new_job, saved_encoding, with_saved_defaults
from .job import JobFile, ModelIdentity, RowTask
from .rows import Input, Source
from .store import Store
from .text_input import TextInput

_Result = TypeVar("_Result")
logger = logging.getLogger("headrace")
_PARQUET = (".parquet", ".pq")
_OTHER_FORMATS = (".arrow", ".feather", ".xlsx", ".xls", ".gz", ".zip", ".zst", ".bz2", ".xz")


def _open_input(source: Source, encoding: str | None) -> Input:
    path = source.path
    is_parquet = source.format == "parquet" or path.is_dir()
    if not source.format and path.is_file():
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1" or path.suffix.lower() in _PARQUET
    if not is_parquet:
        return TextInput(source, encoding)
    require("pyarrow", "parquet")
    from .parquet_input import ParquetInput

    return ParquetInput(source)


def _open_store(output: Path) -> Store:
    if output.suffix.lower() not in _PARQUET:
        return Store(output)
    require("pyarrow", "parquet")
    from .parquet_store import ParquetStore

    return ParquetStore(output)


async def _model_identity(session: Session) -> ModelIdentity:
    info, weights = await session.model_info(), await session.weights()
    return ModelIdentity(
        name=session.plan.model,
        revision=info.revision,
        plan=session.plan,
        adapter_digests=session.adapter_digests,
        weights_version=weights.version,
        weight_samples=weights.samples,
        config=info.config,
        generation_config=info.generation_config,
        tokenizer=info.tokenizer,
    )


class BatchRun:
    def __init__(self, source: Source, output: Path, task: RowTask, retry_errors: bool, progress: bool) -> None:
        self.source = source
        self.store = _open_store(output)
        self.task = task
        self.retry_errors = retry_errors
        self.progress = progress
        self._input: Input | None = None
        written = [path.resolve() for path in (output, self.store.job_path, self.store.rows_path)]
        if source.path.resolve() in written or source.path.resolve() in written[0].parents:
            raise InvalidConfig(f"{output} would overwrite the input, or be part of it. Choose another output.")

    @classmethod
    def of(
        cls,
        input: str | os.PathLike[str],
        output: str | os.PathLike[str],
        params: SamplingParams | None,
        given: Mapping[str, Any],
    ) -> "BatchRun":
        """Makes a run from the arguments of `run_batch`. `given` holds `BatchOptions`."""
        options = dict(given)
        take = options.pop
        framing = Framing(take("template", None), take("system", None), take("chat", False))
        keep = take("keep_columns", False)
        keep = keep if isinstance(keep, bool) else list(keep.split(",") if isinstance(keep, str) else keep or ())
        columns = take("column", None), take("id_column", None)
        source = Source(Path(input), take("format", None), *columns, framing, keep, take("encoding", None))
        embeds, embedding = take("embed", False), {name: take(name, None) for name in ("dimensions", "prompt_name")}
        retry_errors, progress = take("retry_errors", False), take("progress", False)
        task = RowTask(merge(params, options), embedding if embeds else None)
        if not embeds and any(value is not None for value in embedding.values()):
            raise InvalidRequest("dimensions and prompt_name are for embedding. Add embed=True (--embed).")
        if embeds and (framing.chat or framing.system or given_options(task.params).keys() - EMBEDDING_OPTIONS):
            raise InvalidRequest("Embedding takes plain text, and of the sampling options only truncate and adapter.")
        return cls(source, Path(output), task, retry_errors, progress)

    def engine_options(self, model: str) -> dict[str, Any]:
        """Returns the engine options that the saved job began with, as far as this machine supports them."""
        job = self.store.saved_job()
        if not job or job["model"] != model:
            return {}
        variant = job["numerics"].get("cpu_variant")
        return {"revision": job["revision"], "cpu_variant": variant if variant in usable_variants() else None}

    def read_input(self) -> Input:
        self._input = self._input or _open_input(self.source, saved_encoding(self.store.saved_job(), self.source))
        return self._input

    def _open(self, model: ModelIdentity) -> tuple[Input, JobFile, bytearray]:
        """Starts or resumes the job. Returns its input, its file, and a flag for each row that is done."""
        rows, store = self.read_input(), self.store
        if rows.openai and self.task.embedding is not None:
            raise InvalidRequest("An OpenAI Batch file can't be embedded. Name its texts with a template.")
        if not store.saved_job():
            _check_name(store.output)
        _check_schemas(self.task.params)
        store.lock()
        if saved := store.saved_job():
            self.task = RowTask(with_saved_defaults(saved, self.task.params), self.task.embedding)
            check_same(saved, rows, model, self.task, store)
        job = saved or new_job(rows, model, self.task)
        if not saved or saved["input"]["sha256"] != rows.sha256:
            job = format_of(job).extend(job, rows, model, self.task)
            store.save_job(job)
        if rows.skipped:
            logger.warning(
                "%s: skipped %d lines above the header on line %d.", self.source.path, rows.skipped, rows.header_line
            )
        return rows, job, store.open(rows, self.retry_errors)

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
            return await self._answer(session, aside)
        finally:
            if session.blocking or not files.locked():
                close()
            else:
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(close)

    async def _answer(self, session: Session, aside: Callable[..., Awaitable[Any]]) -> BatchSummary:
        async def read_aside(requests: Iterator[Request]) -> AsyncIterator[Request]:
            while some := await aside(lambda: list(islice(requests, 16))):
                for request in some:
                    yield request

        started, store, tokens = time.monotonic(), self.store, 0
        model = await _model_identity(session)
        session.check_adapter(self.task.params.adapter)
        pooler = None if self.task.embedding is None else await Pooler.to_embed(session, **self.task.embedding)
        if not pooler:
            await session.check_generates()
        with ExitStack() as resources:
            rows, job, done = await aside(self._open, model)
            resumed, answering = store.rows, Answering(session, model, job, pooler, rows.openai)
            bar = resources.enter_context(closing(ProgressBar("Rows", rows.count, resumed))) if self.progress else None

            def save(tickets: list[Ticket[Any]]) -> None:
                for ticket in tickets:
                    store.append(store.with_columns(answering.row(ticket), ticket.task.metadata))

            feed = Feed(session, self.task.params.model_copy(update={"seed": job["seed"]}), answering, ordered=False)
            requests = (row.request() for row in rows.rows(done))
            async with ResultStream(feed, requests if session.blocking else read_aside(requests)) as results:
                while ended := await results.ended_tickets():
                    await aside(save, ended)
                    tokens += (new := sum(each.result.usage.completion_tokens for each in ended if each.result))
                    if bar:
                        bar.advance(len(ended), tokens=new)
            await aside(store.finish, rows, Columns(self.task.params, pooler.width if pooler else None))
        seconds = time.monotonic() - started
        return BatchSummary(
            rows=store.rows,
            resumed=resumed,
            generated_tokens=tokens,
            seconds=seconds,
            skipped=rows.skipped,
            **store.tally,
        )


def _check_schemas(params: SamplingParams) -> None:
    """Raises InvalidRequest for a malformed schema or tool, which a job format's formulas don't check for."""
    if params.schema is not None:
        json_schema(params.schema)
    read_tools(params)


def _check_name(output: Path) -> None:
    if output.suffix.lower() in _OTHER_FORMATS:
        raise InvalidConfig(
            f"The output is JSON Lines or Parquet, not {output.suffix}. End its name in .jsonl or .parquet."
        )
    if output.suffix.lower() in (".csv", ".tsv"):
        logger.warning("%s will be JSON Lines, whatever its name.", output)
